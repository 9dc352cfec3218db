"""What a model does to its logits by constants, in the form that the head takes."""

import math
from typing import NamedTuple


class Scaling(NamedTuple):
    """`z * factor`, or with a `cap_scale`, `tanh(z * cap_scale) * factor`."""

    cap_scale: float = 0.0
    factor: float = 1.0

    def times(self, number: object, divides: bool = False) -> "Scaling | None":
        """None, here and below, if the head cannot follow that."""
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            return None
        return self._replace(factor=self.factor / number if divides else self.factor * number)

    def capped(self) -> "Scaling | None":
        return None if self.cap_scale else Scaling(cap_scale=self.factor)


UNSCALED = Scaling()
