"""`npu-inductor selftest`: tries every kernel family on this device, and writes one report."""

import dataclasses
import json
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from torch_npu_inductor import installation
from torch_npu_inductor.cli.health.doctor import findings, print_findings
from torch_npu_inductor.cli.options import AsJson, ChipName, open_device
from torch_npu_inductor.cli.tables import microseconds, progress, wide_console
from torch_npu_inductor.files.outputs import check_outputs, is_stream, write_output

if TYPE_CHECKING:
    from torch_npu_inductor.cli.health.selftest_run import Verdict

Output = Annotated[
    Path, typer.Option("-o", "--output", metavar="REPORT", help="Where to write the report.")
]
_NEEDED_FOR_KERNELS = ("device", "chip", "compiler", "headers")
# Named one by one, since the report is made to be published.
_VARIABLES = (
    *installation.CANN_VARIABLES,
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE"),
    *("TORCHINDUCTOR_NPU_CATLASS_DIR", "NPU_INDUCTOR_SIMULATOR", "NPU_INDUCTOR_SIM_FAULTS"),
)


def selftest(
    output: Output = Path("npu-inductor-selftest.json"),
    chip: ChipName = None,
    as_json: AsJson = False,
) -> None:
    """Build, check and time every kernel family, and write a report. Exits with 1 on a failure."""
    check_outputs([output])
    if chip is not None:
        open_device(chip)
    checks = list(findings())
    report: dict[str, Any] = {
        "passed": False,
        "platform": platform.platform(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "doctor": [dataclasses.asdict(check) for check in checks],
        "kernels": [],
    }
    _write_so_far(report, output)
    faults = [check.name for check in checks if check.status == "error"]
    verdicts = [] if set(faults) & set(_NEEDED_FOR_KERNELS) else _try_kernels(report, output)
    report["passed"] = not faults and all(verdict.failure is None for verdict in verdicts)
    _write(report, output)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_findings(checks)
        if verdicts:
            _print_verdicts(verdicts, "simulated µs" if report["simulated"] else "µs")
        print(f"{'Passed' if report['passed'] else 'FAILED'}. The report is in {output}.")
    if not report["passed"]:
        raise typer.Exit(1)


def _try_kernels(report: dict[str, Any], output: Path) -> "list[Verdict]":
    """The report is written after each, so that an interrupted run leaves one too."""
    manager = open_device(None)
    from torch_npu_inductor import toolchain
    from torch_npu_inductor.cli.health import selftest_cases, selftest_run

    report.update(chip=manager.name, simulated=manager.simulated)
    report.update(runtime=toolchain.runtime_version(), toolchain=toolchain.identity())
    cases, verdicts = selftest_cases.cases(manager.chip), []
    with progress("Trying every kernel family", len(cases) + 1) as advance:
        for verdict in selftest_run.verdicts(cases, manager):
            verdicts.append(verdict)
            report["kernels"].append(dataclasses.asdict(verdict))
            _write_so_far(report, output)
            advance()
    return verdicts


def _write_so_far(report: dict[str, Any], output: Path) -> None:
    if not is_stream(output):  # A pipe's reader wants one report.
        _write(report, output)


def _write(report: dict[str, Any], output: Path) -> None:
    write_output(output, f"{json.dumps(report, indent=2)}\n".encode())


def _print_verdicts(verdicts: "list[Verdict]", unit: str) -> None:
    table = Table("", "family", "problem", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("kernel", "cost model", "ATen's matmul"):
        table.add_column(f"{title}\n{unit}", justify="right")
    for title in ("kernel ÷\nmodel", "ATen ÷\nkernel"):
        table.add_column(title, justify="right")
    for verdict in verdicts:
        own, model, aten = verdict.time_us, verdict.predicted_us, verdict.aten_time_us
        table.add_row(
            Text("failed", "red") if verdict.failure else Text("ok", "green"),
            verdict.family,
            verdict.problem,
            *map(microseconds, (own, model, aten)),
            *(f"{x / y:.2f}" if x and y else "-" for x, y in ((own, model), (aten, own))),
        )
    console = wide_console()
    console.print(table)
    for verdict in verdicts:
        for note in filter(None, (verdict.failure, *verdict.remarks)):
            console.print(f"{verdict.family}, {verdict.problem}: {note}")
