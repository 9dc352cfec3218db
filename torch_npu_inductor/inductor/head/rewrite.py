"""Puts the head's operator into a graph, in the place of all that was followed.

The old nodes stay, for their sizes. Nothing reads their values, so they are never computed.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from torch_npu_inductor.compat.dynamo import SET_GRAD_MODE
from torch_npu_inductor.inductor.as_eager.nodes import value_of
from torch_npu_inductor.inductor.head.calls import (
    is_random,
    name_of,
    storages_of,
    tensor_of,
    written_by,
)
from torch_npu_inductor.inductor.head.forms import Forms, Kind, Result, Unfollowed
from torch_npu_inductor.inductor.head.matmuls import Matmul
from torch_npu_inductor.inductor.head.new_nodes import emitting
from torch_npu_inductor.loss import head
from torch_npu_inductor.loss.head import HEAD, Options, Scored
from torch_npu_inductor.loss.log_probs import cross_entropy

Proxies = Callable[[Any], Any]


class Rewrite:
    """Making one raises `Unfollowed`, and changes nothing."""

    def __init__(self, matmul: Matmul, forms: Forms) -> None:
        self._matmul, self._forms = matmul, forms
        results = forms.results.values()
        if len({(x.wide.scaling, x.wide.per_token) for x in results}) > 1:
            raise Unfollowed("the logits are scaled in more than one way")
        picks = [x for x in results if x.targets]
        if len({(x.targets, x.wide.slices, x.ignore_index) for x in picks}) > 1:
            raise Unfollowed("the logits have more than one set of targets")
        self._pick = picks[0] if picks else None
        self.wide = next(iter(results)).wide
        self._place = min([*forms.results, *forms.readers])
        self._hoisted = self._needed_early()
        self._check_writes()

    def apply(self, detaches_logits: bool) -> Scored:
        """With `detaches_logits`, the graph's output is left to the caller."""
        forms, place = self._forms, self._place
        for node in self._hoisted:
            place.prepend(node)
        learns, in_mode = forms.wides[self._matmul.node].learns, place in forms.learning
        with emitting(place) as proxy:
            if learns != in_mode:
                place.graph.call_function(SET_GRAD_MODE, (learns,))
            scored = self._head(proxy, detaches_logits)
            if forms.readers and not detaches_logits:
                self._feed_readers(proxy, scored.logits.view(proxy(self._matmul.node).size()))
            if learns != in_mode:
                place.graph.call_function(SET_GRAD_MODE, (in_mode,))
        for node, result in forms.results.items():
            users = [user for user in node.users if user not in forms.wides]
            with emitting(node.next) as proxy:
                value = self._value(proxy, scored, result).to(value_of(node).dtype)
                value = value if result.wide.learns else value.detach()
                value = value.reshape(proxy(node).size()).clone()
            for user in users:
                user.replace_input_with(node, value.node)
        return scored

    def _needed_early(self) -> list[fx.Node]:
        """What the head needs that comes after its place: targets are often shifted last."""
        pick, late = self._pick, set[fx.Node]()
        waiting = [x for each in self.wide.per_token for x in (each.node, each.scaled)]
        waiting += [pick.targets, *pick.wide.slices] if pick and pick.targets else []
        read = (x for reader in self._forms.readers for x in reader.all_input_nodes)
        waiting += filter(self._forms.wides.__contains__, read)
        while waiting:
            node = waiting.pop()
            if node < self._place or node in late:
                continue
            value = tensor_of(node)
            is_light = node in self._forms.wides or value is None or not value.is_floating_point()
            is_own = node in self._forms.results or node in self._forms.readers
            if is_own or not is_light or is_random(node) or written_by(node):
                raise Unfollowed("the logits are used before their targets or scales can be known")
            late.add(node)
            waiting += node.all_input_nodes
        return sorted(late)

    def _check_writes(self) -> None:
        matmul, forms = self._matmul, self._forms
        scales = [each.node for each in self.wide.per_token]
        early = storages_of(matmul.hidden, matmul.weight, matmul.bias, scales)
        late = storages_of(
            scales, self._pick and self._pick.targets, [x.all_input_nodes for x in self._hoisted]
        )
        spans = (matmul.node, self._place, early), (self._place, max(forms.results), late)
        for first, last, kept in spans:
            for node in _between(first, last):
                changes_mode = "inference_mode" in str(node.target) or "stream" in str(node.target)
                if changes_mode or (node not in forms.writers and written_by(node) & kept):
                    raise Unfollowed(
                        f"`{name_of(node) or node.name}` comes between the matmul and its loss"
                    )

    def _head(self, proxy: Proxies, detaches_logits: bool) -> Scored:
        matmul, wide, pick = self._matmul, self.wide, self._pick
        dtype = value_of(matmul.node).dtype
        hidden = proxy(matmul.hidden).flatten(0, -2).to(dtype)
        weight = (proxy(matmul.weight) if matmul.is_linear else proxy(matmul.weight).t()).to(dtype)
        bias = matmul.bias and proxy(matmul.bias).to(dtype)
        targets = hidden.new_zeros(hidden.size(0), dtype=torch.int64)
        if pick:
            targets = self._spread(proxy, proxy(pick.targets).long(), pick.wide.slices, targets)
        factors: Any = None
        if wide.scaling.factor != 1 or wide.per_token:
            factors = hidden.new_full([hidden.size(0)], wide.scaling.factor, dtype=torch.float32)
        for node, divides, scaled in wide.per_token:
            ones = torch.ones_like(proxy(scaled).narrow(-1, 0, 1), dtype=torch.float32)
            own = (ones / proxy(node) if divides else ones * proxy(node)).float().detach()
            slices = self._forms.wides[scaled].slices
            factors = factors * self._spread(proxy, own, slices, torch.ones_like(factors))
        options = Options(
            *(wide.scaling.cap_scale, pick and pick.ignore_index, head.budget()),
            returns_logits=bool(self._forms.readers),
            detaches_logits=detaches_logits,
        )
        outputs = HEAD(hidden, weight, bias, targets, factors, *options)
        return Scored._make(outputs[i] for i in range(len(Scored._fields)))

    def _rows(self, proxy: Proxies, of_all: Any, slices: Iterable[fx.Node]) -> Any:
        """The values that `slices` leave of one for each of the head's tokens."""
        for node in slices:
            before = proxy(node.all_input_nodes[0]).narrow(-1, 0, 1)
            index = fx.map_arg(node.args[1], proxy)
            of_all = of_all.reshape(before.size())[index]
        return of_all.reshape(-1)

    def _spread(self, proxy: Proxies, values: Any, slices: Collection[fx.Node], others: Any) -> Any:
        """The reverse. Tokens that `slices` leave out have their value in `others`."""
        if not slices:
            return values.reshape(-1)
        numbers = torch.ones_like(others, dtype=torch.int64).cumsum(0) - 1
        return others.scatter(0, self._rows(proxy, numbers, slices), values.reshape(-1))

    def _value(self, proxy: Proxies, scored: Scored, result: Result) -> Any:
        def of_rows(values: Any) -> Any:
            return self._rows(proxy, values, result.wide.slices)

        if result.name == "loss":
            assert result.ignore_index is not None
            log_probs, targets = of_rows(scored.log_probs), proxy(result.targets).reshape(-1)
            weights = proxy(result.class_weights)
            return cross_entropy(log_probs, targets, result.ignore_index, result.reduction, weights)
        if result.name == "logsumexp":
            return of_rows(scored.logsumexp)
        value = of_rows(scored.log_probs if result.name == "pick" else -scored.entropy)
        if result.wide.kind in (Kind.SCORES, Kind.PROBS_TIMES_SCORES):
            value = value + of_rows(scored.logsumexp)
        value = value.exp() if result.wide.kind is Kind.PROBS else value
        return value if result.wide.sign == 1 else -value

    def _feed_readers(self, proxy: Proxies, logits: Any) -> None:
        """They get copies of the nodes that they read, which start from the head's logits."""
        copies, wides = {self._matmul.node: logits.node}, self._forms.wides

        def copy_of(node: fx.Node) -> fx.Node:
            if node in wides and node not in copies:
                copy = node.graph.node_copy(node, copy_of)
                copies[node] = copy if wides[node].learns else proxy(copy).detach().node
            return copies.get(node, node)

        for reader in self._forms.readers:
            for node in filter(wides.__contains__, reader.all_input_nodes):
                reader.replace_input_with(node, copy_of(node))


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first < last:
        yield first
        first = first.next
