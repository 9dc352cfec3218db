"""MXFP8 on Ascend 950: npu_quant_matmul and npu_grouped_matmul of float8 with e8m0 scales."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_templates import DType, Problem, Strides
from catlass_templates.dtypes import FP8_DTYPES
from catlass_templates.problem import Extra, Format, Role
from catlass_templates.tiling import MX_PAIR_DEPTH, ceil_div
from catlass_templates.usual_problems import GROUPED_MX_MATMUL, MX_MATMUL, mx_problem
from torch_npu_inductor import toolchain
from torch_npu_inductor.ops import grouped_matmul, quant_matmul
from torch_npu_inductor.ops.operands import Fenced, InFractals, Operands, Tensors, torch_dtype
from torch_npu_inductor.ops.operator import Call, Operand, Operator, first_broken
from torch_npu_inductor.ops.scaled import GroupList, dtype_of, why_not_without

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0 = 293  # torch_npu.float8_e8m0fnu
# How torch_npu's operators may be told each dtype: by c10's number, by CANN's, or as itself.
NAMES_OF = {
    torch.float8_e5m2: (23, 291, torch.float8_e5m2),
    torch.float8_e4m3fn: (24, 292, torch.float8_e4m3fn),
    torch.float8_e8m0fnu: (44, E8M0, torch.float8_e8m0fnu),
}
_GROUP_SIZES = [1, 1, 32]
SCALE_OPTIONS = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": _GROUP_SIZES}
OLDEST_CANN = (9, 1)  # The first with MmadMx.
ONE = 127  # As a scale.
# The codes of 1/16 up to 4, and about the root mean square of one such value times its scale.
_CODES = {DType.FLOAT8_E4M3FN: (24, 72), DType.FLOAT8_E5M2: (44, 68)}
_TYPICAL = 1.9


def _why_not_scaled(call: Call, told: list[Any]) -> str | None:
    """`told` are the dtypes that the call names for `a`, `b` and the scales of `b` and of `a`."""
    a, b = call.a, call.b
    of_b, of_a = call.extras.get(Role.SCALE), call.extras.get(Role.TOKEN_SCALE)
    if of_a is None or of_b is None:
        return "the kernels take float8 with a scale for each matrix"
    if any(name is not None and name not in NAMES_OF[a.dtype] for name in told[:2]):
        return "the matrices are to be read as another dtype"
    for scale, name in zip((of_b, of_a), told[2:], strict=True):
        is_byte = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if not is_byte or (name or scale.dtype) not in NAMES_OF[torch.float8_e8m0fnu]:
            return "the kernels take float8 with scales of float8_e8m0fnu"
    pairs = ceil_div(a.shape[-1], MX_PAIR_DEPTH)
    shapes = (*a.shape[:-1], pairs, 2), (*b.shape[:-2], pairs, b.shape[-1], 2)
    if a.rank != 2 or (of_a.shape, of_b.shape) != shapes:
        return "a is not one matrix, or the scales are not (m, k / 64, 2) and (k / 64, n, 2)"
    return None


class _MxOperator(Operator):
    is_grouped = False

    def __init__(self, name: str, owner: Operator) -> None:
        self.vendor = owner.targets[0]
        super().__init__(name, self.vendor)
        self.targets, self.returns_list = (), owner.returns_list
        owner.variants.append(self)

    def read_problem(self, call: Call, out: Operand) -> Problem | str:
        if reason := call.why_no_problem():
            return reason
        if not toolchain.has_cann(OLDEST_CANN):
            needed = ".".join(map(str, OLDEST_CANN))
            return (
                f"the MXFP8 kernels need CANN {needed} or later, not {toolchain.runtime_version()}"
            )
        for x in (call.extras[Role.SCALE], call.extras[Role.TOKEN_SCALE]):
            if x.strides[-1] != 1 or any(step % 2 for step in x.strides[:-1]):
                return "the scales do not lie in pairs"
        is_e4m3 = call.b.dtype is torch.float8_e4m3fn
        if call.b.format is not Format.ND and not (self.is_grouped and is_e4m3):
            return "the MXFP8 kernels take FRACTAL_NZ only for experts in float8_e4m3fn"
        return super().read_problem(call, out)

    def broken_rule(self, call: Call, out: Operand) -> str | None:
        def lies_alike(matrix: Operand, scale: Operand) -> bool:
            is_transposed = scale.strides[-3:-1] == (2, 2 * scale.shape[-3])
            return 1 in scale.shape[-3:-1] or is_transposed == matrix.is_transposed

        pairs = (call.a, call.extras[Role.TOKEN_SCALE]), (call.b, call.extras[Role.SCALE])
        return first_broken(
            {
                **(grouped_matmul.rules_of_groups(call) if self.is_grouped else {}),
                "a scale is transposed with its matrix": all(lies_alike(*x) for x in pairs),
                "bias is float32": dtype_of(call.bias) in (None, torch.float32),
            }
        )

    def problem(self, call: Call, out: Operand) -> Problem:
        def strides_of(x: Operand, steps: Sequence[int]) -> Strides:
            return Strides(steps[0] * (len(steps) == 3 and x.shape[0] > 1), *steps[-2:])

        def extra(role: Role, x: Operand) -> Extra:
            if role is Role.GROUP_LIST:
                return Extra(x.element, Strides(0, 0, x.strides[0]), role)
            return Extra(x.element, strides_of(x, [step // 2 for step in x.strides[:-1]]), role)

        (m, n, k, groups), bias = call.sizes, call.bias
        a, b, result = (strides_of(x, x.strides) for x in (call.a, call.b, out))
        return Problem(
            *(self.name, m, n, k, call.a.element, a, b, result, groups),
            bias=Strides(0, 0, bias.strides[0]) if bias else None,
            extras=tuple(extra(*pair) for pair in call.extras.items()),
            out_dtype=out.element,
            bias_dtype=bias.element if bias else None,
            grouped_along="m" if self.is_grouped else None,
            lists_sizes=call.lists_sizes,
        )

    def example(self, m: int, n: int, k: int, dtype: DType, layout: str, batch: int) -> Problem:
        return mx_problem(self.name, m, n, k, dtype, layout, batch)

    def why_not(self, problem: Problem) -> str | None:
        if problem.dtype not in FP8_DTYPES:
            return f"{self.name} does not take {problem.dtype.value}"
        roles = [Role.GROUP_LIST] * self.is_grouped + [Role.SCALE, Role.TOKEN_SCALE]
        if [extra.role for extra in problem.extras] != roles or not problem.out_dtype:
            return f"{self.name} takes an output dtype, and the extras {', '.join(roles)}"
        if self.is_grouped != (problem.grouped_along == "m"):
            return f"only {GROUPED_MX_MATMUL} has groups, and they are along m"
        if problem.batch > 1 and not self.is_grouped:
            return f"{self.name} has no batch, but batch is {problem.batch}"
        return None

    def operands(self, problem: Problem, device: torch.device) -> Operands:
        """Scaled so that the product and the bias are both near 1."""
        m, n, k, pairs = problem.m, problem.n, problem.k, ceil_div(problem.k, MX_PAIR_DEPTH)
        groups = (problem.batch,) * self.is_grouped

        def matrices(shape: tuple[int, ...], strides: Strides, kind: Any = _Codes) -> Any:
            steps, codes = strides[-len(shape) :], _CODES[problem.dtype]
            return kind(shape, steps, problem.dtype, device, codes, signed=True)

        def scales(shape: tuple[int, ...], extra: Extra, middle: int) -> Fenced:
            steps = *(2 * step for step in extra.strides[-len(shape) :]), 1
            return _Codes((*shape, 2), steps, extra.dtype, device, (middle - 1, middle + 2))

        of_b, of_a = problem.extras[-2:]
        shrunk = ONE - round(math.log2(_TYPICAL**2 * math.sqrt(k)))
        bias_dtype = problem.bias_dtype or DType.FLOAT32
        in_fractals = problem.b_format is Format.FRACTAL_NZ
        return Operands(
            problem,
            Fenced((m, n), problem.out[1:], problem.product_dtype, device),
            matrices((m, k), problem.a),
            matrices((*groups, k, n), problem.b, _CodesInFractals if in_fractals else _Codes),
            problem.bias and Fenced((n,), (problem.bias.column or 1,), bias_dtype, device),
            (
                *(GroupList(problem, device) for _ in groups),
                scales((*groups, pairs, n), of_b, shrunk),
                scales((m, pairs), of_a, ONE),
            ),
        )


class DenseMx(_MxOperator):
    def claims(self, given: dict[str, Any]) -> bool:
        return given["x1"].dtype in _FP8

    def read(self, given: dict[str, Any]) -> Call:
        a, b, bias, of_a = (given[name] for name in ("x1", "x2", "bias", "pertoken_scale"))
        extras = {Role.SCALE: given["scale"]} | ({Role.TOKEN_SCALE: of_a} if of_a else {})
        call = Call(a, b, bias, extras)
        told = [given[f"{name}_dtype"] for name in ("x1", "x2", "scale", "pertoken_scale")]
        if list(given["group_sizes"] or _GROUP_SIZES) != _GROUP_SIZES:
            call.why_not = f"the kernels take float8 with group_sizes={_GROUP_SIZES}"
        elif b.rank != 2 or (bias and bias.shape != b.shape[1:]):
            call.why_not = "the MXFP8 kernels take one matrix of weights, and one row of bias"
        else:
            reason = why_not_without(given, "offset", "y_scale")
            call.why_not = reason or _why_not_scaled(call, told)
        return call

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        return self.vendor(
            *(tensors.a, tensors.b, tensors.extras[0]),
            pertoken_scale=tensors.extras[1],
            bias=tensors.bias,
            output_dtype=tensors.out.dtype,
            **SCALE_OPTIONS,
        )

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        a, b = _widened(tensors)
        return (a @ b + (0 if tensors.bias is None else tensors.bias)).to(tensors.out.dtype)


class GroupedMx(_MxOperator):
    is_grouped = True

    def claims(self, given: dict[str, Any]) -> bool:
        return any(x.dtype in _FP8 for x in given["x"])

    def read(self, given: dict[str, Any]) -> Call:
        names = "x", "weight", "scale", "per_token_scale"
        lists, group_list = [given[name] or [None] for name in names], given["group_list"]
        a, b, of_b, of_a = (tensors[0] for tensors in lists)
        extras = {Role.GROUP_LIST: group_list, Role.SCALE: of_b, Role.TOKEN_SCALE: of_a}
        extras = {role: x for role, x in extras.items() if isinstance(x, Operand)}
        call = Call(a, b, None, extras, b.shape[0], lists_sizes=given["group_list_type"] == 1)
        single = all(len(tensors) == 1 for tensors in lists) and given["split_item"] in (2, 3)
        listed = Role.GROUP_LIST in extras and given["group_list_type"] in (None, 0, 1)
        others = [name for name in given if name.startswith(("antiquant", "activation"))]
        if not (single and listed and given["group_type"] == 0 and b.rank == 3):
            call.why_not = "the MXFP8 kernels take one x, weight and output, and groups along m"
        elif group_list.shape != b.shape[:1]:
            call.why_not = "group_list does not have an entry for each weight"
        else:
            reason = why_not_without(given, "bias", "offset", "act_type", *others)
            call.why_not = reason or _why_not_scaled(call, [given[f"{x}_dtype"] for x in names])
        return call

    def product(self, problem: Problem, tensors: Tensors) -> Tensor:
        group_list, of_b, of_a = tensors.extras
        return self.vendor(
            *([tensors.a], [tensors.b]),
            scale=[of_b],
            per_token_scale=[of_a],
            group_list=group_list,
            split_item=2,
            group_type=0,
            group_list_type=int(problem.lists_sizes),
            output_dtype=tensors.out.dtype,
            scale_dtype=E8M0,
            per_token_scale_dtype=E8M0,
        )[0]

    def product_on_host(self, problem: Problem, tensors: Tensors) -> Tensor:
        (a, b), listed = _widened(tensors), tensors.extras[0]
        ends = listed.cumsum(0) if problem.lists_sizes else listed
        spans = itertools.pairwise([0, *ends.tolist()])
        parts = [a[first:end] @ weight for (first, end), weight in zip(spans, b, strict=True)]
        return torch.cat(parts).to(tensors.out.dtype)


def _widened(tensors: Tensors) -> tuple[Tensor, Tensor]:
    """`a` and `b` times their scales."""

    def scaled(lines: Tensor, pairs: Tensor) -> Tensor:
        scales = pairs.view(torch.float8_e8m0fnu).float().flatten(-2)
        return (
            lines.float() * scales.repeat_interleave(MX_PAIR_DEPTH // 2, -1)[..., : lines.shape[-1]]
        )

    of_b, of_a = tensors.extras[-2:]
    return scaled(tensors.a, of_a), scaled(tensors.b.mT, of_b.transpose(-3, -2)).mT


class _Codes(Fenced):
    """Bytes from `codes[0]` up to `codes[1]`, made as int8: few operators take float8."""

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        device: torch.device,
        codes: tuple[int, int],
        signed: bool = False,
    ) -> None:
        super().__init__(shape, strides, DType.INT8, device)
        self._bytes, self._codes, self._signed = self.tensor, codes, signed
        self.tensor = self._bytes.view(torch_dtype(dtype))

    def poison(self) -> None:
        self.storage.fill_(-1)  # NaN in all three formats.

    def fill(self, generator: torch.Generator) -> None:
        self.poison()
        first, end = self._codes
        drawn = torch.empty(self._bytes.shape, dtype=torch.float32, device=self._bytes.device)
        drawn.uniform_(-1 if self._signed else 0, 1, generator=generator)
        codes = (drawn.abs() * (end - first)).floor() + first
        self._bytes.copy_(torch.where((drawn < 0) | (codes > 127), codes % 128 - 128, codes))


class _CodesInFractals(InFractals):
    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        device: torch.device,
        codes: tuple[int, int],
        signed: bool,
    ) -> None:
        self._drawn = dtype, device, codes, signed
        super().__init__(shape, strides, dtype, device)

    def values(self, generator: torch.Generator) -> Tensor:
        plain = _Codes(tuple(self.storage.shape), self.storage.stride(), *self._drawn)
        plain.fill(generator)
        return plain.tensor


OPERATORS = [
    DenseMx(MX_MATMUL, quant_matmul.OPERATORS[0]),
    GroupedMx(GROUPED_MX_MATMUL, grouped_matmul.OPERATORS[0]),
]
