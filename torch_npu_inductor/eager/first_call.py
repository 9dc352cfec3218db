"""What Python does for a form: it serves a signature's first call, and answers for the rest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_templates.graph.fusion import Fusion
from catlass_templates.problem import Format, Role
from torch_npu_inductor.compat.dispatcher import schema_of
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.device.formats import format_of
from torch_npu_inductor.eager import calls
from torch_npu_inductor.eager.forms import (
    DOUBLE_BACKWARD,
    Form,
    as_product,
    backward_products,
    double_backward,
)
from torch_npu_inductor.eager.layers import as_rows
from torch_npu_inductor.eager.winners import Winner, Winners
from torch_npu_inductor.ops import gated_experts, operators
from torch_npu_inductor.ops.operator import by_name
from torch_npu_inductor.toolchain import dispatch

aten = torch.ops.aten
Arguments = tuple[Any, ...]
_COPY_LAUNCH_US = 2.0


class FirstCall:
    """Its methods return the call's result, or None to leave the call to the vendor.

    A call that is made of others takes those from `ours`. The vendor's parts do not pass through
    the dispatcher either, where a program's own kernels would see them.
    """

    def __init__(self, form: Form, winners: Winners, ours: Mapping[Any, Any], keys: Any) -> None:
        self.after_vendor: Callable[[], None] = lambda: None
        self._form, self._winners, self._native = form, winners, dispatch.overrides()
        self._ours, self._keys = ours, keys
        self._is_final = True

    def serve(self, args: Arguments, kwargs: dict[str, Any]) -> Any:
        target, writes = self._form.target, self._form.writes
        out = kwargs.pop("out") if writes == "out" else None
        if self._form.describe:
            return self._layer(args, kwargs)
        if self._form.gates_experts:
            return self._gated_experts(args, kwargs)
        if target is aten.matmul_backward.default:
            return self._backward(*args)
        if target is DOUBLE_BACKWARD:
            parts = self._part(aten.matmul.default), self._part(aten.matmul_backward.default)
            return double_backward(*parts, *args) if all(parts) and args[2] is not None else None
        if target is aten.matmul.default:
            return self._matmul(args[0], args[1], out)
        return self._direct(target, args, kwargs, args[0] if writes == "self" else out)

    def _direct(
        self,
        target: Any,
        args: Arguments,
        kwargs: dict[str, Any],
        result: Tensor | None,
        shape: tuple[int, ...] | None = None,
    ) -> Any:
        """The kernel writes to `result` or to a new tensor, which has `shape` if that is given."""
        reading = self._read(target, args, kwargs)
        if reading is None:
            return self.to_vendor()
        like, device = reading.like, reading.call.a.device
        shape, out = like.shape if shape is None else shape, None
        if result is not None:
            if result.shape != shape and not result.numel() and self._form.writes != "self":
                self._is_final = False  # The next such call needs resizing too.
                result.resize_(shape)
            fits = (result.shape, result.dtype, result.device) == (shape, like.dtype, device)
            is_reshaped = shape != like.shape or reading.call.folds_rows
            is_plain = result.is_contiguous() and format_of(result) is Format.ND
            if not fits or (is_reshaped and not is_plain):
                return self.to_vendor()
            out = result.view(like.shape) if is_reshaped else result
        found = calls.winner_of(reading, out, self._winners)
        if found is None or not self._is_ours(found[1]):
            return self.to_vendor()
        given, new, place = [*reading.tensors], [], len(reading.tensors)
        if result is None:
            new.append(result := torch.empty(shape, dtype=like.dtype, device=device))
        elif self._form.writes == "self" and given[0] is result:
            place = 0
        else:
            given.append(result)
        out = calls.as_kernels_see(reading, result.view(like.shape) if out is None else out)
        outputs = [calls.Argument(place, out)]
        in_order = Fusion.of(found[0]).in_order([calls.arguments_of(reading.call)], (), outputs)
        self._is_final &= not reading.has_copies
        if not self._launch(*found, in_order, given, new):
            return None
        return [result] if reading.operator.returns_list else result

    def _layer(self, args: Arguments, kwargs: dict[str, Any]) -> Any:
        given: list[Tensor] = []

        def numbered(tensor: Tensor) -> calls.Argument:
            given.append(tensor)
            return calls.Argument(len(given) - 1, tensor)

        assert self._form.describe
        args_, kwargs = calls.each_tensor(numbered, args, kwargs)
        layer = self._form.describe(*args_, **kwargs)
        if layer.is_overridden():  # That may end at any time, so it is not remembered.
            return None
        declared = layer.declared()
        winner = declared and self._winners.find(declared.fusion, layer.x.tensor.device)
        if not (declared and winner and self._is_ours(winner)):
            return self.to_vendor()
        (fusion, operands, inputs), x = declared, layer.x.tensor
        in_rows = (x for role, x in operands[0].items() if role in (Role.A, Role.RESIDUAL))
        for place, rows in (*in_rows, *inputs):
            self._is_final &= rows.data_ptr() == given[place].data_ptr()
            given[place] = rows
        widths = [fusion.shape_of(store)[1] for store in fusion.stores]
        widths += [x.shape[-1]] * fusion.stores_sum
        new = [x.new_empty((*x.shape[:-1], n)) for n in widths]
        outputs = [calls.Argument(len(given) + i, as_rows(each)) for i, each in enumerate(new)]
        if not self._launch(fusion, winner, fusion.in_order(operands, inputs, outputs), given, new):
            return None
        return new if str(schema_of(self._form.overload)).endswith("[]") else new[0]

    def _gated_experts(self, args: Arguments, kwargs: dict[str, Any]) -> Any:
        target, operator = self._form.target, gated_experts.GatedExperts(operators())
        given, *numbered = calls.as_operands(args, kwargs)
        call, fusion = operator.read(by_name(target, *numbered))
        if isinstance(fusion, str):
            self._winners.leave_to_vendor(operator.untuned(call, fusion))
            return self.to_vendor()
        if not self._is_ours(winner := self._winners.find(fusion, call.a.device)):
            return self.to_vendor()
        values, scales = written = gated_experts.empty_results(fusion, given[0])
        new = [values, scales.squeeze(1) if scales.dim() == 2 else scales]
        # vllm-ascend's also returns an offset, which no kernel writes.
        new += [scales.new_empty(())] * (len(schema_of(target).returns) - len(new))
        outputs = [calls.Argument(len(given) + i, each) for i, each in enumerate(written)]
        in_order = fusion.in_order([calls.arguments_of(call)], (), outputs)
        return tuple(new) if self._launch(fusion, winner, in_order, given, new) else None

    def _launch(self, *arguments: Any) -> bool:
        packed, is_queued = calls.launch(*arguments)
        if self._is_final:  # A refusal that has been reported need not come back here.
            self._native.answer(packed, is_queued)
        return is_queued

    def _matmul(self, a: Tensor, b: Tensor, out: Tensor | None) -> Any:
        product = as_product(a, b) if _can_be_viewed(a, b) else None
        if product is None:
            return self.to_vendor()
        target, *factors, shape = product
        if (product.a.data_ptr(), product.b.data_ptr()) == (a.data_ptr(), b.data_ptr()):
            return self._direct(target, tuple(factors), {}, out, shape)
        multiply = self._part(target) if out is None else None
        if not (multiply and (self._native.was_answered() or self._has_kernel(a, b))):
            return self.to_vendor()
        self._through_python()
        return multiply(*factors).view(shape)

    def _backward(self, grad: Tensor | None, a: Tensor, b: Tensor, wanted: list[bool]) -> Any:
        multiply = self._part(aten.matmul.default)
        if grad is None or not (multiply and _can_be_viewed(a, b)):
            return self.to_vendor()
        parts = backward_products(grad, a, b, wanted)
        if not self._native.was_answered():
            have_kernels = [self._has_kernel(*part[:2]) for part in parts if part]
            if not any(have_kernels):
                return self.to_vendor()
        self._through_python()
        return tuple(
            part and multiply(*part[:2]).sum_to_size(part[2]).view(x.shape)
            for part, x in zip(parts, (a, b), strict=True)
        )

    def _part(self, overload: Any) -> Any:
        """Our kernel for it as a function, or None if we do not serve it."""
        kernel = self._ours.get(overload)
        return kernel and functools.partial(kernel.call_boxed, self._keys)

    def _has_kernel(self, a: Tensor, b: Tensor) -> bool:
        product = as_product(a, b)
        reading = product and self._read(product.target, (product.a, product.b), {})
        found = calls.winner_of(reading, None, self._winners) if reading else None
        if product is None or found is None:
            return False
        # The vendor too makes its operands contiguous, but it broadcasts them without a copy.
        pairs = (product.a, a), (product.b, b)
        grown = [x for x, y in pairs if x.numel() > y.numel() and x.data_ptr() != y.data_ptr()]
        return self._is_ours(found[1], copied=grown)

    def _read(self, target: Any, args: Arguments, kwargs: dict[str, Any]) -> calls.Reading | None:
        try:
            return calls.read(target, args, kwargs)
        except calls.Unreadable as error:
            reason = f"its result's shape is not known: {error}"

        def report() -> None:
            operator, call, _ = calls.read_call(target, args, kwargs)
            self._winners.leave_to_vendor(operator.untuned(call, call.why_no_problem() or reason))

        self.after_vendor = report
        return None

    def _is_ours(self, winner: Winner, copied: Sequence[Tensor] = ()) -> bool:
        """`copied` are what a kernel of ours needs copies of, and the vendor's does not."""
        self._is_final &= winner.is_final
        if winner.kernel and copied and not _pays_for_copies(winner, copied):
            self._winners.overrule(winner, "the winner gains less than it costs to copy for it")
            return False
        return winner.kernel is not None

    def to_vendor(self) -> Any:
        if self._is_final:
            self._native.answer(None, False)

    def _through_python(self) -> None:
        if self._is_final:
            self._native.answer(None, True)


def _can_be_viewed(a: Tensor, b: Tensor) -> bool:
    """torch_npu answers a change of axes in a private format with a copy."""
    is_whole = b.dim() == 2 or (a.dim() == b.dim() == 3 and a.shape[0] in (1, b.shape[0]))
    return (format_of(a) is Format.ND or a.dim() == 2) and (is_whole or format_of(b) is Format.ND)


def _pays_for_copies(winner: Winner, copied: Sequence[Tensor]) -> bool:
    ours, vendors = winner.result.time_us, winner.result.aten_time_us
    if not winner.vendor_may_win or ours is None or vendors is None:
        return not winner.vendor_may_win
    bytes_per_us = DeviceManager(copied[0].device).chip.hbm_gb_s * 1e3
    return ours + sum(_COPY_LAUNCH_US + 2 * x.nbytes / bytes_per_us for x in copied) < vendors
