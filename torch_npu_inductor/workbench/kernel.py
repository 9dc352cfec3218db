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
from torch_npu_inductor.workbench.arguments import Argument, BadArgument, Parameter, pack
from torch_npu_inductor.workbench.source import source_of

_MOST_BLOCKS = 65535


class LoadedKernel:
    """`kernel[blocks](*arguments)` queues it on the current stream of its tensors' device."""

    def __init__(self, name: str, library: Path, parameter_names: list[str]) -> None:
        self.name = name
        toolchain.prepare_to_load()
        try:
            native = ctypes.CDLL(str(library))
        except OSError as error:
            raise toolchain.LaunchError(
                f"{name} does not load: {error}. Define all that its file calls in that file or "
                "its headers. On a card, source CANN's set_env.sh."
            ) from None
        native.npu_inductor_parameters.restype = ctypes.POINTER(Parameter)
        listed = map(native.npu_inductor_parameters().__getitem__, itertools.count())
        self._parameters = list(itertools.takewhile(lambda each: each.kind != b"\0", listed))
        if len(parameter_names) != len(self._parameters):  # A macro stands for several.
            parameter_names = [""] * len(self._parameters)
        self._names = [each or f"argument {i}" for i, each in enumerate(parameter_names, 1)]
        self._launch = native.npu_inductor_launch_kernel
        self._launch.argtypes = ctypes.c_uint32, ctypes.c_void_p, ctypes.POINTER(Argument)

    def __repr__(self) -> str:
        listed = (
            f"{name}: {kind}" for name, kind in zip(self._names, self._parameters, strict=True)
        )
        return f"{self.name}({', '.join(listed)})"

    def __call__(self, *arguments: object, **named: object) -> None:
        raise BadArgument(f"Say on how many blocks {self.name} runs: kernel[blocks](...).")

    def __getitem__(self, blocks: int) -> Callable[..., None]:
        if not isinstance(blocks, numbers.Integral) or not 1 <= blocks <= _MOST_BLOCKS:
            raise BadArgument(
                f"{self.name} was given {blocks!r} blocks. Give an int from 1 to {_MOST_BLOCKS}."
            )
        return functools.partial(self._run, int(blocks))

    def _run(self, blocks: int, /, *arguments: object, **named: object) -> None:
        if named:
            raise BadArgument(f"{self!r} takes no keywords. Pass its arguments in order.")
        if len(arguments) != len(self._parameters):
            raise BadArgument(
                f"{self!r} takes {len(self._parameters)} arguments, but was given {len(arguments)}."
            )
        described = zip(arguments, self._parameters, self._names, strict=True)
        packed = [pack(*each, self.name) for each in described]
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        index = (
            common_device(*tensors).index if tensors else torch.accelerator.current_device_index()
        )
        with DeviceManager(index).guard():
            stream = npu.drained_stream(index)
            status = stream and self._launch(blocks, stream, (Argument * len(packed))(*packed))
        if status or not stream:
            cause = f"CANN gave error {status}" if stream else "an earlier operator failed"
            raise toolchain.LaunchError(
                f"{self.name} was not launched on npu:{index}: {cause}. "
                "If an earlier kernel failed, torch.npu.synchronize() shows why."
            )


def load_kernel(
    path: str | os.PathLike[str],
    name: str,
    cores: Literal["vector", "cube", "mixed"] = "vector",
    *,
    auto_sync: bool = True,
) -> LoadedKernel:
    """Builds the `__global__` function `name` of an Ascend C file, for the current device's chip.

    A template's `name` has its arguments, as in "add<half, 128>". `auto_sync` is the device
    compiler's --cce-auto-sync. Binaries are cached by the file and the headers that it reads.
    """
    source, parameter_names = source_of(Path(path).expanduser().resolve(), name, cores, auto_sync)
    return LoadedKernel(name, toolchain.build(source, DeviceManager("npu").chip), parameter_names)
