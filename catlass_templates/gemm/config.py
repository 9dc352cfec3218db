"""A tiling of the built-in kernel. It picks the kernel's parts, and puts its source together."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import msgspec

from catlass_templates.chips import Chip
from catlass_templates.cost import predicted_us
from catlass_templates.gemm import invariance
from catlass_templates.gemm.epilogue import epilogue
from catlass_templates.gemm.form import Form, Part
from catlass_templates.gemm.main_loop import main_loop
from catlass_templates.gemm.prologues import prologue
from catlass_templates.gemm.schedules import schedule
from catlass_templates.graph.fusion import Computation
from catlass_templates.operands import is_transposed
from catlass_templates.template import KernelConfig, KernelSource
from catlass_templates.tiling import FRACTAL, Tiling, ceil_div, evened

MAX_SIDE = 4096
MAX_STAGES = 4
MAX_SPLITS = 16
MAX_SLOTS = 16
MAX_MATRICES = 256
MAX_LEAD = 255
_BOUNDS = (
    ("stages", 2, MAX_STAGES),
    ("splits", 1, MAX_SPLITS),
    ("a_slots", 0, MAX_SLOTS),
    ("b_slots", 0, MAX_SLOTS),
    ("matrices", 1, MAX_MATRICES),
    ("cores", 0, 2**16 - 1),
    ("lead", 0, MAX_LEAD),
)
_SOURCE = """\
{includes}
namespace npu_inductor::gemm {{
using Operands = {form};
using Kernel = Gemm<{parts}>;
}}

NPU_INDUCTOR_EXPORT(npu_inductor::gemm::Kernel)
"""


@dataclass(frozen=True)
class MatmulConfig(Tiling, KernelConfig):
    """It serves any problem or fusion that it fits. `suffix` only tells them apart by name."""

    suffix: str = ""

    @property
    def name(self) -> str:
        return (
            f"catlass_{self.m}x{self.n}x{self.k}_k{self.l0_k}_s{self.stages}"
            f"_{self.along}{self.group}"
            + (f"_split{self.splits}" if self.splits != 1 else "")
            + ("_stream" if self.stream else "")
            + (f"_keepa{self.a_slots}" if self.a_slots else "")
            + (f"_keepb{self.b_slots}" if self.b_slots else "")
            + (f"_batch{self.matrices}" if self.matrices != 1 else "")
            + (f"_pack{self.repack}" if self.repack else "")
            + ("_stagger" if self.stagger else "")
            + ("_oncube" if self.on_cube else "")
            + (f"_cores{self.cores}" if self.cores else "")
            + (f"_lead{self.lead}" if self.lead else "")
            + ("_bypass" if self.bypass else "")
            + ("_carry" if self.carry else "")
            + self.suffix
        )

    def why_not(self, problem: Computation, chip: Chip) -> str | None:
        form = Form.of(problem)
        if reason := form.refusal or self._why_illegal() or invariance.why_not(form, self):
            return reason
        return next((part.refusal for part in self._parts(form, chip) if part.refusal), None)

    def source(self, problem: Computation, chip: Chip) -> KernelSource:
        form = Form.of(problem)
        parts = self._parts(form, chip)
        headers = "gemm.h", *(header for part in parts for header in part.headers)
        text = _SOURCE.format(
            includes="".join(f'#include "kernels/{header}"\n' for header in headers),
            form=form.cpp,
            parts=", ".join(part.cpp for part in parts),
        )
        options = ("a" in self.repack) | ("b" in self.repack) << 1 | self._evens(form, chip) << 2
        options |= self.stagger << 3 | self.bypass << 4 | self.carry << 5
        options |= self.lead << 8 | self.cores << 16
        # As `Tiling` in scheduler.h reads them.
        parameters = (
            *(self.m, self.n, self.group, self.along == "n"),
            *(self.k, self.l0_k, self.stages, self.splits),
            *(self.a_slots, self.b_slots, self.matrices, options),
            *(value for part in parts for value in part.parameters),
        )
        is_mixed = any(part.is_mixed for part in parts)
        return KernelSource(self.name, text, "mixed" if is_mixed else "cube", (), parameters)

    def predicted_us(self, problem: Computation, chip: Chip) -> float:
        return predicted_us([self], problem, chip)[0]

    def with_rows_alike(self) -> "MatmulConfig":
        """Staggering, carrying and stream-K sum each tile in an order of its own."""
        on_cube = self.on_cube and not self.stream
        alike = dataclasses.replace(self, stagger=False, stream=False, on_cube=on_cube)
        return (
            dataclasses.replace(alike, carry=False, a_slots=0, b_slots=0) if self.carry else alike
        )

    def to_dict(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(Tiling))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "MatmulConfig | None":
        """None if `fields`, which may come from any file, make no config of this release."""
        try:
            config = msgspec.convert(fields, cls)
        except msgspec.ValidationError:
            return None
        return config if fields.keys() <= vars(config).keys() else None

    def cores_on(self, chip: Chip) -> int:
        return min(self.cores or chip.cube_cores, chip.cube_cores)

    def _parts(self, form: Form, chip: Chip) -> tuple[Part, ...]:
        loop = main_loop(form, self, chip)
        return schedule(form, self), prologue(form, self), loop, epilogue(form, self)

    def _evens(self, form: Form, chip: Chip) -> bool:
        """Whether a launch may shorten the tiles to suit another m. For this m it must not."""
        first = form.first
        if self.has_ranges or is_transposed(first.a, first.k) or form.refusal:
            return False
        beside = first.batch * ceil_div(form.columns(self.n), self.n)
        return self.m == evened(first.m, self.m, beside, self.cores_on(chip))

    def _why_illegal(self) -> str | None:
        for side in (self.m, self.n, self.k, self.l0_k):
            if side % FRACTAL or not 0 < side <= MAX_SIDE:
                return f"a tile's sides must be multiples of {FRACTAL}, up to {MAX_SIDE}"
        for field, least, most in _BOUNDS:
            if not least <= getattr(self, field) <= most:
                return f"{field} must be from {least} to {most}"
        if self.group < 1 or self.along not in ("m", "n"):
            return "bands must be at least one tile thick, along 'm' or 'n'"
        return None
