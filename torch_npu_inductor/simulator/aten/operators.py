"""Runs an operator on the simulated device: shapes at once, values later by the CPU's kernel."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from torch_npu_inductor.compat import dispatcher
from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.aten import formats, randomness
from torch_npu_inductor.simulator.clock import operator_costs
from torch_npu_inductor.simulator.operands import CPU, Operand, find, replace

Arguments = dict[str, Any]

_META = torch.device("meta")
_HALVES = (torch.float16, torch.bfloat16)
# These accumulate in fp32 on a card, and are slow or lossy in 16 bits on a CPU.
_WIDENED = ("conv", "layer_norm", "batch_norm", "group_norm", "pool", "_softmax_backward_data")
_LARGE_BYTES = 1 << 22
_META_ERRORS = (RuntimeError, AssertionError, IndexError, TypeError, ValueError)


def operand_device(name: str, arguments: Arguments) -> int:
    """The one device that the tensors are on. Only scalars and indices may be on the CPU."""
    devices = {
        tensor.device
        for argument, value in arguments.items()
        for tensor in find(value, Tensor)
        if not (tensor.is_cpu and (tensor.dim() == 0 or argument in ("indices", "scalars")))
    }
    if len(devices) > 1 or CPU in devices:
        found = " and ".join(sorted({str(tensor.device) for tensor in find(arguments, Tensor)}))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {found} in {name}."
        )
    index = (devices.pop() if devices else arguments["device"]).index
    return torch_npu.npu.current_device() if index is None else index


def snapshot(value: Any) -> Any:
    """`value` as a task may keep it: addresses for device tensors, copies of the CPU's."""
    return replace(
        value, Tensor, lambda tensor: tensor.clone() if tensor.is_cpu else formats.operand(tensor)
    )


def may_skip(written: list[Operand]) -> bool:
    """In a timing-only run. Integers may be indices that later work depends on."""
    return all(operand.dtype.is_floating_point for operand in written)


def is_large(kept: Arguments) -> bool:
    """A small copy or sum costs little, and may carry a setting such as a learning rate."""
    return any(operand.bytes > _LARGE_BYTES for operand in find(kept, Operand))


