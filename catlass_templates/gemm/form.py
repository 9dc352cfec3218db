"""What all parts need to know of a fusion, whatever the tiling: csrc/kernels/form.h."""

import functools
from dataclasses import replace
from typing import NamedTuple

from catlass_templates.dtypes import FLOAT_DTYPES, FP8_DTYPES, DType
from catlass_templates.epilogue_tree import PRODUCT
from catlass_templates.graph.fusion import Computation, Fusion, Slot
from catlass_templates.graph.simplify import simplified
from catlass_templates.operands import adds_bias, needs_epilogue, why_not_operands
from catlass_templates.problem import Format, Problem, Role
from catlass_templates.tiling import round_up

MOST_WEIGHTS = 4
MOST_OPERANDS = 11  # Beyond `out`, `a`, `b` and the bias.
_FIRST_FOUR = {Slot(role) for role in (Role.OUTPUT, Role.A, Role.WEIGHT, Role.BIAS)}
_UNTYPED = Role.BIAS, Role.SCALE, Role.TOKEN_SCALE, Role.GROUP_LIST


class Part(NamedTuple):
    """A part as it was picked for a form and a tiling."""

    cpp: str
    headers: tuple[str, ...] = ()
    refusal: str | None = None
    is_mixed: bool = False
    """Whether it needs a binary for both kinds of core."""
    parameters: tuple[int, ...] = ()


