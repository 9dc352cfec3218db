"""A built kernel, loaded and ready to launch on tensors."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from catlass_templates import Chip, KernelSource
from torch_npu_inductor.compat import npu
from torch_npu_inductor.device import DeviceManager, common_device
from torch_npu_inductor.errors import Error
from torch_npu_inductor.toolchain import arguments, building, dispatch
from torch_npu_inductor.toolchain.library import Addresses, LaunchError, Library, lasting

Extras = Sequence[Tensor | None]
_REFUSED = -1


class KernelRefused(Error, ValueError):
    """The kernel cannot compute these operands. Nothing was launched."""

    def __init__(self, reason: str, name: str = "The kernel") -> None:
        super().__init__(reason, name)
        self.reason, self.name = reason, name

    def __str__(self) -> str:
        return f"{self.name} cannot compute these operands: {self.reason}."


class Kernel:
    """`kernel(out, a, b, bias, alpha, beta)` queues `out = alpha * a @ b + beta * bias`.

    It runs on the current stream of the operands' device, and neither allocates nor waits for
    the device. float32 products use HF32 when `torch.npu.matmul.allow_hf32` is set. `extras`
    are whatever else the kernel reads, such as an epilogue's inputs; None leaves one out.
    """

    def __init__(self, source: KernelSource, chip: Chip, library: Path | None = None) -> None:
        self.source, self.chip, self.name = source, chip, source.name
        path = library or building.build(source, chip)
        loaded = Library(self.name, path, arguments.CALL.size)
        self._library, self._is_closed = loaded, False
        self._workspace = loaded.entry("workspace")
        self._why_not = loaded.entry("why_not", ctypes.c_char_p)
        self._parameters = arguments.pack_parameters(source.parameters)
        self._follows_core_limit = building.current().is_device(chip)
        self._devices_used: set[int] = set()

    def __call__(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        workspace: Tensor | None = None,
        extras: Extras = (),
    ) -> None:
        call = self._pack(out, a, b, bias, alpha, beta, workspace, extras, queued=True)
        if status := self._library.launch(call):
            if status != _REFUSED:
                raise self._library.failure(out.get_device(), f"CANN gave error {status}")
            reason = self._why_not(call)
            needed = f"it needs a workspace of {self._workspace(call)} bytes, aligned to 32"
            raise KernelRefused(reason.decode() if reason else needed, self.name)

    def run(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        extras: Extras = (),
    ) -> None:
        """As a call, but it allocates any workspace, and joins torch_npu's task queue.

        That costs the host far less, from the second call on operands of the same kind.
        """
        hf32 = a.dtype is torch.float32 and npu.matmul_settings.allow_hf32
        values = out, a, b, bias, float(alpha), float(beta), hf32, *extras
        if not (self._launches and self._launches(*values)):
            self.run_first(self._launches, values, out, a, b, bias, alpha, beta, extras)

    def run_first(
        self, launches: dispatch.Launches | None, values: Sequence[Any], *given: Any
    ) -> None:
        """Does `run(*given)`, and teaches `launches` to do it for `values` of the same signature.

        The tensors among `values` are those among `given`, in order.
        """
        out, a, b, bias, alpha, beta, extras = given
        if launches is None:
            size = self.workspace_bytes(*given)
            workspace = out.new_empty(size, dtype=torch.uint8) if size else None
            return self(out, a, b, bias, alpha, beta, workspace, extras)
        native, packed = dispatch.launches(), self.pack(*given)
        if not native.enqueue(packed, *(x for x in (out, a, b, bias, *extras) if x is not None)):
            raise self.refusal(*given)
        native.remember(launches, packed, *values)

    def pack(self, *given: Any, places: Sequence[int] = (), results: Sequence[Tensor] = ()) -> Any:
        """The launch of `run(*given)`, for `dispatch` to repeat on the current stream.

        `places` says, for each tensor given, which of a later call's tensors has its address.
        After those come new ones, which are allocated like `results`.
        """
        out, a, b, bias, alpha, beta, extras = given
        call = self._pack(out, a, b, bias, alpha, beta, None, extras, queued=False)
        tensors = zip(arguments.ADDRESS_OFFSETS, (out, a, b, bias, *extras), strict=False)
        offsets = tuple(offset for offset, tensor in tensors if tensor is not None)
        at = Addresses(offsets, places or range(len(offsets)), 1, arguments.WORKSPACE_OFFSET)
        return self._library.pack(call, at, results)

    def refusal(self, *given: Any) -> KernelRefused:
        """Why the packed launch of `run(*given)` was not queued."""
        return KernelRefused(self.why_not(*given) or "one of them has no memory", self.name)

    @functools.cached_property
    def _launches(self) -> dispatch.Launches | None:
        return dispatch.new_launches()

    def why_not(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        extras: Extras = (),
    ) -> str | None:
        """Why a launch on these operands would be refused, or None."""
        try:
            self.workspace_bytes(out, a, b, bias, alpha, beta, extras)
        except KernelRefused as refusal:
            return refusal.reason
        return None

    def workspace_bytes(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        extras: Extras = (),
    ) -> int:
        """The size of the workspace for these operands. Raises `KernelRefused` as a launch does."""
        call = self._pack(out, a, b, bias, alpha, beta, None, extras, queued=False)
        needed: int = self._workspace(call)
        if needed == _REFUSED:
            raise KernelRefused(self._why_not(call).decode(), self.name)
        return needed

    def close(self) -> None:
        """Waits for this kernel's launches and ends its use. No graph may replay it afterwards."""
        if not self._is_closed:
            for index in self._devices_used:
                DeviceManager(index).synchronize()
        self.unload()

    def unload(self) -> None:
        """As `close`, for a caller that has itself waited for the launches."""
        was_closed, self._is_closed, self._launches = self._is_closed, True, None
        if not was_closed:
            self._library.unload()

    def _pack(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        alpha: float,
        beta: float,
        workspace: Tensor | None,
        extras: Extras,
        queued: bool,
    ) -> bytes:
        if self._is_closed:
            raise LaunchError(f"{self.name} has been closed. Make a new Kernel from its source.")
        if beta == 0:
            bias = None
        index = out.get_device()
        try:
            operands = arguments.operands(index, out, a, b, bias)
            packed_extras = arguments.extras(index, extras) if extras else b""
            space = (0, 0) if workspace is None else arguments.workspace(index, workspace)
        except arguments.Unusable as unusable:
            common_device(out, a, b, bias, workspace, *extras)
            raise KernelRefused(str(unusable), self.name) from None
        self._devices_used.add(index)
        return arguments.CALL.pack(
            *operands,
            *space,
            alpha,
            beta,
            a.dtype is torch.float32 and npu.matmul_settings.allow_hf32,
            self.chip.cube_cores,
            self._parameters,
            packed_extras,
            self._library.drained_stream(index) if queued else npu.current_stream(index),
            lasting(self.name),
            index,
            self._follows_core_limit,
        )
