"""Warns of kernels that cannot be built: once for each cause, however many matmuls meet it."""

import warnings
from collections.abc import Sequence

from catlass_templates.graph.fusion import Computation
from torch_npu_inductor import toolchain
from torch_npu_inductor.errors import Error, SetupError
from torch_npu_inductor.native.builder import CompileError

# Python's own filter would not do: torch.compile resets it for each graph.
_causes: set[str] = set()


class KernelWarning(UserWarning):
    """A candidate kernel is faulty, and was left out."""


class Unverified(Error, RuntimeError):
    """A stored winner failed its check, or could not be given one."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


def warn_of_setup(error: SetupError) -> None:
    _warn_once(str(error), f"Matmuls stay on ATen. {error}")


def warn_of_errors(
    problem: Computation, errors: Sequence[CompileError], others_built: bool
) -> None:
    if others_built:
        for error in errors:
            _warn_once(str(error.folder), f"A kernel is rejected for {problem.label}: {error}")
    elif errors:
        _warn_once(
            toolchain.identity(),
            f"Matmuls stay on ATen where no kernel compiles, starting with {problem.label}. "
            f"{errors[0]}\nRun `npu-inductor selftest` for a report to send.",
        )


def warn_of_lost_winner(error: Error) -> None:
    """For a kernel that was chosen without being built in this process."""
    if isinstance(error, SetupError):
        return warn_of_setup(error)
    _warn_once(
        toolchain.identity() if isinstance(error, CompileError) else "loading",
        f"Matmuls stay on ATen where their winners cannot be built or loaded. {error}\n"
        "Run `npu-inductor selftest` for a report to send.",
    )


def _warn_once(cause: str, message: str) -> None:
    if cause not in _causes:
        _causes.add(cause)
        warnings.warn(message, KernelWarning, stacklevel=1)
