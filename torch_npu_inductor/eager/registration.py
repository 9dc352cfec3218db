"""Puts each form's kernel into torch's dispatcher, where it gives way to a program's own."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from _torch_npu_inductor_hook import after_import
from torch_npu_inductor.compat import dispatcher, npu, overrides
from torch_npu_inductor.eager.first_call import FirstCall
from torch_npu_inductor.eager.forms import Form, forms, of_gated_experts
from torch_npu_inductor.eager.winners import Winners
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.ops import gated_experts
from torch_npu_inductor.toolchain import dispatch

_lock = threading.RLock()
_left_in_place: list[contextlib.ExitStack] = []


class Table:
    """`ours` has our own kernel for each overload that we serve, whatever is registered over it."""

    def __init__(self, winners: Winners, undo: contextlib.ExitStack) -> None:
        self.winners, self.ours, self._undo = winners, dict[Any, Any](), undo
        self._places: list[_Place] = []
        self._own: set[Any] = set()
        self._allowed_hf32 = npu.matmul_settings.allow_hf32
        overrides.after_each_option(self._forget_if_precision_changed, undo)

    def add_vendors(self) -> None:
        dispatch.launches()  # If it cannot be built, that is an error now.
        for form in *forms(), *of_gated_experts("npu", gated_experts.NAME):
            self._add(form)
        if not self._add_vllm_ascends():
            this = weakref.ref(self)
            after_import(
                "vllm_ascend.vllm_ascend_C", lambda: (x := this()) and x._add_vllm_ascends()
            )

    def _add_vllm_ascends(self) -> bool:
        found = of_gated_experts("_C_ascend", gated_experts.OF_VLLM_ASCEND)
        with _lock:
            for form in () if self._places[0].has_left else found:
                self._add(form)
        return bool(found)

    def add_own(self, overload: Any, describe: Callable[..., Any]) -> bool:
        """Whether that is news."""
        with _lock:
            if overload in self._own:
                return False
            if not self._own:  # A program may override an operator that they stand for.
                overrides.after_each_registration(self.forget_answers, self._undo)
            self._own.add(overload)
            try:
                dispatch.launches()
                self._add(Form(overload, overload, describe=describe))
            except (SetupError, CompileError) as error:
                warnings.warn(f"{overload.name()} runs unfused. {error}", stacklevel=1)
                return False
            return True

    def forget_answers(self) -> None:
        for place in self._places:
            place.forget_answers()

    def _add(self, form: Form) -> None:
        self._places.append(place := _Place(form, self))
        self._undo.callback(place.leave)

    def _forget_if_precision_changed(self) -> None:
        if self._allowed_hf32 != npu.matmul_settings.allow_hf32:
            self._allowed_hf32 = not self._allowed_hf32
            self.forget_answers()


class _Place:
    """The dispatcher calls an operator's latest kernel. So a program's later ones hide ours.

    Over an earlier one we only pass calls on, and start to serve once it has been removed.
    """

    def __init__(self, form: Form, table: Table) -> None:
        self._form, self._table, self._undo = form, table, contextlib.ExitStack()
        self._override: Any = None
        self.has_left = False
        self._stand_ins: list[Any] = []  # One may remove itself, and must outlive its own call.
        self._register()

    def forget_answers(self) -> None:
        if self._override:
            dispatch.overrides().forget(self._override)

    def leave(self) -> None:
        with _lock:
            self.has_left = True
            self.forget_answers()
            if self._override and overrides.kernels_of_program(self._form.overload):
                _left_in_place.append(self._undo)  # That kernel may pass its calls on to ours.
            else:
                self._undo.close()

    def _register(self) -> None:
        overload, native = self._form.overload, dispatch.overrides()
        beneath = _latest_kernel(overload)
        if theirs := overrides.kernels_of_program(overload):
            overrides.override(overload, self._passing_on(beneath, theirs), self._undo)
            self._stand_ins.append(_latest_kernel(overload))
            return
        self._override = native.new_override(*overload.name().partition(".")[::2])
        overrides.override(overload, self._serving(beneath), self._undo)
        native.register(self._override)
        self._undo.callback(native.unregister, self._override)
        self._table.ours[overload] = _latest_kernel(overload)

    def _serving(self, vendor: Any) -> Any:
        @dispatcher.hidden_from_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            first = FirstCall(self._form, self._table.winners, self._table.ours, keys)
            with dispatcher.no_torch_function():
                # Autocast has had its turn at this call, and the vendor's parts never meet it.
                with overrides.no_autocast():
                    result = first.to_vendor() if self.has_left else first.serve(args, dict(kwargs))
                if result is None:
                    result = vendor.call_boxed(keys, *args, **kwargs)
                    first.after_vendor()
                return result

        return kernel

    def _passing_on(self, beneath: Any, theirs: list[str]) -> Any:
        overload, registered = self._form.overload, len(self._stand_ins) + 1

        @dispatcher.hidden_from_dynamo
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return beneath.call_boxed(keys, *args, **kwargs)
            except RuntimeError:  # As a kernel that has been removed raises.
                if overrides.kernels_of_program(overload)[-len(theirs) :] == theirs:
                    raise
            with _lock:
                if not (self.has_left or self._override) and len(self._stand_ins) == registered:
                    self._undo.close()
                    self._register()
                    self._table.forget_answers()
            return _latest_kernel(overload).call_boxed(keys, *args, **kwargs)

        return kernel


def _latest_kernel(overload: Any) -> Any:
    return torch.library.get_kernel(overload, "PrivateUse1")
