"""Errors shared by several layers. One that a single module raises is defined in that module."""

from catlass_templates.errors import Error

__all__ = ["BadSetting", "Error", "SetupError", "own_error"]


class BadSetting(Error, ValueError):
    """A setting or environment variable has a value that means nothing."""


class SetupError(Error, RuntimeError):
    """Something that must be installed is missing or broken."""


def own_error(raised: BaseException) -> Error | None:
    """`raised` or its cause, if it is ours. `import torch` wraps what loading torch_npu raises."""
    return next((each for each in (raised, raised.__cause__) if isinstance(each, Error)), None)


class BadOperands(Error, ValueError):
    """An operator of ours cannot take these tensors."""
