"""What a tuning file's writers could have put in it. Strict mode asks for no more than that."""

from typing import Literal, get_args

import msgspec

from catlass_templates import DType, Problem
from catlass_templates.graph.fusion import Computation

USERS_KERNELS = "autotune"  # One name among the operators stands for all of them.
# A compiled matmul is "implicit" without max-autotune, in a checkpoint, or after our rewrite.
WayIn = Literal["compiled", "implicit", "eager"]


class Coverage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`operators` are as `kind_of` names them. A name that this release lacks matches nothing.

    Without `layouts`, a writer knew only sizes: not strides, scalars, or how a call was spelled.
    """

    operators: tuple[str, ...]
    ways_in: tuple[str, ...]
    layouts: bool = True

    def __and__(self, other: "Coverage") -> "Coverage":
        """Each writer's programs must go on running, so a file covers what all of them did."""
        return Coverage(
            tuple(sorted({*self.operators} & {*other.operators})),
            tuple(sorted({*self.ways_in} & {*other.ways_in})),
            self.layouts and other.layouts,
        )

    def includes(self, problem: Computation, way_in: WayIn) -> bool:
        return (
            isinstance(problem, Problem)
            and kind_of(problem) in self.operators
            and way_in in self.ways_in
        )


def kind_of(problem: Problem) -> str:
    """The operator's name, with `.int32` if it is asked for its sums in place of scaled values."""
    is_unscaled = problem.out_dtype is DType.INT32 and problem.op.startswith("npu_")
    return problem.op + ".int32" * is_unscaled


def covering(operators: str, *ways_in: WayIn, layouts: bool = True) -> Coverage:
    return Coverage(tuple(sorted(operators.split())), tuple(sorted(ways_in)), layouts)


# The vendor's matmul kernels stand for these. It runs the others on the CPU, or as other operators.
_IN_PROFILES = """
    mm addmm bmm baddbmm mm.dtype addmm.dtype bmm.dtype baddbmm.dtype
    npu_quant_matmul npu_grouped_matmul
"""
_OTHERS = """
    _int_mm _grouped_mm npu_quant_matmul.int32 npu_grouped_matmul.int32
    npu_quant_matmul.mx npu_grouped_matmul.mx addmm.mixed
"""
OF_PROFILES = covering(_IN_PROFILES, *get_args(WayIn), layouts=False)
EVERYTHING = covering(f"{_IN_PROFILES} {_OTHERS} {USERS_KERNELS}", *get_args(WayIn))
