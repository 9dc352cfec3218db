"""What an operator provides to Inductor, eager mode, the tuner and the command line."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem
from catlass_templates.problem import Format, Role
from torch_npu_inductor import installation
from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.ops.operands import Operands, Tensors, dtype_name
from torch_npu_inductor.results import TuningResult

_DTYPES = {dtype.value for dtype in DType}
_HF32_EPSILON = 2.0**-10


@dataclass(frozen=True, eq=False)
class Operand:
    """What is known of `value`, a tensor or a node of a graph, whose sizes may be only hints."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    format: Format | None = Format.ND
    value: Any = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        format_ = Format.ND if tensor.is_meta else format_of(tensor)
        shape = tuple(tensor.shape)
        return cls(shape, tensor.stride(), tensor.dtype, tensor.device, format_, tensor)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_transposed(self) -> bool:
        """As torch_npu tells: it makes any other matrix contiguous."""
        return self.strides[-2:] == (1, self.shape[-2])

    @property
    def element(self) -> DType:
        return DType(dtype_name(self.dtype))


@dataclass
class Call:
    """A call's operands in the order that kernels take them. `why_not` if no kernel can."""

    a: Operand
    b: Operand
    bias: Operand | None = None
    extras: Mapping[Role, Operand] = dataclasses.field(default_factory=dict)
    batch: int = 1
    alpha: Any = 1
    beta: Any = 1
    lists_sizes: bool = False
    folds_rows: bool = False
    """Whether kernels must see all leading axes of `a`, and of the result, as one."""
    why_not: str | None = None
    variant: "Operator | None" = None
    """The variant that read it, if one did."""

    @property
    def by_role(self) -> dict[Role, Operand]:
        bias = {Role.BIAS: self.bias} if self.bias else {}
        return {Role.A: self.a, Role.WEIGHT: self.b, **bias, **self.extras}

    @property
    def inputs(self) -> list[Operand]:
        return list(self.by_role.values())

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """m, n, k and the batch."""
        m, k = (1, *self.a.shape)[-2:]
        return m, self.b.shape[-1], k, self.batch

    def map(self, change: Callable[[Operand], Operand]) -> "Call":
        extras = {role: change(extra) for role, extra in self.extras.items()}
        a, b, bias = change(self.a), change(self.b), self.bias and change(self.bias)
        return dataclasses.replace(self, a=a, b=b, bias=bias, extras=extras)

    def why_no_problem(self) -> str | None:
        """Why no `Problem` describes it, if none does."""
        if self.why_not:
            return self.why_not
        for name in (dtype_name(x.dtype) for x in self.inputs):
            if name not in _DTYPES:
                return f"there are no CATLASS kernels for {name}"
        if self.a.dtype != self.b.dtype:
            return "its two matrices differ in dtype"
        if len({x.device for x in self.inputs}) > 1:
            return "its operands are on different devices"
        if 0 in self.sizes:
            return "one of its sizes is 0"
        if not all(
            isinstance(x, int | float) and math.isfinite(x) for x in (self.alpha, self.beta)
        ):
            return "alpha or beta is not a finite constant"
        others = (x for x in self.inputs if x is not self.b)
        if self.b.format is None or any(x.format is not Format.ND for x in others):
            return "an operand is in a private format, and only b may be in FRACTAL_NZ"
        return None


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, with the defaults of those that were left out."""
    given = {each.name: each.default_value for each in schema_of(target).arguments}
    return given | dict(zip(given, args, strict=False)) | dict(kwargs)


def first_broken(rules: Mapping[str, object]) -> str | None:
    """The first of the rules that does not hold."""
    return next((rule for rule, holds in rules.items() if not holds), None)


class Operator(ABC):
    """All that one operator is. Its `name` is its problems' `op`."""

    has_vendor = True
    """Whether torch_npu computes it on the device. If not, the host's result verifies kernels."""
    why_vendor_may_not_win: str | None = None
    returns_list = False
    inductor_lowers_it = True
    """False where Inductor or torch_npu gets it wrong, and the operator must be called as it is."""

    def __init__(self, name: str, *targets: Any) -> None:
        self.name, self.targets = name, targets
        self.reported_as = name.partition(".")[0]
        self.vendor_name = f"{targets[0].namespace}.{self.reported_as}"
        self.variants: list[Operator] = []
        """Operators of their own for the calls of `targets` that they claim."""

    def claims(self, given: dict[str, Any]) -> bool:
        """As a variant: whether the call with these arguments is for it."""
        return False

    def read_call(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """`read` for a call of one of `targets`, with an `Operand` in the place of each tensor."""
        given = by_name(target, args, kwargs)
        for variant in self.variants:
            if variant.claims(given):
                return dataclasses.replace(variant.read(given), variant=variant)
        return self.read(given)

    def read_problem(self, call: Call, out: Operand) -> Problem | str:
        """The problem of a call that gives `out`, or why there is none."""
        if call.variant and call.variant is not self:
            return call.variant.read_problem(call, out)
        if dtype_name(out.dtype) not in _DTYPES:
            return f"there are no CATLASS kernels for {dtype_name(out.dtype)}"
        if reason := call.why_no_problem():
            return reason
        # A profile's operands have no device, and the vendor has taken them.
        if call.a.device.type == "npu" and (rule := self.broken_rule(call, out)):
            return f"the vendor's operator refuses it: {rule}"
        hf32 = call.a.dtype == torch.float32 and torch.get_device_module("npu").matmul.allow_hf32
        return dataclasses.replace(
            self.problem(call, out), allow_hf32=bool(hf32), b_format=call.b.format or Format.ND
        )

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        """One of the vendor's that the call breaks, although the shape function lets it pass."""
        return None

    def untuned(self, call: Call, reason: str) -> TuningResult:
        """The result of leaving a call to the vendor."""
        return TuningResult(
            *(self.reported_as, *call.sizes, dtype_name(call.a.dtype), "aten", self.vendor_name),
            simulated=installation.is_simulated(),
            source="untuned",
            reason=reason,
        )

    def compute(self, problem: Problem, tensors: Tensors) -> None:
        """Writes all of the problem's result to `tensors.out`, without any kernel of ours."""
        result = self.product(problem, tensors)
        if result is not tensors.out:
            tensors.out.copy_(result)

    def tolerance(self, problem: Problem, dtype: torch.dtype) -> float:
        """For a product of `dtype`: two roundings, and a float32 sum in another order."""
        if not dtype.is_floating_point:
            return 0.0
        reordering = 2 * math.sqrt(problem.k) * torch.finfo(torch.float32).eps
        hf32 = 4 * _HF32_EPSILON if problem.allow_hf32 and dtype == torch.float32 else 0.0
        return 2 * torch.finfo(dtype).eps + reordering + hf32

    @abstractmethod
    def read(self, given: dict[str, Any]) -> Call:
        """The call with these arguments, by name. It looks at no strides: they may be unsettled."""

    @abstractmethod
    def problem(self, call: Call, out: Operand) -> Problem:
        """For a call that has no reason against it."""

    @abstractmethod
    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        """The usual call with these sizes, on unpadded operands."""

    @abstractmethod
    def why_not(self, problem: Problem) -> str | None:
        """Why no call of this operator gives `problem`, which may have been typed."""

    @abstractmethod
    def operands(self, problem: Problem, device: torch.device) -> Operands:
        """Tensors to measure and verify on."""

    @abstractmethod
    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        """The vendor's result: `tensors.out`, or else a new tensor."""

    @abstractmethod
    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        """The same from tensors on the CPU."""
