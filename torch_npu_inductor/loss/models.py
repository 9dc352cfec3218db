"""`fuse_loss`: a transformers model's own forward pass, with the head computed by its loss.

The model gets a stand-in for its logits, which notes what is done to them. So no model's forward
pass is written again here, and one that does more than scale or cap them is found out.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from torch_npu_inductor.compat import modules
from torch_npu_inductor.errors import Error
from torch_npu_inductor.loss.head import Options
from torch_npu_inductor.loss.log_probs import cross_entropy, score
from torch_npu_inductor.loss.scaling import UNSCALED, Scaling

Model = TypeVar("Model", bound=nn.Module)


class CannotFuseLoss(Error, TypeError):
    """A model's head or loss does what `fuse_loss` does not follow."""


def fuse_loss(model: Model, *, return_logits: bool = False) -> Model:
    """Has a causal language model compute its loss with `linear_log_probs` when it gets `labels`.

    It changes `model`, which may be a peft model, and returns it. While it trains, the output of
    such a call has no logits, unless `return_logits` is set.
    """
    inner: Any = model.get_base_model() if hasattr(model, "peft_type") else model  # type: ignore[operator]
    _head_of(inner)
    forward = inner.forward
    if getattr(forward, "func", None) is _forward:
        forward = forward.args[1]
    fused = functools.partial(_forward, inner, forward, return_logits)
    fused.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]  # Trainer reads it.
    inner.forward = fused
    return model


def _head_of(model: Any) -> tuple[str, nn.Linear]:
    """With its name. It is checked at each call, since adapters may be added later."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None or "labels" not in inspect.signature(model.forward).parameters:
        _refuse(model, "it is no language model of transformers that takes labels")
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        _refuse(model, f"its head, a {type(head).__name__}, has a forward pass of its own")
    if modules.has_hooks_of_users(head):
        _refuse(model, "a hook on its head would see no logits")
    loss = getattr(model.loss_function, "__name__", repr(model.loss_function))
    if loss != "ForCausalLMLoss":
        _refuse(model, f"its loss is {loss}, not ForCausalLMLoss")
    return next(name for name, module in model.named_modules() if module is head), head


def _refuse(model: nn.Module, reason: str) -> NoReturn:
    raise CannotFuseLoss(
        f"fuse_loss cannot follow {type(model).__name__}: {reason}. "
        "Train it without fuse_loss, or call linear_log_probs on its hidden states."
    )


def _forward(
    model: Any, forward: Callable[..., Any], return_logits: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():  # The compiler finds the head itself.
        return forward(*args, **kwargs)
    if (
        inspect.signature(model.forward).bind_partial(*args, **kwargs).arguments.get("labels")
        is None
    ):
        return forward(*args, **kwargs)
    name, head = _head_of(model)
    parent, _, own_name = name.rpartition(".")
    loss = _Loss(head, return_logits or not model.training)
    deferring = _Deferring(model, head)
    with (
        _replaced(modules.children_of(model.get_submodule(parent)), own_name, deferring),
        _replaced(vars(model), "_loss_function", loss),
    ):
        output = forward(*args, **kwargs)

    def settled(value: Any) -> Any:
        return value.computed(loss.logits) if isinstance(value, _Logits) else value

    if isinstance(output, tuple):
        return tuple(map(settled, output))
    # Its keys give the places of a tuple, so a field that is None must not be among them.
    return type(output)(**{key: settled(value) for key, value in output.items()})


@contextlib.contextmanager
def _replaced(owner: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: owner[name]} if name in owner else {}
    owner[name] = value
    try:
        yield
    finally:
        owner.update(before) if before else owner.pop(name)


class _Deferring(nn.Module):
    """Takes the head's place. The head itself is called once, by the loss, with all its hooks."""

    def __init__(self, model: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        vars(self).update(_model=model, _head=head)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def forward(self, hidden: Tensor) -> "_Logits":
        return _Logits(self._model, hidden)


@dataclass(frozen=True)
class _Logits:
    """`steps` are what the model has done to them, in order."""

    model: nn.Module
    hidden: Tensor
    scaling: Scaling = UNSCALED
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()

    def computed(self, raw: Tensor | None) -> Tensor | None:
        return raw if raw is None else functools.reduce(lambda x, step: step(x), self.steps, raw)

    def __mul__(self, number: Any) -> "_Logits":
        return self._then("multiplies", self.scaling.times(number), lambda x: x * number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> "_Logits":
        return self._then("divides", self.scaling.times(number, True), lambda x: x / number)

    def tanh(self) -> "_Logits":
        return self._then("caps", self.scaling.capped(), torch.tanh)

    def float(self) -> "_Logits":
        return self._then("widens", self.scaling, Tensor.float)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        listed = (each for x in given for each in (x if isinstance(x, list | tuple) else [x]))
        logits = next(x for x in listed if isinstance(x, cls))
        return logits.tanh() if function is torch.tanh else logits._unfollowed(function.__name__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._unfollowed(name)

    def _then(self, verb: str, scaling: Scaling | None, step: Any) -> "_Logits":
        if scaling is None:
            _refuse(self.model, f"it {verb} its logits in a way that is no scale and no soft cap")
        return replace(self, scaling=scaling, steps=(*self.steps, step))

    def _unfollowed(self, name: str, *arguments: Any) -> NoReturn:
        _refuse(self.model, f"it uses `{name}` on its logits")


for _name in ("add", "radd", "sub", "rsub", "neg", "pow", "matmul", "getitem", "setitem"):
    setattr(_Logits, f"__{_name}__", functools.partialmethod(_Logits._unfollowed, _name))


class _Loss:
    """transformers' ForCausalLMLoss, of logits that are not computed yet."""

    def __init__(self, head: nn.Linear, returns_logits: bool) -> None:
        self._head, self._returns_logits = head, returns_logits
        self.logits: Tensor | None = None

    def __call__(
        self,
        logits: _Logits,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        head, (cap_scale, factor) = self._head, logits.scaling
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.to(logits.hidden.device).reshape(logits.hidden.shape[:-1])
        options = Options(cap_scale, ignore_index, returns_logits=self._returns_logits)

        def of_hidden(hidden: Tensor) -> tuple[Tensor, Tensor | None]:
            scored = score(hidden, head.weight, head.bias, targets, factor, options)
            return scored.log_probs, scored.logits if self._returns_logits else None

        with _replaced(vars(head), "forward", of_hidden):
            log_probs, self.logits = head(logits.hidden)
        if num_items_in_batch is None:
            return cross_entropy(log_probs, targets, ignore_index, "mean")
        total = cross_entropy(log_probs, targets, ignore_index, "sum")
        is_tensor = isinstance(num_items_in_batch, Tensor)
        return total / (num_items_in_batch.to(total.device) if is_tensor else num_items_in_batch)  # type: ignore[union-attr]
