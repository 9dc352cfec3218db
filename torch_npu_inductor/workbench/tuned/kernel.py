"""`autotune`, and the kernel that it gives."""

import hashlib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType

import torch
from torch.compiler import is_dynamo_compiling

from torch_npu_inductor import settings
from torch_npu_inductor.compat.custom_operators import is_intercepted
from torch_npu_inductor.compat.dispatcher import hidden_from_dynamo
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.native.kernel_text import Kind
from torch_npu_inductor.toolchain.sources import own_headers
from torch_npu_inductor.tuning.measure.bench import Rejected
from torch_npu_inductor.workbench.built import known_calls
from torch_npu_inductor.workbench.operators import operator_for
from torch_npu_inductor.workbench.parameters import (
    BadArgument,
    Named,
    Options,
    Signature,
    listed,
    places_of,
)
from torch_npu_inductor.workbench.source import BadKernel, read, source_of
from torch_npu_inductor.workbench.tuned.checks import Tolerance
from torch_npu_inductor.workbench.tuned.configs import Config, ConfigChoice, checked
from torch_npu_inductor.workbench.tuned.tunable import Space
from torch_npu_inductor.workbench.tuned.winners import Winners

_is_deterministic = torch.are_deterministic_algorithms_enabled


class TunedKernel:
    """`kernel(*arguments)` queues the best config for them, after tuning it if need be."""

    def __init__(self, space: Space, identity: object) -> None:
        self.name, self._signature, self._space = space.signature.kernel, space.signature, space
        self._forget()
        self._operator = operator_for(self.name, identity, self._signature.parameters, self._launch)
        _kernels.add(self)

    def __repr__(self) -> str:
        return str(self._signature)

    def __deepcopy__(self, memo: object) -> "TunedKernel":
        return self

    def __getitem__(self, blocks: object) -> None:
        raise BadArgument(f"The configs of {self.name} have its blocks. Call it as kernel(...).")

    @hidden_from_dynamo
    def __call__(self, /, *arguments: object, **named: object) -> None:
        if named or is_dynamo_compiling() or not self._known(_is_deterministic(), *arguments):
            self._signature.check_count(arguments, named)
            if is_dynamo_compiling() or is_intercepted():
                self._operator(*arguments)
            else:
                self._launch(*arguments)

    @hidden_from_dynamo
    def _launch(self, *arguments: object) -> None:
        known, is_deterministic = self._known, _is_deterministic()
        if not known(is_deterministic, *arguments):
            built, blocks, is_final = self._winners.find(arguments)
            built.launch(blocks, arguments, known if is_final else None, is_deterministic)

    def _forget(self) -> None:
        self._winners = Winners(self._space)
        self._known = known_calls()


_kernels: weakref.WeakSet[TunedKernel] = weakref.WeakSet()


def _forget_winners() -> None:
    """The mode or the tuning file may be another."""
    for kernel in list(_kernels):
        kernel._forget()


settings.watch(_forget_winners)


def autotune(
    path: str | os.PathLike[str],
    name: str,
    configs: Iterable[Config],
    key: Named,
    *,
    reference: Callable[..., object] | None = None,
    cores: Kind = "vector",
    outputs: Named = (),
    scratch: Named = (),
    rtol: float | None = None,
    atol: float = 0.0,
    writes: Named | None = None,
    strided: Named = (),
    fractal_nz: Named = (),
    auto_sync: bool = True,
) -> TunedKernel:
    """A kernel as from `load_kernel`, which picks its fastest correct config for each problem.

    Each config is a dict of `blocks` and of the fields in `name`, as in "add<{TILE}>". A problem
    is the tensors' dtypes and shapes, and the values of the scalar parameters that `key` lists.

    Configs run on copies of the first call's tensors. Each must leave in them what
    `reference(*arguments)` does, or without one what the first config does, within `rtol` and
    `atol`. `outputs` are tensors that the kernel writes in full and never reads; they are filled
    with NaN first. What it leaves in `scratch` is not compared.
    """
    instances = checked(name, configs)
    if reference is not None and not callable(reference):
        raise BadKernel(f"reference is {reference!r}. Give a function of the kernel's arguments.")
    for option, value in ("rtol", 0 if rtol is None else rtol), ("atol", atol):
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise BadKernel(f"{option} is {value!r}. Give a number, 0 or more.")
    path = Path(path).expanduser().resolve()
    text, tolerance, chip = read(path), Tolerance(rtol, atol), DeviceManager("npu").chip
    sources = {x: source_of(path, x, cores, auto_sync, text) for x in dict(instances)}
    source, parameter_names = sources[instances[0][0]]
    options = Options.of(parameter_names, writes, strided, fractal_nz)
    key, outputs, scratch = listed(key), listed(outputs), listed(scratch)
    code = text, sorted(own_headers(source)), cores, auto_sync, options, instances
    check = outputs, scratch, tolerance, list(_fingerprint(reference))
    version = hashlib.sha256(repr((code, check)).encode()).hexdigest()[:16]
    choices = [
        ConfigChoice(sources[x][0], chip, options, config, version) for x, config in instances
    ]
    signature = _signature_of(choices).of(name)
    parameters = dict(enumerate(signature.parameters))
    scalars = {place: each.key for place, each in parameters.items() if not each.is_pointer}
    written = {place: each.key for place, each in parameters.items() if each.is_written}
    space = Space(
        *(path.name, signature, {choice.name: choice for choice in choices}),
        key=sorted(places_of("key", key, scalars, name, "scalar")),
        outputs=places_of("outputs", outputs, written, name, "written tensor"),
        scratch=places_of("scratch", scratch, written, name, "written tensor"),
        reference=reference,
        tolerance=tolerance,
    )
    return TunedKernel(space, (version, path.name, key))


def _signature_of(choices: Iterable[ConfigChoice]) -> Signature:
    """That of the first config which compiles. If none does, it raises the first one's error."""
    errors = []
    for choice in choices:
        try:
            return choice.load().signature
        except Rejected as rejection:
            errors.append(rejection.__cause__ or rejection)
    raise errors[0]


def _fingerprint(function: object) -> Iterator[object]:
    """The same in every process, until the function's own code is edited."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        yield type(function).__name__
        return
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _fingerprint(constant)
        else:  # A set's order differs from process to process.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
