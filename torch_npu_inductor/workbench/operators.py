"""Gives a kernel an operator of its own, which is how torch.compile and other tracers see it."""

import enum
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_npu_inductor.compat import custom_operators
from torch_npu_inductor.compat.dispatcher import hidden_from_dynamo
from torch_npu_inductor.workbench.parameters import Parameter
from torch_npu_inductor.workbench.source import plain_name
from torch_npu_inductor.workbench.writes import record_writes

Launch = Callable[..., None]

_NAMESPACE = "ascend_c"
_library = torch.library.Library(_NAMESPACE, "DEF")
_lock = threading.Lock()
_operators: dict[str, "KernelOperator"] = {}


class KernelOperator:
    """Calling it calls the operator, and that calls `launch`, with a value for each parameter."""

    def __init__(self, name: str, parameters: Sequence[Parameter], launch: Launch) -> None:
        self._parameters, self._launch = tuple(parameters), launch
        self._has_structures = any(each.is_structure for each in parameters)
        listed = ", ".join(f"{_type_of(each, n)} argument{n}" for n, each in enumerate(parameters))
        _library.define(f"{name}({listed}) -> ()", tags=[torch.Tag.needs_exact_strides])
        self._packet = getattr(getattr(torch.ops, _NAMESPACE), name)
        self._overload = self._packet.default
        _library.impl(name, self._on_device, "CompositeExplicitAutograd")
        _library.impl(name, self._under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self._overload, self._while_tracing, lib=_library)
        self.serve(launch)

    def serve(self, launch: Launch) -> None:
        self._launch = launch
        self._packet.launch = self._on_device if self._has_structures else launch

    def __call__(self, *values: Any) -> None:
        """Dynamo traces this."""
        self._overload(*map(_as_operand, values, self._parameters))

    @hidden_from_dynamo
    def _on_device(self, *operands: Any) -> None:
        pairs = zip(operands, self._parameters, strict=True)
        with torch.no_grad():  # Autograd has had its turn.
            self._launch(*(bytes(x) if each.is_structure else x for x, each in pairs))

    @hidden_from_dynamo
    def _under_autograd(self, keys: Any, *operands: Any) -> None:
        pairs = zip(self._parameters, operands, strict=True)
        record_writes([(each, x) for each, x in pairs if isinstance(x, Tensor)])
        with custom_operators.below_autograd(keys) as lower_keys:
            self._overload.redispatch(lower_keys, *operands)

    def _while_tracing(self, *operands: Any) -> None:
        """The real tensors are checked at the launch. The dispatcher would take longer than it."""
        custom_operators.generate_calls_as(self._overload, f"torch.ops.{self._packet}.launch")


def operator_for(
    name: str, identity: object, parameters: Sequence[Parameter], launch: Launch
) -> KernelOperator:
    """Kernels of one `identity` share it. Cached graphs find it by a digest of that."""
    digest = hashlib.sha256(repr((identity, parameters)).encode()).hexdigest()[:16]
    unique = f"{plain_name(name).lstrip('_0123456789') or 'kernel'}_{digest}"
    with _lock:
        if unique in _operators:
            _operators[unique].serve(launch)
        else:
            _operators[unique] = KernelOperator(unique, parameters, launch)
        return _operators[unique]


def _type_of(parameter: Parameter, place: int) -> str:
    if parameter.is_pointer:
        return f"Tensor(a{place}!)?" if parameter.is_written else "Tensor?"
    return "int[]" if parameter.is_structure else "Scalar"


def _as_operand(value: Any, parameter: Parameter) -> Any:
    if parameter.is_float and (type(value) is float or isinstance(value, torch.SymFloat)):
        # torch would fix its value later, in a graph that its cache then gives to other values.
        return guard_scalar(value)
    if parameter.is_number and isinstance(value, torch.SymInt | torch.SymBool):
        return value
    parameter.check_type(value)
    if parameter.is_structure:
        return list(value if type(value) is bytes else bytes(value))  # Dynamo lacks `bytes()`.
    if parameter.is_pointer or type(value) in (bool, int, float):
        return value
    if isinstance(value, enum.Enum):
        return value.value
    return float(value) if parameter.is_float else int(value)
