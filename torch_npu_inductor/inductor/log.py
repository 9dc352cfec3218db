"""What a compilation says of its tuning: a line for the graph, and tables if they are asked for."""

import math
import os
import sys
from collections.abc import Sequence
from typing import Any

from torch_npu_inductor import settings
from torch_npu_inductor.compat.inductor import AlgorithmSelectorCache, counters, ir
from torch_npu_inductor.results import Candidate, TuningResult
from torch_npu_inductor.tuning.tuner import Decision


class LoggedChoice(ir.ChoiceCaller):
    """A candidate that has been measured already."""

    def __init__(
        self, candidate: Candidate, simulated: bool, inputs: list[Any], layout: ir.Layout
    ) -> None:
        notes = ["simulated"] * simulated
        if candidate.rejected:
            notes.append(f"rejected: {candidate.rejected.splitlines()[0]}")
        super().__init__(candidate.kernel, inputs, layout, ", ".join(notes))
        self._info = {"backend": candidate.backend, "kernel": self.name, "simulated": simulated}

    def hash_key(self) -> str:
        return self.name

    def info_dict(self) -> dict[str, Any]:
        return self._info


def write_summary(results: Sequence[TuningResult], seconds: float) -> None:
    if all(result.source == "untuned" for result in results):
        return
    ours = sum(result.backend == "catlass" for result in results)
    line = f"torch-npu-inductor: {ours} of {len(results)} matmuls on CATLASS"
    if timed := [(r.time_us, r.aten_time_us) for r in results if r.time_us and r.aten_time_us]:
        time_us, aten_us = map(sum, zip(*timed, strict=True))
        unit = "simulated µs" if results[0].simulated else "µs"
        line += f", {time_us:.1f} {unit} against ATen's {aten_us:.1f}"
    print(f"{line}; tuned in {seconds:.1f} s" if seconds else line, file=sys.stderr)


def write_table(
    inputs: Sequence[Any], layout: ir.Layout, decision: Decision, off_hint: bool
) -> None:
    """`off_hint` says that it was tuned at another m than the one which the log shows."""
    result = decision.result
    if result.source != "measured" or not result.candidates:
        return
    counters["inductor"]["select_algorithm_autotune"] += 1
    if not (
        settings.current().verbose or "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED" in os.environ
    ):
        return
    milliseconds: dict[ir.ChoiceCaller, float] = {
        LoggedChoice(candidate, result.simulated, list(inputs), layout): (
            math.inf if candidate.time_us is None else candidate.time_us / 1e3
        )
        for candidate in result.candidates
    }
    title = f"{result.op} at m = {result.m} " if off_hint else result.op
    AlgorithmSelectorCache.log_results(title, list(inputs), milliseconds, decision.seconds, 0.0)
