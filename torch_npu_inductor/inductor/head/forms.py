"""Follows the values that have one element for each token and class, from a head's matmul on.

Each is known by what it is of the softmax, however it was written. What reduces one to a value for
each token, or to a loss, is a `Result` that the head can give.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.fusion.matmuls import FLOATS, are_same
from torch_npu_inductor.inductor.head.calls import (
    argument,
    name_of,
    storages_of,
    tensor_of,
    written_by,
)
from torch_npu_inductor.loss.scaling import UNSCALED, Scaling

_RESHAPES = {
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
}
_COPIES = {"float", "to", "type", "type_as", "contiguous", "clone", "detach", "half", "bfloat16"}
_DIVIDING = {"truediv", "div", "divide", "true_divide", "itruediv", "div_"}
_MULTIPLYING = {"mul", "multiply", "imul", "mul_", "rmul"}


class Kind(enum.Enum):
    SCORES = enum.auto()
    LOG_PROBS = enum.auto()
    PROBS = enum.auto()
    PROBS_TIMES_SCORES = enum.auto()
    PROBS_TIMES_LOG_PROBS = enum.auto()


class Unfollowed(Exception):
    """Why a head stays unfused."""


class PerToken(NamedTuple):
    """`node` multiplies or divides `scaled`, by one value for each token or for several."""

    node: fx.Node
    divides: bool
    scaled: fx.Node


@dataclass(frozen=True)
class Wide:
    """`slices` pick its tokens among the head's. With `is_turned`, its classes are on axis 1."""

    kind: Kind = Kind.SCORES
    scaling: Scaling = UNSCALED
    per_token: tuple[PerToken, ...] = ()
    slices: tuple[fx.Node, ...] = ()
    learns: bool = False
    sign: int = 1
    is_turned: bool = False

    def goes_with(self, other: "Wide") -> bool:
        return replace(self, kind=other.kind, sign=other.sign) == other


class Result(NamedTuple):
    """`name` is one of "pick", "logsumexp", "sum" and "loss". `of` is the node that it reduces."""

    name: str
    of: fx.Node
    wide: Wide
    targets: fx.Node | None = None
    ignore_index: int | None = None
    reduction: str = "none"
    class_weights: fx.Node | None = None


