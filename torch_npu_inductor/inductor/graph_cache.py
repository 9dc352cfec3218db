"""What Inductor's graph caches must know about us.

Tuning adds to the tuning file, so its content cannot be in a graph's key, or no artifact of that
run would be found again. The graph notes the entries that it rests on, and a look-up checks them.
"""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from torch_npu_inductor import settings
from torch_npu_inductor.compat.config import config
from torch_npu_inductor.compat.inductor import bundles_graphs, tree_leaves
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.inductor import hints, switches
from torch_npu_inductor.tuning import identity
from torch_npu_inductor.tuning.store.file_format import problem_fields, problem_in
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file
from torch_npu_inductor.tuning.switches import backends
from torch_npu_inductor.tuning.tuner import Tuner

_PROVISIONAL = "# Not to be found in a cache: a passing trouble may have decided its kernels."
_RESTS_ON = "# Rests on the tuning file's entries:"


def key_for(graph: torch.fx.GraphModule | None, example_inputs: Sequence[Any]) -> str | None:
    """All of ours that decides a graph's code. None for a graph that does not use `npu`."""
    device = _npu_in(graph, example_inputs)
    if device is None:
        return None
    chosen = settings.current()
    file = chosen.tuning_file and open_tuning_file(chosen.tuning_file)
    # No look-up of ours sees a graph that is bundled into AOTAutograd's entry.
    content = (
        file.digest({e.problem for e in file.entries()}) if file and bundles_graphs() else None
    )
    parts: list[object] = [
        identity.platform_of(DeviceManager(device)),
        identity.own_code(),
        {**vars(chosen), "tuning_file": (bool(file), content), "verbose": None, "eager": None},
    ]
    if switches.is_autotuning():
        parts += [sorted(backends()), switches.CatlassSwitches.read()]
        parts += [switches.allows_hf32(), switches.fuses_epilogues(), settings.is_batch_invariant()]
        parts += hints.formats_of(example_inputs)
    return repr(parts)


def notes(tuner: Tuner) -> list[str]:
    """Comments for the generated code, which `still_holds` reads."""
    path = settings.current().tuning_file
    if not tuner.is_repeatable:
        return [_PROVISIONAL]
    if not (path and tuner.looked_up):
        return []
    problems = sorted(json.dumps(problem_fields(problem)) for problem in tuner.looked_up)
    return [f"{_RESTS_ON} {open_tuning_file(path).digest(tuner.looked_up)} [{', '.join(problems)}]"]


def still_holds(cached_graph: Any) -> bool:
    code, path = getattr(cached_graph, "source_code", None) or "", settings.current().tuning_file
    if config.unsafe_skip_cache_dynamic_shape_guards:  # As when a standalone artifact is loaded.
        return True
    if path and (note := re.search(rf"^{_RESTS_ON} (\w+) (.*)$", code, re.MULTILINE)):
        lines = msgspec.json.decode(note[2], type=list[msgspec.Raw])
        return note[1] == open_tuning_file(path).digest(problem_in(bytes(x)) for x in lines)
    return _PROVISIONAL not in code


def _npu_in(graph: torch.fx.GraphModule | None, inputs: Sequence[Any]) -> torch.device | None:
    nodes = graph.graph.nodes if graph is not None else ()
    values = (node.meta.get(kind) for node in nodes for kind in ("val", "example_value"))
    for value in itertools.chain(inputs, values):
        for leaf in tree_leaves(value):
            if isinstance(leaf, torch.Tensor) and leaf.device.type == "npu":
                return leaf.device
    return None
