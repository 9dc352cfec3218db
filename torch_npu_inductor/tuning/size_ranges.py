"""The problems at which a matmul with a dynamic m is tuned."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from catlass_templates import Strides
from catlass_templates.graph.fusion import Computation, Fusion, first_matmul
from catlass_templates.problem import Role

_TALLEST_TILE = 256
# Qwen3 and DeepSeek-V3 send a token to 8 experts, of which one rank among several has one or two.
_ROWS_OF_A_TOKEN = 1, 2, 8

Sized = TypeVar("Sized", bound=Computation)


def covering(sizes: Sequence[int], lowest: Any, highest: Any) -> list[int]:
    """Those of `sizes` that serve an m within the bounds, either of which may be infinite."""
    return sorted({size if size < highest else int(highest) for size in sizes if size >= lowest})


def serving(sizes: Sequence[int], m: int) -> int:
    """The one of the ascending `sizes` that serves `m`, which without any serves itself."""
    return next((size for size in sizes if size >= m), sizes[-1]) if sizes else m


def for_groups(sizes: Sequence[int], groups: int) -> list[int]:
    """`sizes`, doubled on until each group fills a tile: it is a group's rows that pick one.

    With fewer rows than groups, each row reads a weight of its own, so one token's get sizes too.
    """
    longer = [*sizes]
    if longer and groups > _ROWS_OF_A_TOKEN[-1]:
        longer[:0] = [size for size in _ROWS_OF_A_TOKEN if size < longer[0]]
    while longer and longer[-1] < groups * _TALLEST_TILE:
        longer.append(2 * longer[-1])
    return longer


def with_m(problem: Sized, m: int) -> Sized:
    """`problem` with `m` rows, its operands laid out in the same order."""
    before = first_matmul(problem).m

    def resized(strides: Strides) -> Strides:
        span = strides.row * before
        batch, column = (x // before * m if 0 < span <= x else x for x in strides[::2])
        return Strides(batch, strides.row, column)

    def moved(operand: Any) -> Any:
        return operand and dataclasses.replace(operand, strides=resized(operand.strides))

    changes: dict[str, Any]
    if isinstance(problem, Fusion):
        changes = {name: tuple(map(moved, getattr(problem, name))) for name in ("stores", "inputs")}
        changes["inputs"] = tuple(
            dataclasses.replace(x, blocks=x.blocks and math.gcd(x.blocks, m))
            for x in changes["inputs"]
        )
        changes["matmuls"] = tuple(with_m(matmul, m) for matmul in problem.matmuls)
        changes["terms"] = tuple(term and with_m(term, m) for term in problem.terms)
        changes["prologue"] = moved(problem.prologue)
    else:
        changes = {"m": m, "a": resized(problem.a), "out": resized(problem.out)}
        changes["bias"] = problem.bias and resized(problem.bias)
        changes["extras"] = tuple(
            x if x.role is Role.SCALE else x._replace(strides=resized(x.strides))
            for x in problem.extras
        )
    return dataclasses.replace(problem, **changes)
