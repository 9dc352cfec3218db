"""Builds the self-test's kernels, and checks and times each in a worker."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from torch_npu_inductor import toolchain
from torch_npu_inductor.cli.health.selftest_cases import Case
from torch_npu_inductor.decoding import counters, rotary
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error
from torch_npu_inductor.loss import logit_gradients
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.runtime.build_failures import KernelWarning
from torch_npu_inductor.tuning.choices import CatlassChoice, VendorChoice
from torch_npu_inductor.tuning.measure.bench import Trial
from torch_npu_inductor.tuning.measure.benchmark import Benchmark, Isolation
from torch_npu_inductor.tuning.measurements import Policy
from torch_npu_inductor.workbench.own_kernels import OwnKernel

log = logging.getLogger(__name__)
_MOST_OUTPUT = 20_000
_FAR_FROM_THE_MODEL = 2.0
_NO_MATMULS = {
    "rotary embedding and cache": rotary.KERNEL,
    "a cache's lengths": counters.KERNEL,
    "gradients of logits": logit_gradients.KERNEL,
}


@dataclass
class Verdict:
    """`failure` is None if the kernel computed the right result. `remarks` fail nothing."""

    family: str
    problem: str
    kernel: str
    predicted_us: float | None
    time_us: float | None = None
    aten_time_us: float | None = None
    failure: str | None = None
    remarks: list[str] = field(default_factory=list)
    build: dict[str, str] | None = None  # The source, command and output of one that failed.


def verdicts(cases: Sequence[Case], manager: DeviceManager) -> Iterator[Verdict]:
    chip = manager.chip
    choices = [CatlassChoice(case.config.source(case.problem, chip), chip) for case in cases]
    builders = toolchain.Builders()
    try:
        builds = [builders.submit(choice.build) for choice in choices]
        for case, choice, build in zip(cases, choices, builds, strict=True):
            yield _judge(case, choice, build, manager)
        for family, own in _NO_MATMULS.items():  # Last: no worker shields this process from them.
            yield _judge_own(family, own, manager)
    finally:
        builders.close()


def _judge_own(family: str, own: OwnKernel, manager: DeviceManager) -> Verdict:
    """A kernel that is no matmul is checked, but not timed."""
    verdict = Verdict(family, "a sample", own.name, None)
    try:
        verdict.failure = own.fault_of(own.load(torch.bfloat16), torch.bfloat16, manager.device)
    except RuntimeError as error:  # As a build, a launch and a fault on the device all raise.
        verdict.failure = f"{type(error).__name__}: {error}"
    return verdict


def _judge(
    case: Case, choice: CatlassChoice, build: Future[None], manager: DeviceManager
) -> Verdict:
    predicted_us = case.config.predicted_us(case.problem, manager.chip)
    verdict = Verdict(case.family, case.problem.label, choice.name, predicted_us)
    log.info("%s: %s", verdict.family, verdict.problem)
    try:
        build.result()
        _race(verdict, case, choice, manager)
    except CompileError as error:
        verdict.failure = str(error)
        script = error.folder / "command.sh"  # A wait for another process leaves none.
        verdict.build = {
            "source": choice.source.text,
            "command": script.read_text(errors="replace") if script.exists() else "",
            "output": error.output[:_MOST_OUTPUT],
        }
    except (Error, torch.OutOfMemoryError) as error:
        verdict.failure = f"{type(error).__name__}: {error}"
    return verdict


def _race(verdict: Verdict, case: Case, choice: CatlassChoice, manager: DeviceManager) -> None:
    aten, ours = VendorChoice.of(case.problem), Policy(frozenset(["catlass"]))
    benchmark = Benchmark(Trial(case.problem), manager, Isolation(), ours)
    with contextlib.closing(benchmark), warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelWarning)  # The verdict says it.
        benchmark.round([aten, choice] if operator_for(case.problem).has_vendor else [choice])
        found = benchmark.measurements(aten, ("aten", "catlass"))
    verdict.failure = found.rejected.get(choice.name)
    verdict.time_us = found.times_us.get(choice.name)
    verdict.aten_time_us = found.times_us.get(aten.name)
    if aten.name in found.rejected:
        verdict.remarks.append(f"{aten.name} gave no time: {found.rejected[aten.name]}")
    if verdict.time_us and verdict.predicted_us:
        ratio = verdict.time_us / verdict.predicted_us
        if max(ratio, 1 / ratio) > _FAR_FROM_THE_MODEL:
            verdict.remarks.append(f"it takes {ratio:.2f} times what the cost model predicts")
