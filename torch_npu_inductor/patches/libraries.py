"""The patch of transformers. It is applied once that has been imported, and loads nothing."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_inductor import settings
from torch_npu_inductor.patches.patch import Patch, takes

GENERATION = "transformers.generation.utils"
_CRITERIA = "_valid_auto_compile_criteria"
_looks_right = takes("self", "model_kwargs", "generation_config")


class _AsIfOnCuda:
    device = torch.device("cuda")

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _also_on_npu(may_compile: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(may_compile)
    def check(self: Any, model_kwargs: Any, generation_config: Any) -> bool:
        is_wanted = generation_config.compile_config is not None or not settings.current().eager
        model = _AsIfOnCuda(self) if self.device.type == "npu" and is_wanted else self
        return may_compile(model, model_kwargs, generation_config)

    return check


def patches() -> list[Patch]:
    """None for a release that decides in another way."""
    mixin = getattr(sys.modules.get(GENERATION), "GenerationMixin", None)
    if not _looks_right(getattr(mixin, _CRITERIA, None)):
        return []
    why = "`generate` compiles its step only on the devices that it lists"
    return [
        Patch(
            f"GenerationMixin.{_CRITERIA}",
            lambda: mixin,
            _CRITERIA,
            _also_on_npu,
            _looks_right,
            why,
        )
    ]
