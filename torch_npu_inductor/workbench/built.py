"""A kernel's loaded binary, and a launch of it with every check."""

import contextlib
import ctypes
import itertools
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from torch_npu_inductor.compat import npu
from torch_npu_inductor.device import common_device
from torch_npu_inductor.toolchain import dispatch
from torch_npu_inductor.toolchain.library import Library
from torch_npu_inductor.toolchain.sources import WholeFile
from torch_npu_inductor.workbench.arguments import CALL, pack
from torch_npu_inductor.workbench.parameters import BadArgument, Declared, Options, signature_of
from torch_npu_inductor.workbench.tensors import Memory, check_overlaps
from torch_npu_inductor.workbench.writes import record_writes

_MOST_BLOCKS = 65535
_listeners: list[list[WholeFile]] = []


class BuiltKernel:
    """`key` names its binary."""

    def __init__(self, source: WholeFile, library: Path, options: Options) -> None:
        name = self.name = source.name
        self.key = library.parent.name
        self._library = Library(name, library, CALL.size)
        parameters = self._library.entry("parameters", ctypes.POINTER(Declared))()
        listed = map(parameters.__getitem__, itertools.count())
        declared = list(itertools.takewhile(lambda each: each.kind != b"\0", listed))
        self.signature = signature_of(name, declared, options)
        for sources in _listeners:
            sources.append(source)

    def launch(
        self,
        blocks: int,
        arguments: Sequence[object],
        known: dispatch.Launches | None = None,
        tag: int = 0,
    ) -> None:
        """It teaches `known(tag, *arguments)` to do the same for arguments of this signature."""
        packed, addresses, memories = pack(arguments, self.signature.parameters)
        index, tensors = device_index_of(memories), [each.tensor for each in memories]
        check_overlaps(memories)
        record_writes([(each.parameter, each.tensor) for each in memories])
        library = self._library
        if dispatch.has_launcher():
            native, call = dispatch.launches(), CALL.pack(npu.current_stream(index), blocks, index)
            launch = library.pack(call + packed, addresses)
            if not native.enqueue(launch, *tensors):
                raise library.failure(index, "one of its tensors has no memory")
            if known and known is not _knows_none:
                native.remember_any(known, launch, tag, *arguments)
            return
        call = CALL.pack(library.drained_stream(index), blocks, index) + packed
        if status := library.launch(call):
            raise library.failure(index, f"CANN gave error {status}")

    def unload(self) -> None:
        """Its launches must have ended."""
        self._library.unload()


@contextlib.contextmanager
def sources_loaded() -> Iterator[list[WholeFile]]:
    """Lists the kernels that are loaded inside it."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def known_calls() -> dispatch.Launches:
    """For `BuiltKernel.launch` to teach. It gives False for a call that it has not launched."""
    return dispatch.launches().new_launches_of_any() if dispatch.has_launcher() else _knows_none


def device_index_of(memories: Sequence[Memory]) -> int:
    if not memories:
        return torch.accelerator.current_device_index()
    return common_device(*(each.tensor for each in memories)).index


def check_blocks(kernel: str, blocks: object) -> int:
    if type(blocks) is not int and isinstance(blocks, numbers.Integral):
        blocks = int(blocks)
    if type(blocks) is not int or not 1 <= blocks <= _MOST_BLOCKS:
        raise BadArgument(
            f"{kernel} was given {blocks!r} blocks. Give an int from 1 to {_MOST_BLOCKS}."
        )
    return blocks


def _knows_none(*values: object) -> bool:
    return False
