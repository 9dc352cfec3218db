"""The ways to compute a problem that can be timed. Each can be sent to a worker."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from catlass_templates import Chip, KernelSource
from catlass_templates.graph.fusion import Computation
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import Tensors, operator_for
from torch_npu_inductor.results import Backend
from torch_npu_inductor.runtime import Binary
from torch_npu_inductor.tuning.measurements import ChoiceFields

Launch = Callable[[], Any]


class Choice(ABC):
    """Its `repr` goes into the key of cached measurements, so it says all that decides its code."""

    name: str  # Readable, and unique among a problem's choices.
    backend: Backend
    is_trusted = False  # Whether it goes unverified, being the reference or made of checked parts.

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend)

    def build(self) -> None:  # noqa: B027
        """Compiles it into the cache, if need be. Raises `CompileError` or `Rejected`."""

    @abstractmethod
    def bind(self, problem: Computation, tensors: Tensors) -> AbstractContextManager[Launch]:
        """Loads it, for as long as the context lasts, and gives the call that launches it."""


class BuiltChoice(Choice):
    """A kernel that is built here. `key` is that of its binary, once it has been."""

    key: str | None

    @property
    @abstractmethod
    def binary(self) -> object:
        """Its `repr` says what a verification holds for."""


@dataclass(unsafe_hash=True)
class VendorChoice(Choice):
    """The vendor's operator, without any epilogue. Its launch returns the product."""

    name: str
    backend = "aten"
    is_trusted = True

    @classmethod
    def of(cls, problem: Computation) -> "VendorChoice":
        return cls(operator_for(problem).vendor_name)

    def bind(self, problem: Computation, tensors: Tensors) -> AbstractContextManager[Launch]:
        product = operator_for(problem).product
        return contextlib.nullcontext(functools.partial(product, problem, tensors))


@dataclass(unsafe_hash=True)
class CatlassChoice(BuiltChoice):
    source: KernelSource
    chip: Chip
    template: str | None = None
    config: dict[str, Any] = field(default_factory=dict, compare=False)
    key: str | None = field(default=None, compare=False, repr=False)
    backend = "catlass"

    def __post_init__(self) -> None:
        self.name = self.source.name

    @property
    def fields(self) -> ChoiceFields:
        return ChoiceFields(self.backend, self.template, self.config, self.key)

    @property
    def binary(self) -> Binary:
        assert self.key is not None
        return Binary(self.source, self.key)

    def build(self) -> None:
        self.key = self.key or toolchain.binary_key(self.source, self.chip)
        toolchain.prepare_to_load()  # It may compile too, and a worker has a time limit.

    @contextlib.contextmanager
    def bind(self, problem: Computation, tensors: Tensors) -> Iterator[Launch]:
        given, out = tensors.for_kernel(problem), tensors.out
        arguments, extras = given[:6], given[6]
        kernel = toolchain.Kernel(self.source, self.chip)
        try:
            size = kernel.workspace_bytes(*arguments, extras=extras)
            # All ones are NaN in each float type, so a kernel cannot count on what it finds there.
            workspace = out.new_full((size,), 0xFF, dtype=torch.uint8) if size else None
            yield functools.partial(kernel, *arguments, workspace, extras=extras)
        finally:
            DeviceManager(out.device).wait_for_stream()
            kernel.unload()
