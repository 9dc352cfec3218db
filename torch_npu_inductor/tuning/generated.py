"""Choices in which Inductor generates a kernel: what a user would have in the place of ours."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from catlass_templates.epilogue_tree import SWIGLU
from catlass_templates.graph.fusion import Computation, Fusion, Slot
from catlass_templates.problem import Role
from torch_npu_inductor.ops import Tensors, fused, prologues
from torch_npu_inductor.tuning.choices import Choice, Launch
from torch_npu_inductor.tuning.measurements import ChoiceFields


@dataclass(unsafe_hash=True)
class UnfusedPair(Choice):
    """Any norm and quantiser, a matmul for each weight and term, and one kernel for the rest.

    For a caller that has no compiler, each operation of the epilogue is one.
    """

    matmuls: tuple[Choice, ...]
    fusion: Fusion
    has_compiler: bool = True
    is_trusted = True

    def __post_init__(self) -> None:
        names, operations = [each.name for each in self.matmuls], self.fusion.operations
        names = [*(f"npu.npu_{step}" for step in self.fusion.before_the_matmuls), *names]
        operations = *["add"] * bool(self.fusion.terms), *operations
        self.name = ", then ".join([*names, *[" ".join(operations)] * bool(operations)])
        self.backend = next((x.backend for x in self.matmuls if x.backend != "aten"), "aten")

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, unfused=True)

    def build(self) -> None:
        for matmul in self.matmuls:
            matmul.build()

    @contextlib.contextmanager
    def bind(self, problem: Computation, tensors: Tensors) -> Iterator[Launch]:
        fusion = self.fusion
        held, make_again = _prologue_apart(fusion, tensors, fusion.quantises)
        calls = [*fused.calls(fusion, tensors, held), *fused.term_calls(fusion, tensors)]
        outs = [call.out for _, call in calls]
        inputs = fusion.with_role(Role.INPUT, tensors.in_order)
        finish = _finisher(fusion, outs, inputs, self.has_compiler)
        with contextlib.ExitStack() as stack:
            bound = (x.bind(*call) for x, call in zip(self.matmuls, calls, strict=True))
            launches = list(map(stack.enter_context, bound))

            def launch() -> None:
                make_again()
                returned = zip((multiply() for multiply in launches), outs, strict=True)
                finish([out if product is None else product for product, out in returned])

            yield launch


@dataclass(unsafe_hash=True)
class NormFirst(Choice):
    """A fusion's norm in a launch of its own, and then `rest`, our kernel for all that follows."""

    rest: Choice
    fusion: Fusion
    backend = "catlass"
    is_trusted = True

    def __post_init__(self) -> None:
        self.name = f"npu.npu_{self.fusion.before_the_matmuls[0]}, then {self.rest.name}"

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, unfused=True)

    def build(self) -> None:
        self.rest.build()

    @contextlib.contextmanager
    def bind(self, problem: Computation, tensors: Tensors) -> Iterator[Launch]:
        fusion, rest = self.fusion, self.fusion.after_norm
        held, make_again = _prologue_apart(fusion, tensors, False)
        given = dict(zip(fusion.slots, tensors.in_order, strict=True)) | {Slot(Role.A): held[0]}
        with self.rest.bind(rest, Tensors.of(rest, [given[x] for x in rest.slots])) as multiply:

            def launch() -> None:
                make_again()
                multiply()

            yield launch


@dataclass(unsafe_hash=True)
class SumChoice(Choice):
    """A multiply and a sum, as max-autotune rewrites a matmul that has one row or one column."""

    name = "triton_sum"
    backend = "triton"
    is_trusted = True

    @contextlib.contextmanager
    def bind(self, problem: Computation, tensors: Tensors) -> Iterator[Launch]:
        inputs = tensors.a, tensors.b
        kernel = _compile(_as_sum, _layouts(inputs))
        yield lambda: kernel(list(inputs))


def _prologue_apart(
    fusion: Fusion, tensors: Tensors, quantises: bool
) -> tuple[Sequence[torch.Tensor], Callable[[], None]]:
    """What any prologue makes, and a function that makes it again in those tensors."""
    held = prologues.as_timed(fusion, tensors, quantises) if fusion.prologue else ()

    def make_again() -> None:
        made = held and prologues.as_timed(fusion, tensors, quantises)
        for old, new in zip(held, made, strict=True):
            old.data = new  # The matmuls then find it in L2, as they would in a model.

    return held, make_again


def _finisher(
    fusion: Fusion, products: list[torch.Tensor], inputs: Sequence[torch.Tensor], compiles: bool
) -> Callable[[list[torch.Tensor]], object]:
    """Runs the epilogue on products like these."""
    if not fusion.terms and fusion.stores == Fusion.side_by_side(fusion.matmuls).stores:
        return lambda products: None
    if not fusion.terms and [store.node for store in fusion.stores] == [SWIGLU]:
        return lambda products: torch.ops.npu.npu_swiglu(products[0])
    if not compiles:
        return lambda products: fused.unfused(fusion, *products, *inputs)
    kernel = _compile(fused.unfused, _layouts((*products, *inputs)), fusion)
    return lambda products: kernel([*products, *inputs])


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
