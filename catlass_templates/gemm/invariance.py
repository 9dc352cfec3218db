"""The one order of summation that keeps a row's bits apart from the batch that it is in.

Each sum runs from the first k to the last on one core, in slices of one depth. So every Mmad adds
the same terms to it, whatever the tile's other sides. int8 sums are exact in any order.
"""

from dataclasses import replace
from typing import TypeVar

from catlass_templates.gemm.form import Form
from catlass_templates.graph.fusion import Computation, Fusion
from catlass_templates.tiling import FRACTAL, Tiling, round_up

_SLICE_BYTES = 128  # The deepest that a tile 256 wide has room for.

Tiled = TypeVar("Tiled", bound=Tiling)
Held = TypeVar("Held", bound=Computation)


def held(computation: Held) -> Held:
    if isinstance(computation, Fusion):
        return replace(computation, matmuls=tuple(map(held, computation.matmuls)))
    return replace(computation, batch_invariant=True)


def nearest(form: Form, tiling: Tiled) -> Tiled:
    """`tiling`, in that order if its problem asks for it. It may then not fit."""
    if form.is_int8 or not form.first.batch_invariant:
        return tiling
    if tiling.carry:
        tiling = replace(tiling, carry=False, a_slots=0, b_slots=0)
    whole = {"splits": 1, "stream": False, "on_cube": False, "stagger": False}
    return replace(tiling, l0_k=_depth(form), **whole)  # type: ignore[arg-type]


def why_not(form: Form, tiling: Tiling) -> str | None:
    if not form.first.batch_invariant:
        return None
    if form.reduces:
        return "a reduction's order depends on the tile, and so on the batch"
    if form.fusion.prologue:
        return "only small batches quantise or normalise in the same launch"
    if any(term.k > FRACTAL for term in form.fusion.terms if term):
        return "a term of more than one fractal is sliced as the tile allows"
    has_whole_slices = form.is_int8 or tiling.k % _depth(form) == 0 or tiling.k >= form.first.k
    is_in_order = has_whole_slices and tiling == nearest(form, tiling)
    return None if is_in_order else "its order of summation depends on the batch"


def _depth(form: Form) -> int:
    return min(_SLICE_BYTES // form.first.dtype.itemsize, round_up(form.first.k))