@dataclass
class Forms:
    """`readers` use scores in other ways, as a graph's output does."""

    wides: dict[fx.Node, Wide]
    learning: Collection[fx.Node]
    results: dict[fx.Node, Result] = field(default_factory=dict)
    readers: list[fx.Node] = field(default_factory=list)
    writers: list[fx.Node] = field(default_factory=list)

    @classmethod
    def after(cls, matmul: fx.Node, learning: Collection[fx.Node]) -> "Forms":
        """`learning` are the nodes that run in grad mode. Raises `Unfollowed`."""
        learns = value_of(matmul).requires_grad and matmul in learning
        forms = cls({matmul: Wide(learns=learns)}, learning)
        node, storages = matmul, storages_of(matmul)
        while (node := node.next).op != "root":
            given = [x for x in node.all_input_nodes if x in forms.wides]
            if given and not _reads_only_sizes(node):
                forms._visit(node, given)
            if node in forms.wides:
                storages |= storages_of(node)
            if node not in forms.writers and written_by(node) & storages:
                raise Unfollowed(f"`{name_of(node) or node.name}` may write to the logits")
        if forms.writers and forms.readers:
            raise Unfollowed("the logits are scaled in place, and used in other ways too")
        return forms

    def _visit(self, node: fx.Node, given: list[fx.Node]) -> None:
        found = self._followed(node, name_of(node)) if node.args else None
        if isinstance(found, Wide):
            self.wides[node] = self._in_mode_of(node, found)
        elif found:
            self.results[node] = found._replace(wide=self._in_mode_of(node, found.wide))
        elif all(self.wides[x].kind is Kind.SCORES for x in given):
            self.readers.append(node)
        else:
            use = "are returned" if node.op == "output" else f"go to `{name_of(node) or node.name}`"
            raise Unfollowed(f"the probabilities of all classes {use}")

    def _in_mode_of(self, node: fx.Node, wide: Wide) -> Wide:
        learns = wide.learns and node in self.learning and name_of(node) != "detach"
        return replace(wide, learns=learns)

    def _followed(self, node: fx.Node, name: str) -> Wide | Result | None:
        source: Any = node.args[0]
        value = tensor_of(node)
        if value is None or value.dtype not in FLOATS or value.device.type != "npu":
            return None
        if name in _DIVIDING | _MULTIPLYING | {"sub", "subtract"}:
            return self._binary(node, name) if len(node.args) == 2 and not node.kwargs else None
        if not isinstance(source, fx.Node) or source not in self.wides:
            return None
        wide, before = self.wides[source], value_of(source)
        if name in ("cross_entropy", "nll_loss"):
            return self._loss(node, name, source)
        if name in _COPIES:
            return wide
        if wide.is_turned:
            return None
        keeps_classes = are_same(value.shape[-1:], before.shape[-1:])
        if name in _RESHAPES:
            return wide if keeps_classes and value.dtype == before.dtype else None
        if name == "getitem":
            index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
            are_plain = all(isinstance(x, slice | int | type(...)) or x is None for x in index)
            is_rows = (
                are_plain and keeps_classes and are_same(value.stride()[-1:], before.stride()[-1:])
            )
            return replace(wide, slices=(*wide.slices, node)) if is_rows else None
        if name in ("transpose", "permute"):
            is_swap = value.dim() == 3 and are_same(value.stride(), before.mT.stride())
            return (
                replace(wide, is_turned=True)
                if is_swap and are_same(value.shape, before.mT.shape)
                else None
            )
        return self._unary(node, name, source)

    def _unary(self, node: fx.Node, name: str, source: fx.Node) -> Wide | Result | None:
        wide = self.wides[source]
        kind = wide.kind if wide.sign == 1 else None
        if name == "neg" and wide.kind is not Kind.SCORES:
            return replace(wide, sign=-wide.sign)
        if name == "exp" and kind is Kind.LOG_PROBS:
            return replace(wide, kind=Kind.PROBS)
        if name == "tanh" and kind is Kind.SCORES and not wide.per_token:
            capped = wide.scaling.capped()
            return capped and replace(wide, scaling=capped)
        is_along = name == "take_along_dim"
        axis = argument(node, 1 + is_along, "dim")
        if isinstance(axis, list | tuple) and len(axis) == 1:
            (axis,) = axis
        if axis not in (-1, value_of(source).dim() - 1):
            return None
        if name in ("log_softmax", "softmax") and kind is Kind.SCORES:
            return replace(wide, kind=Kind.PROBS if name == "softmax" else Kind.LOG_PROBS)
        if name == "logsumexp" and kind is Kind.SCORES:
            return Result(name, source, wide)
        if name == "sum" and wide.kind in (Kind.PROBS_TIMES_SCORES, Kind.PROBS_TIMES_LOG_PROBS):
            return Result(name, source, wide)
        if name in ("gather", "take_along_dim") and wide.kind in (
            Kind.SCORES,
            Kind.LOG_PROBS,
            Kind.PROBS,
        ):
            index = argument(node, 1, "indices") if is_along else argument(node, 2, "index")
            is_one_each = are_same(value_of(index).shape, (*value_of(source).shape[:-1], 1))
            return Result("pick", source, wide, index) if is_one_each else None
        return None

    def _binary(self, node: fx.Node, name: str) -> Wide | None:
        first: Any
        first, second = node.args
        if name in _MULTIPLYING and name not in ("imul", "mul_") and first not in self.wides:
            first, second = second, first
        if first not in self.wides or not are_same(value_of(node).shape, value_of(first).shape):
            return None
        wide = self.wides[first]
        if wide.is_turned:
            return None
        if name in ("sub", "subtract"):
            total = self.results.get(second)  # type: ignore[arg-type]
            is_own = (
                total
                and total.name == "logsumexp"
                and self._in_mode_of(node, total.wide) == self._in_mode_of(node, wide)
            )
            is_column = is_own and are_same(
                value_of(second).shape, (*value_of(first).shape[:-1], 1)
            )
            return replace(wide, kind=Kind.LOG_PROBS) if is_column else None
        if second in self.wides:
            return self._product(node, name, first, second) if name in ("mul", "multiply") else None
        scaled = self._scaled(wide, first, second, name in _DIVIDING)
        if scaled and written_by(node):
            aliases = [x for x in self.wides if storages_of(x) == storages_of(first)]
            if any(self.wides[x] != wide for x in aliases) or (
                wide.learns and node not in self.learning
            ):
                return None
            self.wides.update(dict.fromkeys(aliases, scaled))
            self.writers.append(node)
        return scaled

    def _product(self, node: fx.Node, name: str, first: Any, second: Any) -> Wide | None:
        one, other = (self._in_mode_of(node, self.wides[x]) for x in (first, second))
        kind = {
            frozenset((Kind.PROBS, Kind.SCORES)): Kind.PROBS_TIMES_SCORES,
            frozenset((Kind.PROBS, Kind.LOG_PROBS)): Kind.PROBS_TIMES_LOG_PROBS,
        }.get(frozenset((one.kind, other.kind)))
        is_aligned = one.goes_with(other) and are_same(
            value_of(first).shape, value_of(second).shape
        )
        return replace(one, kind=kind, sign=one.sign * other.sign) if kind and is_aligned else None

    def _scaled(self, wide: Wide, scaled: fx.Node, by: Any, divides: bool) -> Wide | None:
        if wide.kind is not Kind.SCORES:
            return None
        if not isinstance(by, fx.Node):
            scaling = wide.scaling.times(by, divides)
            return scaling and replace(wide, scaling=scaling)
        value = value_of(by)
        if isinstance(value, torch.Tensor):
            if not are_same(value.shape[-1:], (1,)[: value.dim()]):
                return None
            if value.requires_grad and wide.learns:
                raise Unfollowed("what scales the logits needs a gradient")
        return replace(wide, per_token=(*wide.per_token, PerToken(by, divides, scaled)))

    def _loss(self, node: fx.Node, name: str, source: fx.Node) -> Result | None:
        wide, targets = self.wides[source], argument(node, 1, "target")
        wanted = Kind.SCORES if name == "cross_entropy" else Kind.LOG_PROBS
        if (
            wide.kind is not wanted
            or wide.sign != 1
            or value_of(source).dim() != 2 + wide.is_turned
        ):
            return None
        if value_of(targets).is_floating_point():
            raise Unfollowed("the targets are probabilities")
        if argument(node, 7, "label_smoothing"):
            raise Unfollowed("the loss has label smoothing")
        if argument(node, 3, "size_average") is not None or argument(node, 5, "reduce") is not None:
            raise Unfollowed("the loss has `size_average` or `reduce`")
        ignored, reduction = (
            argument(node, 4, "ignore_index", -100),
            argument(node, 6, "reduction", "mean"),
        )
        if not isinstance(ignored, int):
            raise Unfollowed("its ignore_index changes from call to call")
        return Result(
            "loss", source, wide, targets, ignored, reduction, argument(node, 2, "weight")
        )


def _reads_only_sizes(node: fx.Node) -> bool:
    leaves = value_of(node)
    return isinstance(leaves, int | torch.SymInt | torch.Size) and name_of(node) in (
        "size",
        "getattr",
        "numel",
        "dim",
    )
