"""A kernel's loaded library. Ours, templates' and users' all have these entry points:

npu_inductor_abi()          the version of csrc/kernels/abi.h, and the size of a packed call
npu_inductor_prepare(call)  the bytes of workspace that it needs, or -1 if it refuses
npu_inductor_launch(call)   queues it on the call's stream, and returns CANN's error
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from catlass_templates.errors import BadTemplate
from torch_npu_inductor.compat import npu
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import Error
from torch_npu_inductor.toolchain import building, dispatch

ABI_VERSION = 4


class LaunchError(Error, RuntimeError):
    """The kernel could not be queued."""


class Addresses(NamedTuple):
    """Where a packed call holds tensors' addresses, and which of a later call's tensors each is.

    The kernel writes to the first `writes` of them.
    """

    offsets: Sequence[int]
    places: Sequence[int]
    writes: int = 1
    of_workspace: int = 0


class Library:
    def __init__(self, name: str, path: Path, call_bytes: int) -> None:
        self.name = name
        building.prepare_to_load()
        try:
            self._native = ctypes.CDLL(str(path))
        except OSError as error:
            raise LaunchError(
                f"{name} does not load: {error}. Define all that its file calls in that file or "
                "its headers. On a card, source CANN's set_env.sh."
            ) from None
        abi = self.entry("abi", ctypes.POINTER(ctypes.c_int64))()[:2]
        if abi != [ABI_VERSION, call_bytes]:
            self.unload()
            raise LaunchError(
                f"{name} was built for launch ABI {abi[0]} with arguments of {abi[1]} bytes, "
                f"but this package has ABI {ABI_VERSION} and {call_bytes} "
                "bytes. Build it again, with this package's kernels/launch.h and not a copy."
            )
        self.launch, prepare = self.entry("launch"), self.entry("prepare")
        self._addresses = [ctypes.cast(x, ctypes.c_void_p).value for x in (prepare, self.launch)]

    def entry(self, name: str, result: type = ctypes.c_int64) -> Any:
        try:
            entry = self._native[f"npu_inductor_{name}"]
        except AttributeError:
            self.unload()
            raise BadTemplate(
                f"{self.name} has no entry points. End its source with NPU_INDUCTOR_EXPORT(Kernel)."
            ) from None
        entry.restype = result
        return entry

    def pack(self, call: bytes, at: Addresses, results: Sequence[Tensor] = ()) -> Any:
        """For `dispatch` to put on the task queue. An operator allocates tensors like `results`."""
        where = tuple(at.offsets), tuple(at.places), at.of_workspace, at.writes
        return dispatch.launches().pack(
            *self._addresses, self.name.encode(), call, *where, *results
        )

    def drained_stream(self, index: int) -> int:
        """The current stream, once all that torch_npu's task queue holds for it has been issued."""
        # torch_npu drains the queue of the current device, whichever stream is asked for.
        if npu.current_device() == index:
            stream: int = npu.drained_stream(index)
        else:
            with DeviceManager(index).guard():
                stream = npu.drained_stream(index)
        if not stream:
            raise self.failure(index, "an earlier operator failed")
        return stream

    def failure(self, index: int, cause: str) -> LaunchError:
        return LaunchError(
            f"{self.name} was not launched on npu:{index}: {cause}. "
            "If an earlier kernel failed, torch.npu.synchronize() shows why."
        )

    def unload(self) -> None:
        """Drops one reference. Kernels that share the library keep it loaded."""
        if building.current().may_unload:
            ctypes.CDLL(None).dlclose(ctypes.c_void_p(self._native._handle))


@functools.cache
def lasting(text: str) -> int:
    """Its address. A launch may wait in the task queue for longer than its kernel lives."""
    _kept.append(ctypes.create_string_buffer(text.encode()))
    return ctypes.addressof(_kept[-1])


_kept: list[Any] = []
