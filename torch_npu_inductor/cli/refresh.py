"""`npu-inductor refresh`: measures again the entries that an upgrade has made doubtful."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from catlass_templates.graph.fusion import first_matmul
from catlass_templates.registry import BUILT_IN
from torch_npu_inductor.cli import options, tables, tuning_run
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.measurements import best_kernel
from torch_npu_inductor.tuning.store import Entry, Platform, differences
from torch_npu_inductor.tuning.store.file_format import BadTuningFile
from torch_npu_inductor.tuning.store.kernel_call import ONLY_ITS_PROGRAM_TUNES, KernelCall
from torch_npu_inductor.tuning.store.tuning_file import TuningFile, open_tuning_file

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

_PRUNE_HELP = "Then drop the entries for other versions that a current one replaces."
Doubtful = list[tuple[Entry, Platform]]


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
    doubtful, to_race = _doubtful(file, manager), Doubtful()
    for entry, here in doubtful:
        if reason := _why_not_raced(entry, manager):
            print(f"note: {entry.problem.label} stays as it is: {reason}.", file=sys.stderr)
        else:
            to_race.append((entry, here))
    results, before_us = _retune(file, to_race, settings, manager)
    replaced = [entry for entry, here in to_race if _is_replaced(file, entry, here)]
    if prune:
        file.remove(replaced)
    file.flush()
    left = len(doubtful) - len(replaced)
    if as_json:
        pairs = zip(results, before_us, strict=True)
        listed = [{**result.to_dict(), "before_us": time_us} for result, time_us in pairs]
        told = {"results": listed, "pruned": len(replaced) * prune, "doubtful": left}
        print(json.dumps(told, indent=2))
        return
    if results:
        tables.print_results(results, before_us=before_us)
    old = f"{len(replaced)} for other versions " + ("dropped" if prune else "kept (see --prune)")
    print(f"{path}: {len(results)} measured again on {manager.name}, {old}, {left} still doubtful.")


def _retune(
    file: TuningFile, doubtful: Doubtful, settings: Settings, manager: "DeviceManager"
) -> tuple[list[TuningResult], list[float | None]]:
    """The new results, and the time of each one's old winner."""
    import torch

    from torch_npu_inductor import toolchain
    from torch_npu_inductor.tuning import switches
    from torch_npu_inductor.tuning.tuner import Tuner

    toolchain.identity()  # A missing compiler is an error here.
    results, before_us = [], []
    title = f"Refreshing on {'a simulated ' * manager.simulated}{manager.name}"
    with tables.progress(title, len(doubtful)) as advance:
        for entry, here in doubtful:
            if (old := entry.measurements) and not _is_replaced(file, entry, here):
                assert not isinstance(entry.problem, KernelCall)
                as_before = dataclasses.replace(settings, warm_l2=here["l2"] == "warm")
                hf32 = first_matmul(entry.problem).allow_hf32
                torch.get_device_module("npu").matmul.allow_hf32 = hf32
                tuner = Tuner(as_before, isolation=switches.isolation())
                results.append(tuner.retune(entry, manager.device))
                before_us.append(old.times_us.get(old.kernel))
            advance()
    return results, before_us


def _doubtful(file: TuningFile, manager: "DeviceManager") -> Doubtful:
    """The entries that differ only in versions, each with the platform that it would have now."""
    from torch_npu_inductor.tuning.identity import platform_of

    platforms = {warm: platform_of(manager, warm) for warm in (False, True)}
    pairs = ((e, platforms[e.valid_for.get("l2") == "warm"]) for e in file.entries())
    found = ((pair, differences(pair[0].valid_for, pair[1])) for pair in pairs)
    return [pair for pair, (hard, conditions, soft) in found if soft and not (hard or conditions)]


def _why_not_raced(entry: Entry, manager: "DeviceManager") -> str | None:
    """A new entry takes the old one's place, so a winner that cannot run here would be lost."""
    from torch_npu_inductor.ops import operator_for, operators
    from torch_npu_inductor.tuning.offer import Offer
    from torch_npu_inductor.tuning.tunables import tunable_for

    problem, found = entry.problem, entry.measurements
    assert found is not None
    if isinstance(problem, KernelCall):
        return ONLY_ITS_PROGRAM_TUNES
    if first_matmul(problem).op not in operators():
        return "this release has no such operator"
    if reason := operator_for(problem).why_not(problem):
        return reason
    if found.choices[found.kernel].backend == "triton":
        return f"its winner, {found.kernel}, is raced only while a graph is compiled"
    if name := best_kernel(found):
        fields, built_in = found.choices[name], [each.name for each in BUILT_IN]
        is_users = fields.template not in built_in
        if is_users and not tunable_for(problem, manager, Offer()).rebuilt(name, fields):
            return f"its kernel {name} is not on offer; name its template with --template"
    return None


def _is_replaced(file: TuningFile, entry: Entry, here: Platform) -> bool:
    """Whether a current entry has raced what `entry` holds."""
    current = file.get(entry.problem, here)
    if not (current and current.measurements and entry.measurements and current.valid_for == here):
        return False
    return "catlass" in current.measurements.offered or not best_kernel(entry.measurements)