class Form:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion, self.first = fusion, fusion.matmuls[0]
        first, self.products = self.first, len(fusion.products)
        self.is_int8, self.is_mx = first.dtype is DType.INT8, first.dtype in FP8_DTYPES
        self.is_side_by_side = fusion.is_side_by_side
        self.is_merged = self.products > len(fusion.matmuls)
        self.is_one_float_product = self.products == 1 and first.dtype in FLOAT_DTYPES
        # Whether the vector cores must apply alpha, beta and the bias.
        self.is_scaled = needs_epilogue(first) or (adds_bias(first) and bool(first.bias_dtype))
        self.is_scaled &= self.is_one_float_product and not first.grouped_along
        self.reduces = any(store.node.axis for store in fusion.stores) and not fusion.requantises
        self._extras = {slot: x for slot, x in fusion.slots.items() if slot not in _FIRST_FOUR}
        self.refusal = self._why_not()

    @staticmethod
    @functools.lru_cache(maxsize=1)  # Each of hundreds of configs asks the same.
    def of(computation: Computation) -> "Form":
        return Form(Fusion.of(computation))

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether the fixpipe's one rounding of each sum is all there is to do."""
        first, stores = self.first, self.fusion.stores
        if stores[0].index is not None:
            return False
        if self.is_int8:
            return first.product_dtype is DType.INT32 and bool(first.extras)
        is_rounded_once = first.product_dtype in (DType.FLOAT32, stores[0].dtype)
        return is_rounded_once and not self.is_scaled and simplified(self.fusion) == [PRODUCT]

    @functools.cached_property
    def on_the_cube(self) -> Problem:
        """A plain matmul with as many outputs, which fills a cube core's buffers alike."""
        biases = (x.bias for x in self.fusion.matmuls if x.bias and x.dtype in FLOAT_DTYPES)
        bare = replace(self.first, extras=(), out_dtype=None, bias_dtype=None)
        return replace(bare, n=self.columns(1), bias=next(biases, None))

    def columns(self, tile_n: int) -> int:
        """Of all outputs that lie side by side, each of which starts a new tile."""
        *others, last = self.fusion.widths
        return sum(round_up(n, tile_n) for n in others) + last

    @functools.cached_property
    def cpp(self) -> str:
        first, slots = self.first, self.fusion.slots
        operands = {Slot(Role.OUTPUT): slots[Slot(Role.OUTPUT)], **self._extras}
        if self.is_int8 and list(operands)[-1].role is Role.SCALE and not self.fusion.prologue:
            # It may be absent, so both forms share a binary.
            operands[Slot(Role.TOKEN_SCALE)] = DType.FLOAT32
        bias = DType.FLOAT32 if self.is_mx else first.bias_dtype or first.dtype
        head = [slots[Slot(Role.A)].cpp_name, first.dtype.cpp_name]
        head += ["void" if self.is_int8 else bias.cpp_name, first.product_dtype.cpp_name]
        weights = "Merged" if self.is_merged else "SideBySide" if self.is_side_by_side else "Joined"
        lines = [", ".join([*head, f"Weights::k{weights}"]), *map(self._declared, operands.items())]
        return "Form<" + ",\n    ".join(lines) + ">"

    def _declared(self, operand: tuple[Slot, DType]) -> str:
        (role, number), dtype = operand
        words = [f"Role::k{role.value.title().replace(' ', '')}", str(number)]
        if role not in _UNTYPED:
            words += [dtype.cpp_name, *(f"Extent::k{x}" for x in [self._extent(role, number)] if x)]
        elif self.is_mx and role in (Role.SCALE, Role.TOKEN_SCALE):
            words.append("ScalePair")
        if role is Role.OUTPUT and dtype is DType.FLOAT8_E8M0FNU:
            words[2:] = "ScalePair", "Extent::kPerPair"
        return f"Is<{', '.join(words)}>"

    def _extent(self, role: Role, number: int) -> str | None:
        if role is Role.OUTPUT:
            store = self.fusion.stores[number]
            reduced = {-1: "PerRow", -2: "PerColumn"}.get(store.node.axis or 0)
            return reduced if store.index is None else "Scattered"
        return "PerBlock" if role is Role.INPUT and self.fusion.inputs[number].blocks else None

    def _why_not(self) -> str | None:
        first, matmuls, stores = self.first, self.fusion.matmuls, self.fusion.stores
        if len(matmuls) > MOST_WEIGHTS:
            return f"it has more than {MOST_WEIGHTS} weights"
        if len(self._extras) > MOST_OPERANDS:
            return f"it has more than {MOST_OPERANDS} extras and further outputs"
        are_apart = self.fusion.are_apart
        if are_apart and not (
            self.is_side_by_side and first.batch == 1 and all(x.is_plain for x in matmuls)
        ):
            return "only plain matrices side by side may each have their own left operand"
        if (
            len({(x.m, x.k, x.batch, x.dtype, x.product_dtype, are_apart or x.a) for x in matmuls})
            > 1
        ):
            return "its matmuls differ in their left operand or their dtypes"
        if self.is_side_by_side:
            if first.grouped_along or {x.dtype for x in stores} != {first.product_dtype}:
                return "outputs side by side take no groups, and have their products' dtype"
            if any(store.index is not None for store in stores):
                return "outputs side by side are not scattered"
        elif len({x.n for x in matmuls}) > 1:
            return "the products that an epilogue joins differ in width"
        if self.is_merged and (len(matmuls) > 1 or first.n % 2):
            return "only one weight, of an even width, has halves"
        reasons = map(why_not_operands, self.fusion.parts)
        return self._why_not_terms() or next(filter(None, reasons), None)

    def _why_not_terms(self) -> str | None:
        first, matmuls, terms = self.first, self.fusion.matmuls, self.fusion.terms
        if not terms:
            return None
        if first.dtype not in FLOAT_DTYPES or first.batch > 1 or first.extras or self.is_scaled:
            return "a term is added to floating-point matrices, with at most a row of bias"
        if len(terms) != len(matmuls) or not any(terms):
            return "its terms are not one for each weight"
        for matmul, term in zip(matmuls, terms, strict=True):
            if term and (term.op, term.m, term.n, term.batch) != ("mm", matmul.m, matmul.n, 1):
                return "a term is not an mm of its product's shape"
            if term and term.b_format is not Format.ND:
                return "a term's factor is in FRACTAL_NZ"
        if {x.dtype for x in terms if x} not in ({first.dtype}, {DType.FLOAT32}):
            return "its terms are neither all float32 nor all of its matrices' dtype"
        return None
