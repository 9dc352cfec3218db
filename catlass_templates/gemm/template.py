"""Offers the built-in kernel's tilings for a problem or a fusion, best guess first."""

from collections.abc import Iterator
from typing import Any

from catlass_templates.chips import Chip
from catlass_templates.cost import ranked
from catlass_templates.gemm import float_space, invariance, scaled_space
from catlass_templates.gemm.config import MatmulConfig
from catlass_templates.gemm.float_space import changed
from catlass_templates.gemm.form import Form
from catlass_templates.gemm.main_loop import why_not_tiles
from catlass_templates.graph.fusion import Computation, Fusion
from catlass_templates.template import Template
from catlass_templates.tiling import MX_PAIR_DEPTH, ceil_div

_LEAST_MX_DEPTH = 256  # Shallower steps fetch each line of HBM in a burst, and then leave it idle.
_RING_SLOTS = 2  # A longer lead would wait for the vector cores, which are still repacking.


class MatmulTemplate(Template):
    name = "matmul"

    def takes(self, problem: object) -> bool:
        return True

    def configs(self, problem: Computation, chip: Chip) -> list[MatmulConfig]:
        form = Form.of(problem)
        suffix = _suffix(form)
        tilings = () if form.refusal else _tilings(form, chip)
        considered = dict.fromkeys(invariance.nearest(form, x) for x in tilings)
        fitting = [changed(x, suffix=suffix) for x in considered if not x.why_not(problem, chip)]
        # One that is refused still says why.
        return ranked(fitting, problem, chip) or [MatmulConfig(32, 32, 64, 64, suffix=suffix)]

    def config_from(
        self, fields: dict[str, Any], problem: Computation, chip: Chip
    ) -> MatmulConfig | None:
        config = MatmulConfig.from_dict(fields)
        return config and named(config, problem)


def named(config: MatmulConfig, problem: Computation) -> MatmulConfig:
    return changed(config, suffix=_suffix(Form.of(problem)))


def _tilings(form: Form, chip: Chip) -> Iterator[MatmulConfig]:
    problem = form.on_the_cube
    if form.is_mx:
        for tiling in scaled_space.space(problem, chip):
            if tiling.l0_k >= MX_PAIR_DEPTH and tiling.k >= min(_LEAST_MX_DEPTH, problem.k):
                yield _within_l1(tiling, form, chip)
    elif form.is_int8 or problem.grouped_along:
        yield from scaled_space.space(problem, chip)
    else:
        has_epilogue = form.is_scaled or form.fusion.operations
        on_cube = not has_epilogue and float_space.adds_on_cube(problem, chip)
        for tiling in float_space.space(problem, chip, on_cube):
            if _keeps_b_in_vain(tiling, form):
                continue
            tiling = _within_l1(tiling, form, chip) if form.fusion.terms else tiling
            is_held_up = has_epilogue and tiling.lead > _RING_SLOTS
            yield changed(tiling, lead=_RING_SLOTS) if is_held_up else tiling


def _keeps_b_in_vain(tiling: MatmulConfig, form: Form) -> bool:
    """The weights of joined products take the slots in turn, and each evicts the other's tiles."""
    if form.products == 1 or form.is_side_by_side or not tiling.b_slots:
        return False
    return tiling.carry or tiling.b_slots % (form.products * ceil_div(form.first.k, tiling.k)) > 0


def _within_l1(tiling: MatmulConfig, form: Form, chip: Chip) -> MatmulConfig:
    """Scales or a term's factors may take the room of a stage, or of a slot that carries."""
    slots = "a_slots" if tiling.a_slots else "b_slots"
    most = getattr(tiling, slots)
    smaller = (
        changed(tiling, stages=stages, **{slots: kept})
        for stages in range(tiling.stages, 1, -1)
        for kept in (range(most, stages - 1, -1) if tiling.carry else [most])
    )
    return next((x for x in smaller if not why_not_tiles(form, x, chip)), tiling)


def _suffix(form: Form) -> str:
    first = form.first
    words = ["int8"] * form.is_int8 + ["grouped"] * bool(first.grouped_along)
    if form.is_mx or (first.out_dtype and not first.extras):
        words = ["mx" if form.is_mx else "wide"]
    words += ["fused"] * (form.fusion != Fusion.of(first))
    return "".join(f"_{word}" for word in words)