class HostOperator:
    """The device kernel of `overload`. `compute` stands in where the CPU has no kernel for it."""

    def __init__(self, overload: Any, compute: Callable[..., Any] | None = None) -> None:
        schema = dispatcher.schema_of(overload)
        self._compute, self._name, self._returns = (
            compute or overload,
            schema.name,
            len(schema.returns),
        )
        self._returns_arguments = any(result.alias_info for result in schema.returns)
        self._names = [argument.name for argument in schema.arguments]
        self._positional = [a.name for a in schema.arguments if not a.kwarg_only]
        self._written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self._outs = [a.name for a in schema.arguments if a.is_out]
        # Batch norm updates these without its schema saying so.
        self._updated = [*self._written, *(n for n in self._names if n.startswith("running_"))]
        takes_numbers = dispatcher.takes_numbers_as_tensors(schema.name.partition("::")[2])
        self._tensors_only = [
            a.name for a in schema.arguments if str(a.type) == "Tensor" and not takes_numbers
        ]
        self._random = torch.Tag.nondeterministic_seeded in overload.tags
        matmul = operator_costs.is_matmul(schema.name)
        self._arithmetic = matmul or torch.Tag.pointwise in overload.tags
        self._reads = not (self._random or schema.name == "aten::fill_")
        self._widened = matmul or any(part in schema.name for part in _WIDENED)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        device = operand_device(self._name, arguments)
        self._wrap_numbers(arguments)
        generator = arguments.get("generator")
        if generator is not None:
            arguments["generator"] = None
        seed = randomness.reserve(device, generator) if self._random else None

        plan = self._plan(_signature(arguments), torch.get_default_dtype())
        if plan is None:
            return self._run_now(device, arguments, seed)
        results, fresh = self._allocate(device, arguments, *plan)
        kept, outputs = snapshot(arguments), [Operand.of(tensor) for tensor in fresh]
        cost = self._cost(kept, outputs)
        written = [*outputs, *find([kept.get(name) for name in self._written], Operand)]
        skippable = may_skip(written) and (self._arithmetic or (self._reads and is_large(kept)))

        def body(run: tasks.Run) -> float:
            if run.timing_only and self._name == "aten::multinomial" and is_large(kept):
                evenly = {"self": torch.ones(kept["self"].shape)}  # Its softmax was skipped.
                _store(self._evaluate(kept | evenly, seed), outputs)
            elif not (run.timing_only and skippable):
                _store(self._evaluate(kept, seed), outputs)
            return cost(run.device)

        tasks.launch(self._name, device, body, call=(kept, outputs))
        return results

    def _cost(self, kept: Arguments, outputs: list[Operand]) -> Callable[[int], float]:
        return operator_costs.cost_of(self._name, kept, outputs)

    def _wrap_numbers(self, arguments: Arguments) -> None:
        """torch unwraps a scalar tensor on the way into Python, and few operators take it back."""
        for name in self._tensors_only:
            if isinstance(number := arguments[name], int | float | complex):
                dtype = torch.result_type(next(find(arguments, Tensor)), number)
                arguments[name] = torch.tensor(number, dtype=dtype)

    def _call(self, arguments: Arguments, device: torch.device) -> Any:
        if "device" in arguments:
            arguments = {**arguments, "device": device}
        args = [arguments[name] for name in self._positional if name in arguments]
        kwargs = {name: v for name, v in arguments.items() if name not in self._positional}
        return self._compute(*args, **kwargs)

    @functools.lru_cache(maxsize=8192)  # noqa: B019 - Operators live as long as the process.
    def _plan(self, signature: Any, default_dtype: torch.dtype) -> tuple[Any, Arguments] | None:
        """The results and arguments of a call on meta tensors; None if it takes real values."""
        with tasks.plain_torch():
            arguments = {name: _on_meta(value) for name, value in signature}
            try:
                return self._call(arguments, _META), arguments
            except _META_ERRORS:
                return None  # If the call is simply wrong, the CPU's kernel will say why.

    def _allocate(
        self, device: int, arguments: Arguments, results: Any, used: Arguments
    ) -> tuple[Any, list[Tensor]]:
        """Device tensors shaped like `results`, and those of them that are new.

        `used` is what produced the results. Written arguments are resized to match it.
        """
        written = list(find([arguments.get(name) for name in self._written], Tensor))
        models = find([used.get(name) for name in self._written], Tensor)
        for tensor, model in zip(written, models, strict=True):
            if tensor.shape != model.shape:
                tensor.resize_(model.shape)
        returned = find([arguments[name] for name in self._outs] or written, Tensor)
        fresh: list[Tensor] = []

        def on_device(model: Tensor) -> Tensor:
            if self._returns_arguments:
                return next(returned)
            fresh.append(torch.empty_like(model, device=torch.device("npu", device)))
            return fresh[-1]

        allocated: Any = replace(results, Tensor, on_device) if self._returns else None
        return (tuple(allocated) if self._returns > 1 else allocated), fresh

    def _evaluate(self, kept: Arguments, seed: Callable[[], int] | None) -> Any:
        """Computes on the host, and leaves written arguments in device memory."""
        arguments = {
            name: replace(value, Operand, functools.partial(self._read, name))
            for name, value in kept.items()
        }
        with randomness.seeded(seed()) if seed else contextlib.nullcontext():
            results = self._call(arguments, CPU)
        for name in self._updated:
            values = find(arguments.get(name), Tensor)
            for operand, value in zip(find(kept.get(name), Operand), values, strict=False):
                operand.write(value)
        return results

    def _read(self, name: str, operand: Operand) -> Tensor:
        if not (self._widened and operand.dtype in _HALVES):
            return operand.on_host()
        if name in self._outs:
            return torch.empty(operand.shape, dtype=torch.float32)
        return operand.on_host().float()

    def _run_now(self, device: int, arguments: Arguments, seed: Callable[[], int] | None) -> Any:
        """For results whose shapes depend on values. As on a card, the host waits."""
        torch_npu.npu.current_stream(device).synchronize()
        kept = snapshot(arguments)
        with tasks.plain_torch():
            used = replace(kept, Operand, lambda operand: operand.on_host())
            for name in self._outs:
                used[name] = replace(used[name], Tensor, lambda out: out.new_empty(0))
            with randomness.seeded(seed()) if seed else contextlib.nullcontext():
                values = self._call(used, CPU)
        results, fresh = self._allocate(device, arguments, values, used)
        targets = [*fresh, *find([arguments[name] for name in self._outs], Tensor)]
        outputs = [Operand.of(tensor) for tensor in targets]
        sources = [used[name] for name in self._outs] or values
        cost = self._cost(kept, outputs)

        def body(run: tasks.Run) -> float:
            _store(sources, outputs)
            return cost(run.device)

        tasks.launch(self._name, device, body, call=(kept, outputs))
        return results


def _store(values: Any, outputs: list[Operand]) -> None:
    for value, output in zip(find(values, Tensor), outputs, strict=False):
        if value.numel():  # The CPU leaves some statistics empty that a device has room for.
            output.on_host().copy_(value.reshape(output.shape))


def _signature(value: Any) -> Any:
    """All that the shapes and types of a call's results can depend on, as a dictionary key."""
    if isinstance(value, dict):
        return tuple((name, _signature(item)) for name, item in value.items())
    if isinstance(value, Tensor):
        return Tensor, value.dtype, value.shape, value.stride()
    if isinstance(value, list | tuple):
        return list, *map(_signature, value)
    return type(value), value


def _on_meta(signature: Any) -> Any:
    kind, *parts = signature
    if kind is Tensor:
        dtype, shape, strides = parts
        return torch.empty_strided(shape, strides, dtype=dtype, device=_META)
    return [_on_meta(part) for part in parts] if kind is list else parts[0]
