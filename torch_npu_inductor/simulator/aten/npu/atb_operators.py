"""ATB, the transformer library that comes beside CANN. vllm-ascend loads it and warms it up."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_npu_inductor.compat import without_cann
from torch_npu_inductor.simulator.runtime import NotSimulated


def install() -> None:
    without_cann.replace_atb({"_npu_matmul_add_fp32": _matmul_add}, _refusing)


def _matmul_add(x: Tensor, weight: Tensor, total: Tensor) -> None:
    total += (x.float().unsqueeze(2) * weight.float().unsqueeze(1)).sum(0)


def _refusing(name: str) -> Callable[..., None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotSimulated(f"ATB's operator {name} is not simulated. It runs only on a card.")

    return refuse
