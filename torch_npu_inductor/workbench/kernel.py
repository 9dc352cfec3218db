"""`load_kernel`, and the kernel that it gives."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from torch_npu_inductor import toolchain
from torch_npu_inductor.compat.custom_operators import is_intercepted
from torch_npu_inductor.compat.dispatcher import hidden_from_dynamo
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.native.kernel_text import Kind
from torch_npu_inductor.workbench.built import BuiltKernel, check_blocks, known_calls
from torch_npu_inductor.workbench.operators import operator_for
from torch_npu_inductor.workbench.parameters import BadArgument, Named, Options, Parameter
from torch_npu_inductor.workbench.source import source_of


class LoadedKernel:
    """`kernel[blocks](*arguments)` queues it on the current stream of its tensors' device."""

    def __init__(self, built: BuiltKernel) -> None:
        self.name, self._built, self._signature = built.name, built, built.signature
        self._known = known_calls()
        blocks = Parameter(self.name, "blocks", torch.int64, 8)
        parameters = blocks, *self._signature.parameters
        self._operator = operator_for(self.name, built.key, parameters, self._launch)

    def __repr__(self) -> str:
        return str(self._signature)

    def __deepcopy__(self, memo: object) -> "LoadedKernel":
        return self

    def __call__(self, *arguments: object, **named: object) -> None:
        raise BadArgument(f"Say on how many blocks {self.name} runs: kernel[blocks](...).")

    @hidden_from_dynamo
    def __getitem__(self, blocks: Any) -> Callable[..., None]:
        # A traced number is checked when the graph runs.
        if not (is_dynamo_compiling() or isinstance(blocks, torch.SymInt)):
            blocks = check_blocks(self.name, blocks)
        return functools.partial(self._run, blocks)

    @hidden_from_dynamo
    def _run(self, blocks: int, /, *arguments: object, **named: object) -> None:
        if named or is_dynamo_compiling() or not self._known(blocks, *arguments):
            self._signature.check_count(arguments, named)
            if is_dynamo_compiling() or is_intercepted():
                self._operator(blocks, *arguments)
            else:
                self._launch(blocks, *arguments)

    @hidden_from_dynamo
    def _launch(self, blocks: int, *arguments: object) -> None:
        if not self._known(blocks, *arguments):
            self._built.launch(check_blocks(self.name, blocks), arguments, self._known, blocks)


def load_kernel(
    path: str | os.PathLike[str],
    name: str,
    cores: Kind = "vector",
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
    options = Options.of(parameter_names, writes, strided, fractal_nz)
    return LoadedKernel(BuiltKernel(source, library, options))
