"""What the layers of a card need from whatever takes its place, so that they need not import it."""

from contextlib import AbstractContextManager
from typing import Any, Protocol


class StandIn(Protocol):
    def compiler(self) -> Any:
        """A `toolchain.building.Compiler`."""

    def results_unused(self) -> AbstractContextManager[object]: ...

    def results_needed(self) -> AbstractContextManager[object]: ...

    def findings(self) -> AbstractContextManager[list[str]]: ...


current: StandIn
"""The simulator sets it as it starts. On a card there is none."""
