"""`npu-inductor check`."""

import dataclasses
import itertools
import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from catlass_templates import Chip, KernelSource, Problem, Strides, Template
from catlass_templates.errors import BadTemplate
from catlass_templates.operands import is_transposed
from catlass_templates.problem import FLOAT_DTYPES
from torch_npu_inductor import installation
from torch_npu_inductor.cli.authoring.scripts import check_script, is_script
from torch_npu_inductor.cli.authoring.workbench import (
    load_template,
    simulate_launch,
    simulated_chip,
)
from torch_npu_inductor.cli.options import AsJson, ChipName
from torch_npu_inductor.cli.tables import progress

if TYPE_CHECKING:
    from torch_npu_inductor.simulator.ascendc import Finding
    from torch_npu_inductor.simulator.clock.timeline import SourceLine

# Smaller than a fractal, ragged, one row, one column, several tiles each way, and whole tiles.
_SHAPES = ((1, 1, 1), (17, 33, 65), (1, 300, 130), (130, 1, 40), (290, 530, 600), (256, 256, 512))
_LAYOUTS = ("NN", "NT", "TN", "TT")
# On so few cores each takes several tiles, which is where most races hide.
_FEW_CORES = 2
_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong, with the first problem that showed it."""

    kind: str
    kernel: str
    problem: str
    report: str
    file: str | None = None
    line: int | None = None


def check(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR|SCRIPT.py", help="A template's folder, or a script.")
    ],
    chip_name: ChipName = None,
    as_json: AsJson = False,
) -> None:
    """Run a template on ragged shapes against torch, with all of the simulator's checks on.

    Or run a script that launches kernels, with the same checks, and look in their source for what
    a card's compiler would refuse. Exits with 1 if anything is found.
    """
    if is_script(folder):
        return check_script(folder, chip_name, as_json)
    template = load_template(folder)
    chip = simulated_chip("check", chip_name)
    cases, refused = _cases(template, chip)
    from torch_npu_inductor import toolchain

    faults: dict[object, Fault] = {}
    failed = 0
    with progress(f"Checking {template.name} on a simulated {chip.name}: {len(cases)} runs"):
        toolchain.build_all(dict.fromkeys(source for source, _, _ in cases), chip)
        for case in cases:
            found = _run(*case)
            failed += bool(found)
            for fault in found:
                faults.setdefault((fault.kind, fault.file, fault.line), fault)
    if as_json:
        result = {"template": template.name, "chip": chip.name, "runs": len(cases)}
        findings = [dataclasses.asdict(fault) for fault in faults.values()]
        result |= {"failed": failed, "refused": refused, "findings": findings}
        print(json.dumps(result, indent=2))
    else:
        _print(list(faults.values()), refused)
        outcome = f"{failed} of {len(cases)} runs failed" if failed else f"{len(cases)} runs passed"
        print(f"{template.name}: {outcome} on a simulated {chip.name}.")
    if failed:
        raise typer.Exit(1)


def _problems() -> Iterator[Problem]:
    for dtype, layout in itertools.product(FLOAT_DTYPES, _LAYOUTS):
        for shape in _SHAPES:
            yield Problem.dense(*shape, dtype, layout)
        yield Problem.dense(150, 270, 24, dtype, layout, "addmm")
        yield Problem.dense(40, 50, 70, dtype, layout, "bmm", batch=5)
        dense = Problem.dense(45, 75, 90, dtype, layout)
        yield dataclasses.replace(
            dense, a=_padded(dense.a), b=_padded(dense.b), out=_padded(dense.out)
        )
        scaled = Problem.dense(40, 50, 70, dtype, layout, "baddbmm", batch=5)
        yield dataclasses.replace(scaled, bias=scaled.out, alpha=-2.0, beta=0.5)


def _padded(strides: Strides) -> Strides:
    return Strides(*(step + 3 if step > 1 else step for step in strides))


def _cases(
    template: Template, chip: Chip
) -> tuple[list[tuple[KernelSource, Chip, Problem]], dict[str, int]]:
    """Each config with each problem that it takes, and how often each reason to refuse came up."""
    cases, refused = [], Counter[str]()
    few_cores = dataclasses.replace(chip, cube_cores=_FEW_CORES)
    for problem in filter(template.takes, _problems()):
        for config in template.configs(problem, chip):
            if reason := config.why_not(problem, chip):
                refused[reason] += 1
                continue
            source = config.source(problem, chip)
            cases.append((source, few_cores, problem))
            if problem.m >= 256:
                cases.append((source, chip, problem))
    if not cases:
        reasons = "; ".join(refused) or "it offers no config"
        raise BadTemplate(f"{template.name} takes none of the problems to check it on: {reasons}.")
    return cases, dict(refused)


def _run(source: KernelSource, chip: Chip, problem: Problem) -> list[Fault]:
    import torch

    from torch_npu_inductor import toolchain
    from torch_npu_inductor.ops import operator_for
    from torch_npu_inductor.ops.reference import Reference

    operands = operator_for(problem).operands(problem, torch.device("npu"))
    operands.fill()
    operands.fenced_outputs[0].poison()
    where = source.name, _describe(problem, chip)
    try:
        runs = simulate_launch(source, chip, operands)
    except toolchain.KernelRefused as refusal:
        report = f"why_not accepts this problem, but the kernel refuses it: {refusal.reason}"
        return [Fault("refusal", *where, report)]
    findings = [finding for run in runs for finding in run.findings]
    if findings:
        return [Fault(f.kind, *where, str(f), *_own_line(f)) for f in findings]
    tensors = operands.tensors.on_host()
    expected = problem.alpha * tensors.a.double() @ tensors.b.double()
    if tensors.bias is not None:
        expected += problem.beta * tensors.bias.double()
    wrong = Reference(operands, expected.to(tensors.out.dtype).to("npu")).fault()
    return [Fault("result", *where, wrong)] if wrong else []


def _own_line(finding: "Finding") -> "SourceLine | tuple[()]":
    """The innermost line that is the author's, not that of a helper it calls."""
    from torch_npu_inductor import toolchain

    helpers = (str(installation.CSRC), str(toolchain.catlass_include()))
    own = (line for line in finding.stack if not line.file.startswith(helpers))
    return next(own, finding.source or ())


def _describe(problem: Problem, chip: Chip) -> str:
    operands = (problem.a, problem.k), (problem.b, problem.n)
    layout = "".join("NT"[is_transposed(*operand)] for operand in operands)
    batch = f"{problem.batch} of " if problem.batch > 1 else ""
    shape = f"{batch}{problem.m}x{problem.n}x{problem.k}"
    return f"{problem.op} {shape} {problem.dtype.value} {layout} on {chip.cube_cores} cores"


def _print(faults: list[Fault], refused: dict[str, int]) -> None:
    for fault in faults[:_FAULTS_SHOWN]:
        print(f"{fault.kernel}, {fault.problem}:\n{textwrap.indent(fault.report, '  ')}\n")
    if len(faults) > _FAULTS_SHOWN:
        print(f"{len(faults) - _FAULTS_SHOWN} more findings are left out; --json lists all.")
    for reason, count in refused.items():
        print(f"Skipped {count} runs: {reason}.")
