"""The problems at which a matmul with a dynamic m is tuned."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from catlass_templates import Problem, Strides


def covering(sizes: Sequence[int], lowest: Any, highest: Any) -> list[int]:
    """Those of `sizes` that serve an m within the bounds, either of which may be infinite."""
    return sorted({size if size < highest else int(highest) for size in sizes if size >= lowest})


def serving(sizes: Sequence[int], m: int) -> int:
    """The one of the ascending `sizes` that serves `m`, which without any serves itself."""
    return next((size for size in sizes if size >= m), sizes[-1]) if sizes else m


def with_m(problem: Problem, m: int) -> Problem:
    """`problem` with `m` rows, its operands laid out in the same order."""

    def resized(strides: Strides) -> Strides:
        span = strides.row * problem.m
        if not span:
            return strides
        batch, column = (
            step // problem.m * m if step >= span else step
            for step in (strides.batch, strides.column)
        )
        return Strides(batch, strides.row, column)

    return dataclasses.replace(
        problem,
        m=m,
        a=resized(problem.a),
        out=resized(problem.out),
        bias=problem.bias and resized(problem.bias),
        extras=tuple(x._replace(strides=resized(x.strides)) for x in problem.extras),
        more_outputs=tuple(x._replace(strides=resized(x.strides)) for x in problem.more_outputs),
    )
