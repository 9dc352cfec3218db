"""Checks targets on the host, while the device goes on with the head."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error


class BadTarget(Error, IndexError):
    """A target is no class of the vocabulary."""


@contextlib.contextmanager
def checked(targets: Tensor, classes: int, ignore_index: int | None) -> Iterator[None]:
    """Raises at the end of the block. A graph that is being captured can check nothing."""
    if DeviceManager(targets.device).is_capturing():
        yield
        return
    on_host = targets.to("cpu", non_blocking=True)
    copied = torch.accelerator.current_stream(targets.device).record_event()
    yield
    copied.synchronize()
    check(on_host, classes, ignore_index)


def check(targets: Tensor, classes: int, ignore_index: int | None) -> None:
    is_bad = (targets < 0) | (targets >= classes)
    if ignore_index is not None:
        is_bad &= targets != ignore_index
    if is_bad.any():
        place = int(is_bad.nonzero()[0])
        ignoring = "" if ignore_index is None else f", or {ignore_index} to ignore a token"
        raise BadTarget(
            f"Target {int(targets[place])} of token {place} is out of bounds. "
            f"Give classes from 0 to {classes - 1}{ignoring}."
        )
