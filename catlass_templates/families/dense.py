"""A config of the built-in matmul kernels in csrc/kernels."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import msgspec

from catlass_templates.chips import Architecture, Chip
from catlass_templates.cost import predicted_us
from catlass_templates.operands import (
    ROW_STRIDE_LIMIT,
    adds_bias,
    is_transposed,
    needs_epilogue,
    why_not_operands,
)
from catlass_templates.problem import DType, Format, Problem
from catlass_templates.template import KernelConfig, KernelSource
from catlass_templates.tiling import FRACTAL, Tiling, ceil_div, evened, round_up

MAX_SIDE = 4096
MAX_STAGES = 4
MAX_SPLITS = 16
MAX_SLOTS = 16
MAX_MATRICES = 256
MAX_STREAMED_N = 512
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

_HEADERS = {
    "CubeMatmul": "cube_matmul.h",
    "ScaledMatmul": "scaled_matmul.h",
    "SplitKMatmul": "split_k_matmul.h",
    "StreamKMatmul": "stream_k_matmul.h",
}


@dataclass(frozen=True)
class MatmulConfig(Tiling, KernelConfig):
    """A tiling of the kernels for one floating-point dtype."""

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
        )

    @property
    def is_portable(self) -> bool:
        """Whether any kernel on the block loop can run it, such as one with an epilogue."""
        return not self.stream and not self.repack and not self.on_cube and self.matrices == 1

    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        if reason := why_not_operands(problem) or self._why_illegal():
            return reason
        if adds_bias(problem) and problem.bias and problem.n > 1 and problem.bias.column > 1:
            return "the bias's rows are neither contiguous nor constant"
        if self.splits > 1 and problem.n >= ROW_STRIDE_LIMIT:
            return "n is 2^30 or more"
        if self.stream and needs_epilogue(problem):
            return "stream-K takes only a row of bias, with alpha and beta of 1"
        if self.on_cube and needs_epilogue(problem):
            return "the cube cores add only a row of bias, with alpha and beta of 1"
        if self.on_cube and self.splits > 1 and problem.batch * round_up(problem.n) >= 2**26:
            return "the batches have 2^26 columns or more"
        on_cubes_alone = self.kernel(problem) == "CubeMatmul" or (self.stream and self.on_cube)
        if self.lead and not (self.repack and on_cubes_alone):
            return "a lead is for repacking, with no split and no other work for the vector cores"
        if reason := _why_not_fractals(problem):
            return reason
        arch, size = chip.arch, problem.dtype.itemsize
        for buffer, needed, present in (
            ("L1", self.l1_bytes(problem, arch), arch.l1_bytes),
            ("L0A", 2 * self.m * self.l0_k * size, arch.l0a_bytes),
            ("L0B", 2 * self.n * self.l0_k * size, arch.l0b_bytes),
            ("L0C", 4 * self.m * self.n, arch.l0c_bytes),
        ):
            if needed > present:
                return f"the tiles need {needed} bytes of {buffer}; {chip.name} has {present}"
        return None

    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        kernel = self.kernel(problem)
        options = ("a" in self.repack) | ("b" in self.repack) << 1 | self._evens(problem, chip) << 2
        options |= self.stagger << 3 | self.bypass << 4 | self.carry << 5
        options |= self.lead << 8 | self.cores << 16
        return KernelSource(
            self.name,
            _text(kernel, problem.dtype, bool(self.repack), self.on_cube),
            cores="cube" if kernel == "CubeMatmul" and not self.repack else "mixed",
            # As `Tiling` in scheduler.h reads them.
            parameters=(
                *(self.m, self.n, self.group, self.along == "n"),
                *(self.k, self.l0_k, self.stages, self.splits),
                *(self.a_slots, self.b_slots, self.matrices, options),
            ),
        )

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        return predicted_us([self], problem, chip)[0]

    def with_rows_alike(self) -> "MatmulConfig":
        """Staggering, carrying and stream-K sum each tile in an order of its own."""
        on_cube = self.on_cube and not self.stream
        alike = dataclasses.replace(self, stagger=False, stream=False, on_cube=on_cube)
        return (
            dataclasses.replace(alike, carry=False, a_slots=0, b_slots=0) if self.carry else alike
        )

    def to_dict(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "MatmulConfig | None":
        """None if `fields`, which may come from any file, make no config of this release."""
        try:
            config = msgspec.convert(fields, cls)
        except msgspec.ValidationError:
            return None
        return config if fields.keys() <= vars(config).keys() else None

    def l1_bytes(self, problem: Problem, arch: Architecture) -> int:
        """As l1_plan.h lays it out."""
        size = problem.dtype.itemsize
        lines = self.m * max(self.a_slots, self.stages) + self.n * max(self.b_slots, self.stages)
        tiles = lines * self.matrices * self.k * size
        adds_later = (self.splits > 1 and not self.on_cube) or needs_epilogue(problem)
        if adds_later or not adds_bias(problem):
            return tiles
        table_converts = arch.number != 2201 or problem.dtype is not DType.BFLOAT16
        if table_converts and 4 * self.n <= arch.bias_table_bytes:
            return tiles + self.stages * round_up(self.n * size, 64)
        return tiles + FRACTAL * size * (self.m + self.stages * self.n)

    def cores_on(self, chip: Chip) -> int:
        return min(self.cores or chip.cube_cores, chip.cube_cores)

    def kernel(self, problem: Problem) -> str:
        """The name of the class in csrc/kernels."""
        if self.splits > 1:
            return "SplitKMatmul"
        if self.stream:
            return "StreamKMatmul"
        return "ScaledMatmul" if needs_epilogue(problem) else "CubeMatmul"

    def _evens(self, problem: Problem, chip: Chip) -> bool:
        """Whether a launch may shorten the tiles to suit another m. For this m it must not."""
        dealt_in_waves = self.splits == 1 and not self.stream
        if not dealt_in_waves or is_transposed(problem.a, problem.k) or why_not_operands(problem):
            return False
        beside = problem.batch * ceil_div(problem.n, self.n)
        return self.m == evened(problem.m, self.m, beside, self.cores_on(chip))

    def _why_illegal(self) -> str | None:
        for side in (self.m, self.n, self.k, self.l0_k):
            if side % FRACTAL or not 0 < side <= MAX_SIDE:
                return f"a tile's sides must be multiples of {FRACTAL}, up to {MAX_SIDE}"
        for field, least, most in _BOUNDS:
            if not least <= getattr(self, field) <= most:
                return f"{field} must be from {least} to {most}"
        if self.group < 1 or self.along not in ("m", "n"):
            return "bands must be at least one tile thick, along 'm' or 'n'"
        if self.stream and (self.splits > 1 or self.n > MAX_STREAMED_N):
            return f"stream-K takes no splits, and tiles up to {MAX_STREAMED_N} wide"
        if self.on_cube and self.splits == 1 and not self.stream:
            return "only split-K and stream-K have ranges to add on the cube cores"
        return None


def _why_not_fractals(problem: Problem) -> str | None:
    if problem.b_format is Format.ND:
        return None
    if problem.dtype.itemsize > 2:
        return "b is in FRACTAL_NZ, but is not 8-bit or 16-bit matrices"
    lines = problem.n if is_transposed(problem.b, problem.n) else problem.k
    return "b is in FRACTAL_NZ, with 2^20 lines or more" if round_up(lines) >= 2**20 else None


@functools.cache
def _text(kernel: str, dtype: DType, repacked: bool, on_cube: bool) -> str:
    headers = [_HEADERS[kernel], *["repacked.h"] * repacked]
    adder = f", npu_inductor::CubeAdder<{dtype.cpp_name}>" * on_cube
    exported = f"npu_inductor::{kernel}<{dtype.cpp_name}{adder}>"
    if repacked:
        exported = f"npu_inductor::Repacked<{dtype.cpp_name}, {exported}>"
    includes = "".join(f'#include "kernels/{header}"\n' for header in headers)
    return f"{includes}\nNPU_INDUCTOR_EXPORT({exported})\n"
