"""What a kernel template provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from catlass_templates.chips import Chip
from catlass_templates.errors import BadTemplate
from catlass_templates.problem import Problem

MAX_PARAMETERS = 16


@dataclass(frozen=True)
class KernelSource:
    """All that it takes to build a kernel. Its `repr` is written into generated code.

    Sizes and strides are run-time arguments, so one source serves many problems. So are
    `parameters`, up to 16 unsigned integers such as tile sizes: sources that differ only in
    those and in `name` share one binary.
    """

    name: str
    text: str
    cores: Literal["cube", "mixed"] = "cube"
    include_dirs: tuple[str, ...] = ()
    parameters: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.parameters) > MAX_PARAMETERS or not all(
            isinstance(value, int) and 0 <= value < 2**32 for value in self.parameters
        ):
            raise BadTemplate(
                f"{self.name} has the parameters {self.parameters}. "
                f"Give at most {MAX_PARAMETERS} integers from 0 to 2**32 - 1."
            )
        if self.cores not in ("cube", "mixed"):
            raise BadTemplate(f"{self.name} has cores={self.cores!r}. Use 'cube' or 'mixed'.")
        # Paths and lists would not survive being written into generated code, or hashed.
        object.__setattr__(self, "include_dirs", tuple(map(str, self.include_dirs)))
        object.__setattr__(self, "parameters", tuple(map(int, self.parameters)))


class KernelConfig(ABC):
    """One kernel of a template: an immutable value that can say why it does not apply."""

    @property
    @abstractmethod
    def name(self) -> str:
        """A readable name, unique among the configs offered for a problem."""

    @abstractmethod
    def why_not(self, problem: Problem, chip: Chip) -> str | None:
        """Why this kernel cannot compute `problem` on `chip`, or None if it can."""

    @abstractmethod
    def source(self, problem: Problem, chip: Chip) -> KernelSource:
        """The source for the problem's dtype. It must compute other sizes, or refuse them."""

    def predicted_us(self, problem: Any, chip: Chip) -> float | None:
        """The time that a cost model expects with a cold L2, if there is one for this kernel."""
        return None

    def with_rows_alike(self) -> "KernelConfig | None":
        """The nearest config, perhaps itself, that gives equal rows of `a` equal bits, if any."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """What a tuning file keeps of it, as JSON values. `Template.config_from` takes it back."""
        return {"name": self.name}


class Template(ABC):
    """A family of kernels."""

    name: str

    def takes(self, problem: object) -> bool:
        """Whether it is asked for configs at all. Override it to be given a `Fusion` too, say."""
        return isinstance(problem, Problem) and problem.is_plain and not problem.batch_invariant

    @abstractmethod
    def configs(self, problem: Problem, chip: Chip) -> Iterable[KernelConfig]:
        """The configs worth considering, most promising first."""

    def config_from(
        self, fields: dict[str, Any], problem: Problem, chip: Chip
    ) -> KernelConfig | None:
        """The config whose `to_dict` gave `fields`, its successor if it is retired, or None."""
        return next((c for c in self.configs(problem, chip) if c.to_dict() == fields), None)
