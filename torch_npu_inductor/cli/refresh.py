"""`npu-inductor refresh`: measures again the entries that an upgrade has made doubtful."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torch_npu_inductor.cli import options, tables, tuning_run
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.store import Entry, Platform, differences
from torch_npu_inductor.tuning.store.file_format import BadTuningFile
from torch_npu_inductor.tuning.store.tuning_file import TuningFile, open_tuning_file

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

_PRUNE_HELP = "Then drop the entries for other versions that a current one replaces."


def refresh(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The tuning file.")],
    prune: Annotated[bool, typer.Option("--prune", help=_PRUNE_HELP)] = False,
    chip: options.ChipName = None,
    candidates: tuning_run.Candidates = None,
    template: tuning_run.TemplateFolders = None,
    as_json: options.AsJson = False,
) -> None:
    """Verify and time again this chip's entries that were tuned with other versions."""
    if not path.exists():
        raise BadTuningFile(f"There is no {path}. Check its name.")
    settings = Settings(candidates, tuning_file=path)
    tuning_run.prepare(settings, False, template)
    file = open_tuning_file(str(settings.tuning_file))
    file.require_writable()
    manager = options.open_device(chip)
    results = _retune(file, settings, manager)
    replaced = [e for e, here in _doubtful(file, manager) if _is_replaced(file, e, here)]
    if prune:
        file.remove(replaced)
    left = len(_doubtful(file, manager)) - (0 if prune else len(replaced))
    if as_json:
        counts = {"pruned": len(replaced) * prune, "doubtful": left}
        print(json.dumps({"results": [result.to_dict() for result in results], **counts}, indent=2))
        return
    if results:
        tables.print_results(results)
    old = f"{len(replaced)} for other versions " + ("dropped" if prune else "kept (see --prune)")
    print(f"{path}: {len(results)} measured again on {manager.name}, {old}, {left} still doubtful.")


def _retune(file: TuningFile, settings: Settings, manager: "DeviceManager") -> list[TuningResult]:
    import torch

    from torch_npu_inductor import toolchain
    from torch_npu_inductor.ops import operator_for
    from torch_npu_inductor.tuning import switches
    from torch_npu_inductor.tuning.tuner import Tuner

    toolchain.identity()  # A missing compiler is an error here.
    doubtful, results = _doubtful(file, manager), []
    for entry, _ in doubtful:
        if reason := operator_for(entry.problem).why_not(entry.problem):
            raise BadTuningFile(f"{file.path} has {entry.problem.label}, but {reason}. Remove it.")
    title = f"Refreshing on {'a simulated ' * manager.simulated}{manager.name}"
    with tables.progress(title, len(doubtful)) as advance:
        for entry, here in doubtful:
            if not _is_replaced(file, entry, here):
                as_before = dataclasses.replace(settings, warm_l2=here["l2"] == "warm")
                torch.get_device_module("npu").matmul.allow_hf32 = entry.problem.allow_hf32
                tuner = Tuner(as_before, isolation=switches.isolation())
                results.append(tuner.retune(entry, manager.device))
            advance()
    return results


def _doubtful(file: TuningFile, manager: "DeviceManager") -> list[tuple[Entry, Platform]]:
    """The entries that differ only in versions, each with the platform that it would have now."""
    from torch_npu_inductor.tuning.identity import platform_of

    platforms = {warm: platform_of(manager, warm) for warm in (False, True)}
    pairs = ((e, platforms[e.valid_for.get("l2") == "warm"]) for e in file.entries())
    found = ((pair, differences(pair[0].valid_for, pair[1])) for pair in pairs)
    return [pair for pair, (hard, conditions, soft) in found if soft and not (hard or conditions)]


def _is_replaced(file: TuningFile, entry: Entry, here: Platform) -> bool:
    """Whether a current entry serves all that `entry` does."""
    wanted = entry.renewed(here, None).valid_for.items()
    current = (each for each in file.entries_of(entry.problem) if each.problem == entry.problem)
    return any(wanted <= each.valid_for.items() for each in current)
