"""Choices in which Inductor generates a kernel: what a user would have in the place of ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates import Problem
from catlass_templates.problem import Role
from catlass_templates.products import each_unfused
from torch_npu_inductor.ops import Tensors, epilogues, fused
from torch_npu_inductor.ops.operands import torch_dtype
from torch_npu_inductor.tuning.choices import Choice, Launch, VendorChoice
from torch_npu_inductor.tuning.measurements import ChoiceFields


@dataclass(unsafe_hash=True)
class UnfusedPair(Choice):
    """Any quantiser, a matmul for each weight, and then any epilogue in a kernel of its own.

    For a caller that has no compiler, each operation of the epilogue is one.
    """

    matmuls: tuple[Choice, ...]
    problem: Problem
    has_compiler: bool = True
    is_trusted = True

    def __post_init__(self) -> None:
        names, operations = [each.name for each in self.matmuls], self.problem.fused_operations
        if self.problem.a_dtype:
            names, operations = ["npu.npu_dynamic_quant", *names], operations[1:]
        self.name = ", then ".join([*names, *[" ".join(operations)] * bool(operations)])
        self.backend = next((x.backend for x in self.matmuls if x.backend != "aten"), "aten")

    @classmethod
    def of_vendor(cls, problem: Problem, has_compiler: bool) -> "UnfusedPair":
        return cls(tuple(map(VendorChoice.of, each_unfused(problem))), problem, has_compiler)

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, unfused=True)

    def build(self) -> None:
        for matmul in self.matmuls:
            matmul.build()

    @contextlib.contextmanager
    def bind(self, problem: Problem, tensors: Tensors) -> Iterator[Launch]:
        held = fused.quantised(tensors.a) if problem.a_dtype else ()
        calls = list(fused.calls(problem, tensors, lambda _: held))
        outs = [call.out for _, call in calls]
        finish = _finisher(problem, outs, tensors.extras[: len(problem.extras)], self.has_compiler)
        with contextlib.ExitStack() as stack:
            bound = (x.bind(*call) for x, call in zip(self.matmuls, calls, strict=True))
            launches = list(map(stack.enter_context, bound))

            def launch() -> None:
                for old, new in zip(held, held and fused.quantised(tensors.a), strict=True):
                    old.data = new  # The matmuls then find it in L2, as they would in a model.
                returned = zip((multiply() for multiply in launches), outs, strict=True)
                finish([out if product is None else product for product, out in returned])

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


def _finisher(
    problem: Problem, products: list[torch.Tensor], extras: Sequence[torch.Tensor], compiles: bool
) -> Callable[[list[torch.Tensor]], object]:
    """Runs the epilogue on products like these."""
    if not problem.epilogue:
        return lambda products: None
    if problem.merged and problem.outputs == (problem.outputs[0]._replace(root=fused.SWIGLU),):
        return lambda products: torch.ops.npu.npu_swiglu(products[0])
    inputs = [
        x for extra, x in zip(problem.extras, extras, strict=True) if extra.role is Role.INPUT
    ]
    if not compiles:
        return lambda products: _epilogue(problem, *products, *inputs)
    kernel = _compile(_epilogue, _layouts((*products, *inputs)), problem)
    return lambda products: kernel([*products, *inputs])


def _epilogue(problem: Problem, *tensors: torch.Tensor) -> list[torch.Tensor]:
    count = len(problem.weights)
    products, inputs = fused.apart(problem, tensors[:count]), iter(tensors[count:])
    extras: Any = [next(inputs) if extra.role is Role.INPUT else None for extra in problem.extras]
    return [
        epilogues.as_written(output.root, products, extras).to(torch_dtype(output.dtype))
        for output in problem.outputs
    ]


def _as_sum(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    return [(a.float().unsqueeze(-1) * b.float().unsqueeze(-3)).sum(-2).to(a.dtype)]


def _layouts(tensors: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
    return tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)


@functools.lru_cache(maxsize=1)
def _compile(
    function: Callable[..., list[torch.Tensor]], layouts: tuple[Any, ...], *constants: Any
) -> Callable[[list[torch.Tensor]], object]:
    # It takes seconds to import, and most tuning does without.
    from torch_npu_inductor.compat.inductor import compile_plainly

    return compile_plainly(lambda *inputs: function(*constants, *inputs), layouts)
