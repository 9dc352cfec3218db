"""Which problems eager mode takes on. Some programs bring new ones without end."""

from collections.abc import Hashable, Iterator

from catlass_templates.graph.fusion import Computation, first_matmul

# Attention over a growing cache has a new size at each step; `hidden[:, -1]` has a new stride.
MOST_ALIKE = 16
# A model's layers have few sizes among them, so many distinct ones are not a model's.
MOST_SIZES = 32
MOST_PROBLEMS = 1024


class Budget:
    """It goes by the order of first calls alone, so each run of a program takes on the same."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[Hashable]] = {}

    def why_not(self, problem: Computation) -> str | None:
        """None if `problem`, which stands for its bucket, is taken on. It then always will be."""
        limits = list(_limits(problem))
        for group, values, most, reason in limits:
            seen = self._seen.get(group, set())
            if len(seen) + len(values - seen) > most:
                return reason.format(most)
        for group, values, *_ in limits:
            self._seen.setdefault(group, set()).update(values)
        return None


def _limits(whole: Computation) -> Iterator[tuple[Hashable, set[Hashable], int, str]]:
    """Each group that the problem is in, what it adds to that, and how much the group may hold."""
    problem = first_matmul(whole)
    kind = problem.op, problem.dtype
    sizes = {"n": problem.n, "k": problem.k, "batch": problem.batch}
    for name, size in sizes.items():
        others = tuple({**sizes, name: None}.values())
        reason = f"its {name} keeps changing, and {{}} other sizes came first"
        yield (kind, problem.m, others), {size}, MOST_ALIKE, reason
    reason = "its strides or scalars keep changing, and {} others came first"
    yield (kind, problem.m, tuple(sizes.values())), {whole}, MOST_ALIKE, reason
    reason = "its n and k keep changing, and {} other sizes came first"
    yield kind, {problem.n, problem.k}, MOST_SIZES, reason
    yield None, {whole}, MOST_PROBLEMS, "{} other matmuls came first"
