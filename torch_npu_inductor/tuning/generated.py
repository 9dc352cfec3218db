"""Choices in which Inductor generates a kernel: what a user would have in the place of ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates import Problem
from catlass_templates.epilogue_tree import Node
from catlass_templates.families.fused import unfused
from torch_npu_inductor.ops import Tensors, epilogues
from torch_npu_inductor.ops.operands import torch_dtype
from torch_npu_inductor.tuning.choices import Choice, Launch
from torch_npu_inductor.tuning.measurements import ChoiceFields


@dataclass(unsafe_hash=True)
class UnfusedPair(Choice):
    """A matmul, then the problem's epilogue in a kernel of its own."""

    matmul: Choice
    problem: Problem
    is_trusted = True

    def __post_init__(self) -> None:
        self.name = f"{self.matmul.name}, then {' '.join(self.problem.fused_operations)}"
        self.backend = self.matmul.backend

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, unfused=True)

    def build(self) -> None:
        self.matmul.build()

    @contextlib.contextmanager
    def bind(self, problem: Problem, tensors: Tensors) -> Iterator[Launch]:
        product = tensors.out.new_empty(tensors.out.shape, dtype=torch_dtype(problem.dtype))
        inputs = product, *tensors.extras
        epilogue = _compile(_epilogue, _layouts(inputs), problem.epilogue, tensors.out.dtype)
        with self.matmul.bind(unfused(problem), Tensors(product, *tensors[1:4])) as multiply:

            def launch() -> None:
                multiply()
                epilogue(list(inputs))

            yield launch


@dataclass(unsafe_hash=True)
class SumChoice(Choice):
    """A multiply and a sum, as max-autotune rewrites a matmul that has one row or one column."""

    name = "triton_sum"
    backend = "triton"
    is_trusted = True

    @contextlib.contextmanager
    def bind(self, problem: Problem, tensors: Tensors) -> Iterator[Launch]:
        inputs = tensors.a, tensors.b
        kernel = _compile(_as_sum, _layouts(inputs))
        yield lambda: kernel(list(inputs))


def _epilogue(tree: Node, dtype: torch.dtype, product: torch.Tensor, *extras: Any) -> Any:
    return epilogues.as_written(tree, product, extras).to(dtype)


def _as_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.float().unsqueeze(-1) * b.float().unsqueeze(-3)).sum(-2).to(a.dtype)


def _layouts(tensors: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
    return tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)


@functools.lru_cache(maxsize=1)
def _compile(
    function: Callable[..., torch.Tensor], layouts: tuple[Any, ...], *constants: Any
) -> Callable[[list[torch.Tensor]], object]:
    # It takes seconds to import, and most tuning does without.
    from torch_npu_inductor.compat.inductor import compile_plainly

    return compile_plainly(lambda *inputs: [function(*constants, *inputs)], layouts)
