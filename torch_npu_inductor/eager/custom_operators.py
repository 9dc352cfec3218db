"""The fused kernels as operators in `torch.ops.npu_inductor`, for callers without a compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_npu_inductor import eager
from torch_npu_inductor.compat import dispatcher, overrides
from torch_npu_inductor.eager import derivatives
from torch_npu_inductor.errors import BadOperands, Error

if TYPE_CHECKING:
    from torch_npu_inductor.eager.calls import Argument
    from torch_npu_inductor.eager.layers import Layer

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_library = torch.library.Library("npu_inductor", "FRAGMENT")


class NoDerivative(Error, NotImplementedError):
    """A derivative was asked of one of these operators."""


def _operator(
    schema: str,
    is_linear: bool = False,
    in_training: Callable[..., Any] | None = None,
    in_parts: Callable[..., list[Tensor]] | None = None,
) -> Callable[[Callable[..., Layer]], Any]:
    """Defines the operator of the same name as a function that says which layer a call is.

    That gets an `Argument` for each tensor. From its first call on, eager mode serves the operator.
    Autocast treats one that `is_linear` as it does `F.linear`, and leaves the others alone.
    `in_training` stands for it where an argument needs a gradient. `in_parts` gets the layer and
    the arguments where no one kernel serves them, and may still fuse some of the work.
    """

    def define(describe: Callable[..., Layer]) -> Any:
        def call(is_fake: bool, *args: Any, **kwargs: Any) -> Any:
            from torch_npu_inductor.eager.calls import Argument, each_tensor

            serving = None if is_fake else eager.current
            placed, named = each_tensor(functools.partial(Argument, 0), args, kwargs)
            with overrides.no_autocast():
                layer = describe(*placed, **named)
                if serving and serving.starts_to_serve(overload, describe):
                    return overload(*args, **kwargs)
                results = in_parts(layer, *args) if serving and in_parts else layer.unfused()
            return results if schema.endswith("[]") else results[0]

        name = f"npu_inductor::{describe.__name__}"
        run = functools.wraps(describe)(functools.partial(call, False))
        defined = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
        defined.register_fake(functools.wraps(describe)(functools.partial(call, True)))
        overload = getattr(torch.ops.npu_inductor, describe.__name__).default
        _differentiate(overload, in_training)
        if is_linear:
            _follow_autocast(overload)
        return defined

    return define


def _differentiate(overload: Any, in_training: Callable[..., Any] | None) -> None:
    """torch raises for a missing backward pass, but takes a missing forward derivative as zero."""
    usual = torch.library.get_kernel(overload, "AutogradPrivateUse1")

    @dispatcher.hidden_from_dynamo
    def checked(keys: Any, *args: Any) -> Any:
        values = (each for x in args for each in (x if isinstance(x, list) else (x,)))
        tensors = [x for x in values if isinstance(x, Tensor)]
        if any(map(overrides.has_tangent, tensors)):
            raise NoDerivative(
                f"{overload.name()} has no forward-mode derivative. "
                "Write it with torch's operators to differentiate it."
            )
        if in_training and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return in_training(*args)
        return usual.call_boxed(keys, *args)

    _library.impl(overload, checked, "AutogradPrivateUse1", with_keyset=True)


def _follow_autocast(overload: Any) -> None:
    def lowered(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(lowered, x))
        is_cast = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype("npu")) if is_cast else x

    @dispatcher.hidden_from_dynamo
    def cast(*args: Any) -> Any:
        with overrides.no_autocast():
            return overload(*map(lowered, args))

    _library.impl(overload, cast, "AutocastPrivateUse1")


def _layer(x: Argument, weights: Sequence[tuple[Any, ...]], **more: Any) -> Layer:
    # Every process that is enabled defines the operators, and few call them.
    from torch_npu_inductor.eager.layers import Layer, Weight

    layer, rows = Layer(x, [Weight(*each) for each in weights], **more), x.tensor
    rank, shown = 3 if layer.group_list else 2, _shown(rows)
    _require(rows.device.type == "npu" and rows.dim() > 0, f"x is {shown}. Give rows on npu")
    _require(bool(weights), "there are no weights. Give at least one")
    widths = []
    for (_, values), bias, scale in layer.weights:
        fits = values.dim() == rank and values.shape[-2] == rows.shape[-1]
        _require(fits, f"x is {shown}, so a weight needs {rank} axes and a k of {rows.shape[-1]}")
        widths.append(n := values.shape[-1])
        pairs = [(rows.shape[-1] + 63) // 64, n, 2]
        for name, given, shape in (
            ("bias", bias, [n]),
            ("scale", scale, pairs if layer.is_mx else [n]),
        ):
            is_right = not given or [*given.tensor.shape] == shape
            _require(is_right, f"a {name} needs the shape {tuple(shape)} of its weight")
        is_narrow = values.dtype == torch.int8 or layer.is_mx
        _require(
            is_narrow or not scale,
            f"a weight is {_shown(values)}. With a scale, give int8 or float8",
        )
        _require(bool(scale) or not layer.is_mx, "a weight is float8. Give its scale")
    if layer.activation:
        are_even = widths[0] % 2 == 0 if len(widths) == 1 else widths[0] == widths[1]
        _require(are_even, f"the weights have {widths} columns. Give the gate as many as the up")
    if layer.residual:
        _require_like_x("residual", layer.residual, rows, (*rows.shape[:-1], widths[0]))
    if layer.norm:
        _require_like_x("norm_weight", layer.norm.weight, rows, rows.shape[-1:])
        _require_like_x("residual", layer.norm.residual, rows, rows.shape)
    return layer


def _require_like_x(name: str, given: Argument | None, x: Tensor, shape: tuple[int, ...]) -> None:
    if given and (given.tensor.shape, given.tensor.dtype) != (shape, x.dtype):
        wanted = f"x's dtype, and the shape {tuple(shape)}"
        _require(False, f"{name} is {_shown(given.tensor)}. Give it {wanted}")


def _transposed(weight: Argument) -> Argument:
    return weight._replace(tensor=weight.tensor.t())


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise BadOperands(f"An operator of npu_inductor cannot take this call: {otherwise}.")


def _shown(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"


def _gated(x: Argument, activation: str, *given: Argument | None, saves: bool = False) -> Layer:
    weight, up_weight, bias, up_bias = given
    _require(up_weight is not None or up_bias is None, "up_bias needs an up_weight")
    pairs = (weight, bias), (up_weight, up_bias)
    return _layer(
        x,
        [(_transposed(w), b) for w, b in pairs if w is not None],
        activation=activation,
        saves=saves,
    )


_GATED = "Tensor x, Tensor weight, Tensor? up_weight=None, Tensor? bias=None, Tensor? up_bias=None"
_W8A8 = "Tensor x, Tensor weight, Tensor scale, Tensor? bias=None"


def _train_linears(x: Tensor, weights: Sequence[Tensor], biases: Any = None) -> list[Tensor]:
    return list(derivatives.Linears.apply(x, *weights, *_one_for_each(weights, biases)))


def _one_for_each(weights: Sequence[Any], biases: Sequence[Any] | None) -> Sequence[Any]:
    biases = [None] * len(weights) if biases is None else biases
    _require(len(biases) == len(weights), "give a bias, or None, for each weight")
    return biases


@_operator(
    "(Tensor x, Tensor[] weights, Tensor?[]? biases=None) -> Tensor[]",
    is_linear=True,
    in_training=_train_linears,
)
def multi_linear(
    x: Argument, weights: Sequence[Argument], biases: Sequence[Argument | None] | None = None
) -> Layer:
    biases = _one_for_each(weights, biases)
    return _layer(x, list(zip(map(_transposed, weights), biases, strict=True)))


@_operator(
    "(Tensor x, Tensor weight, Tensor? up_weight, Tensor? bias, Tensor? up_bias, str activation)"
    " -> Tensor[]"
)
def _gated_linear_saving(x: Argument, *given: Any) -> Layer:
    *tensors, activation = given
    return _gated(x, activation, *tensors, saves=True)


_gated_linear_saving.register_autograd(derivatives.of_gated, setup_context=derivatives.save_gated)


def _train_swiglu(*given: Tensor | None) -> Tensor:
    return _gated_linear_saving(*(*given, None, None, None)[:5], "silu")[0]


def _train_geglu(*given: Any) -> Tensor:
    gelu = _gelu(given[5] if given[5:] else "none")
    return _gated_linear_saving(*(*given, None, None, None)[:5], gelu)[0]


def _gelu(approximate: str) -> str:
    _require(approximate in _GELUS, f"approximate is {approximate!r}. Use 'none' or 'tanh'")
    return _GELUS[approximate]


@_operator(f"({_GATED}) -> Tensor", is_linear=True, in_training=_train_swiglu)
def swiglu_linear(
    x: Argument,
    weight: Argument,
    up_weight: Argument | None = None,
    bias: Argument | None = None,
    up_bias: Argument | None = None,
) -> Layer:
    return _gated(x, "silu", weight, up_weight, bias, up_bias)


@_operator(
    f'({_GATED}, str approximate="none") -> Tensor', is_linear=True, in_training=_train_geglu
)
def geglu_linear(
    x: Argument,
    weight: Argument,
    up_weight: Argument | None = None,
    bias: Argument | None = None,
    up_bias: Argument | None = None,
    approximate: str = "none",
) -> Layer:
    return _gated(x, _gelu(approximate), weight, up_weight, bias, up_bias)


@_operator(f"({_W8A8}, Tensor? residual=None) -> Tensor")
def w8a8_linear(
    x: Argument,
    weight: Argument,
    scale: Argument,
    bias: Argument | None = None,
    residual: Argument | None = None,
) -> Layer:
    return _layer(x, [(weight, bias, scale)], residual=residual)


@_operator(f"({_W8A8}) -> Tensor")
def w8a8_swiglu_linear(
    x: Argument, weight: Argument, scale: Argument, bias: Argument | None = None
) -> Layer:
    return _layer(x, [(weight, bias, scale)], activation="silu")


_NORMED = (
    "(Tensor x, Tensor? residual, Tensor norm_weight, float epsilon, Tensor weight, "
    "Tensor? scale=None, Tensor? bias=None) -> Tensor[]"
)


def _normed(
    activation: str | None,
    x: Argument,
    residual: Argument | None,
    norm_weight: Argument,
    epsilon: float,
    weight: Argument,
    scale: Argument | None = None,
    bias: Argument | None = None,
) -> Layer:
    from torch_npu_inductor.eager.layers import RmsNorm

    weights = [(weight if scale else _transposed(weight), bias, scale)]
    return _layer(x, weights, activation=activation, norm=RmsNorm(norm_weight, epsilon, residual))


def _norm_first(layer: Layer, *given: Any) -> list[Tensor]:
    (x, *sums), weight, (scale, bias) = layer.normalised(), given[4], (*given[5:], None, None)[:2]
    if scale is not None:
        return [
            (w8a8_swiglu_linear if layer.activation else w8a8_linear)(x, weight, scale, bias),
            *sums,
        ]
    if layer.activation:
        return [swiglu_linear(x, weight, None, bias), *sums]
    return [torch.nn.functional.linear(x, weight, bias), *sums]


@_operator(_NORMED, in_parts=_norm_first)
def rms_norm_linear(*given: Any) -> Layer:
    return _normed(None, *given)


@_operator(_NORMED, in_parts=_norm_first)
def rms_norm_swiglu_linear(*given: Any) -> Layer:
    return _normed("silu", *given)


@_operator("(Tensor x, Tensor weight, Tensor group_list, int group_list_type=0) -> Tensor")
def grouped_swiglu(
    x: Argument, weight: Argument, group_list: Argument, group_list_type: int = 0
) -> Layer:
    _require(group_list_type in (0, 1), "group_list_type must be 0, for ends, or 1, for sizes")
    _require(group_list.tensor.dim() == 1, "group_list needs one axis")
    groups = {"group_list": group_list, "lists_sizes": group_list_type == 1}
    return _layer(x, [(weight,)], activation="silu", **groups)
