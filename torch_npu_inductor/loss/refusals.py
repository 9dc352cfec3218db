"""Tells `report()` of a head that stays unfused."""

from torch import Tensor

from torch_npu_inductor import installation, results
from torch_npu_inductor.ops.operands import dtype_name


def report(tokens: int, weight: Tensor, reason: str) -> None:
    """`weight` is [classes, features]."""
    classes, features = map(int, weight.shape)
    result = results.TuningResult(
        *("linear_log_probs", tokens, classes, features, 1, dtype_name(weight.dtype)),
        *("aten", "unfused", installation.is_simulated()),
        source="untuned",
        reason=reason,
    )
    results.record(result)
