"""What `check` and `trace` do with a Python script that launches kernels."""

import contextlib
import json
import os
import runpy
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from catlass_templates import Chip
from torch_npu_inductor import results
from torch_npu_inductor.cli.authoring.workbench import simulated_chip
from torch_npu_inductor.errors import BadSetting, Error

if TYPE_CHECKING:
    from torch_npu_inductor.simulator.ascendc import Finding, KernelRun


def is_script(path: Path) -> bool:
    if path.suffix in (".asc", ".cpp", ".h") and path.is_file():
        raise BadSetting(f"{path} is a kernel. Name a Python script that calls load_kernel on it.")
    return path.suffix == ".py" and not path.is_dir()


class ScriptRun:
    """Runs a script on the simulator. With `quiet`, what it prints goes to stderr."""

    def __init__(self, command: str, script: Path, chip_name: str | None, quiet: bool) -> None:
        if not script.is_file():
            raise BadSetting(f"There is no {script}. Name a script that launches kernels.")
        self.chip: Chip = simulated_chip(command, chip_name)
        from torch_npu_inductor.simulator import ascendc, runtime
        from torch_npu_inductor.workbench.built import sources_loaded

        if self.chip.name != runtime.chip().name:
            raise BadSetting(f"This process already simulates {runtime.chip().name}. Drop --chip.")
        earlier = len(results.report())
        with (
            _printing_to_stderr() if quiet else contextlib.nullcontext(),
            ascendc.simulate(checks=True, collect=True, timeline=command == "trace") as runs,
            sources_loaded() as self.sources,
        ):
            self.error = _run(script)
        self.runs: list[KernelRun] = runs
        self.tuned = [each for each in results.report()[earlier:] if each.backend == "ascendc"]
        if not runs and not self.error:
            raise BadSetting(f"{script} launched no Ascend C kernel. Launch one from load_kernel.")

    @property
    def findings(self) -> "list[tuple[str, Finding]]":
        """With its kernel, the first of each kind at each line."""
        firsts: dict[object, tuple[str, Finding]] = {}
        for run in self.runs:
            for finding in run.findings:
                firsts.setdefault((finding.kind, finding.source), (run.name, finding))
        return list(firsts.values())

    def print_faults(self) -> None:
        for kernel, finding in self.findings:
            print(f"{kernel}: {finding}\n")
        if self.error:
            print(f"The script failed:\n{self.error}")


def check_script(script: Path, chip_name: str | None, as_json: bool) -> None:
    done = ScriptRun("check", script, chip_name, quiet=as_json)
    failed = sum(bool(run.findings) for run in done.runs)
    others = [*_refused_on_a_card(done), *_rejected_configs(done)]
    if as_json:
        ran = (_Fault(x.kind, kernel, x.report, *x.source or ()) for kernel, x in done.findings)
        result = {"script": str(script), "chip": done.chip.name, "runs": len(done.runs)}
        findings = [each._asdict() for each in (*ran, *others)]
        result |= {"failed": failed, "findings": findings, "error": done.error}
        print(json.dumps(result, indent=2))
    else:
        for fault in others:
            print(f"{fault.kernel}: {fault.kind}: {fault.report}\n")
        done.print_faults()
        launches = Counter(run.name for run in done.runs)
        listed = ", ".join(f"{count} of {name}" for name, count in launches.items()) or "none"
        found = [f"findings in {failed}"] * bool(failed)
        found += [f"{len(others)} found in the source or its configs"] * bool(others)
        outcome = "; ".join(found) or "no findings"
        print(f"Launches on a simulated {done.chip.name}: {listed}; {outcome}.")
    if failed or others or done.error:
        raise typer.Exit(1)


class _Fault(NamedTuple):
    kind: str
    kernel: str
    report: str
    file: str | None = None
    line: int | None = None


def _refused_on_a_card(done: ScriptRun) -> Iterable[_Fault]:
    from torch_npu_inductor.workbench import device_rules

    firsts: dict[object, _Fault] = {}
    for source in dict.fromkeys(done.sources):
        for each in device_rules.violations_in(source, done.chip.arch):
            firsts.setdefault(
                each, _Fault("compiler", source.name, str(each), each.file, each.line)
            )
    return firsts.values()


def _rejected_configs(done: ScriptRun) -> Iterable[_Fault]:
    """`autotune` runs them in a worker, so their findings are among the tuner's results."""
    firsts: dict[str, _Fault] = {}
    for result in done.tuned:
        for each in (candidate for candidate in result.candidates if candidate.rejected):
            report = f"it is rejected for {result.arguments}: {each.rejected}"
            firsts.setdefault(each.kernel, _Fault("config", each.kernel, report))
    return firsts.values()


def _run(script: Path) -> str | None:
    """Runs it as `python` would. Returns what went wrong: a finding is often the cause."""
    arguments, folders = sys.argv, list(sys.path)
    sys.argv = [str(script)]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        return f"It exited with {end.code}." if end.code else None
    except Error as error:
        return f"error: {error}"
    except Exception as error:  # noqa: BLE001  It is the user's, and is shown whole.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        return "".join(traceback.format_exception(type(error), error, frames))
    finally:
        sys.argv, sys.path[:] = arguments, folders
    return None


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """A kernel's printf writes to the descriptor, past Python."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
