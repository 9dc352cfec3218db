"""What generated code calls, at each run, to make a tensor's memory say what its values are."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from torch_npu_inductor.compat.dispatcher import negated_view
from torch_npu_inductor.device.formats import in_plain_format, written_back

__all__ = ["in_plain_format", "vector_in_plain_format", "with_signs_resolved", "written_back"]

ALIAS = "npu_arguments"
IMPORT = f"import {__name__} as {ALIAS}"

Call = Callable[[list[Any]], Any]


def vector_in_plain_format(tensor: Tensor) -> Tensor:
    """`in_plain_format` for biases and the like, which are many, and come back at every call.

    A storage keeps its format, since torch_npu casts into a new one. So it is asked only once.
    """
    notes = vars(tensor.untyped_storage())
    if "npu_inductor_is_plain" in notes:
        return tensor
    plain = in_plain_format(tensor)
    if plain is tensor:
        notes["npu_inductor_is_plain"] = True
    return plain


def with_signs_resolved(call: Call, is_written: Mapping[int, bool]) -> Call:
    """`call`, which gets a copy of each argument at these places that is lazy in its sign."""

    def resolve_and_call(arguments: list[Any]) -> Any:
        written = []
        for index in is_written:
            if arguments[index].is_neg() or arguments[index].is_conj():
                given, arguments[index] = arguments[index], _resolved(arguments[index])
                written += [(given, arguments[index])] * is_written[index]
        results = call(arguments)
        for given, resolved in written:
            given.copy_(resolved)
        return results

    return resolve_and_call


def _resolved(lazy: Tensor) -> Tensor:
    """With the same strides and offset, which generated code has built in."""
    stored = lazy.conj() if lazy.is_conj() else lazy
    stored = in_plain_format(negated_view(stored) if lazy.is_neg() else stored)
    whole = stored.as_strided((stored.untyped_storage().nbytes() // stored.itemsize,), (1,), 0)
    whole = whole.conj_physical() if lazy.is_conj() else whole
    whole = whole.neg() if lazy.is_neg() else whole
    return whole.as_strided(lazy.shape, lazy.stride(), lazy.storage_offset())
