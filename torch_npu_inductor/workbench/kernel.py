"""`load_kernel`, and the kernel that it gives."""

import ctypes
import functools
import itertools
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch

from torch_npu_inductor import toolchain
from torch_npu_inductor.compat import npu
from torch_npu_inductor.device import DeviceManager, common_device
from torch_npu_inductor.toolchain import dispatch
from torch_npu_inductor.toolchain.library import Library
from torch_npu_inductor.workbench.arguments import CALL, pack
from torch_npu_inductor.workbench.parameters import BadArgument, Declared, Named, parameters_of
from torch_npu_inductor.workbench.source import source_of
from torch_npu_inductor.workbench.tensors import check_overlaps
from torch_npu_inductor.workbench.writes import record_writes

_MOST_BLOCKS = 65535


class LoadedKernel:
    """`kernel[blocks](*arguments)` queues it on the current stream of its tensors' device."""

    def __init__(
        self,
        name: str,
        library: Path,
        parameter_names: list[str],
        writes: Named | None,
        strided: Named,
        fractal_nz: Named,
    ) -> None:
        self.name, self._library = name, Library(name, library, CALL.size)
        parameters = self._library.entry("parameters", ctypes.POINTER(Declared))()
        listed = map(parameters.__getitem__, itertools.count())
        declared = list(itertools.takewhile(lambda each: each.kind != b"\0", listed))
        self._parameters = parameters_of(
            name, declared, parameter_names, writes, strided, fractal_nz
        )

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{each.name}: {each}' for each in self._parameters)})"

    def __call__(self, *arguments: object, **named: object) -> None:
        raise BadArgument(f"Say on how many blocks {self.name} runs: kernel[blocks](...).")

    def __getitem__(self, blocks: int) -> Callable[..., None]:
        if not isinstance(blocks, numbers.Integral) or not 1 <= blocks <= _MOST_BLOCKS:
            raise BadArgument(
                f"{self.name} was given {blocks!r} blocks. Give an int from 1 to {_MOST_BLOCKS}."
            )
        return functools.partial(self._run, int(blocks))

    @torch.compiler.disable  # Its checks must see the real tensors, at every call.
    def _run(self, blocks: int, /, *arguments: object, **named: object) -> None:
        if named:
            raise BadArgument(f"{self!r} takes no keywords. Pass its arguments in order.")
        if len(arguments) != len(self._parameters):
            raise BadArgument(
                f"{self!r} takes {len(self._parameters)} arguments, but was given {len(arguments)}."
            )
        packed, addresses, memories = pack(arguments, self._parameters)
        tensors = [each.tensor for each in memories]
        index = (
            common_device(*tensors).index if tensors else torch.accelerator.current_device_index()
        )
        check_overlaps(memories)
        record_writes(memories)
        library = self._library
        if dispatch.has_launcher():
            call = CALL.pack(npu.current_stream(index), blocks, index) + packed
            if not dispatch.launches().enqueue(library.pack(call, addresses), *tensors):
                raise library.failure(index, "one of its tensors has no memory")
            return
        call = CALL.pack(library.drained_stream(index), blocks, index) + packed
        if status := library.launch(call):
            raise library.failure(index, f"CANN gave error {status}")


def load_kernel(
    path: str | os.PathLike[str],
    name: str,
    cores: Literal["vector", "cube", "mixed"] = "vector",
    *,
    writes: Named | None = None,
    strided: Named = (),
    fractal_nz: Named = (),
    auto_sync: bool = True,
) -> LoadedKernel:
    """Builds the `__global__` function `name` of an Ascend C file, for the current device's chip.

    A template's `name` has its arguments, as in "add<half, 128>". `auto_sync` is the device
    compiler's --cce-auto-sync. Binaries are cached by the file and the headers that it reads.

    The other options list tensor parameters, by name or by position. `writes` are all that the
    kernel writes to: by default, each that is not const. `strided` need not be contiguous, and
    `fractal_nz` must be in that format.
    """
    source, parameter_names = source_of(Path(path).expanduser().resolve(), name, cores, auto_sync)
    library = toolchain.build(source, DeviceManager("npu").chip)
    return LoadedKernel(name, library, parameter_names, writes, strided, fractal_nz)
