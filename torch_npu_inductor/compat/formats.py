"""torch_npu's private names for storage formats, and the real tensors behind fake ones."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch_npu
from torch._subclasses import FakeTensor

whole_tensor = torch_npu._C._tensor_construct_from_storage
acl_format_of = torch.ops.npu.get_npu_format.default._op  # Generated code asks at every call.


@contextlib.contextmanager
def internal_formats_allowed() -> Iterator[None]:
    before = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")
    torch_npu.npu.config.allow_internal_format = True
    try:
        yield
    finally:
        torch_npu.npu.config.allow_internal_format = before == b"enable"


def real_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor | None]:
    """For each value, a real `npu` tensor on the storage that it is or was traced from, or None."""
    storages: dict[Any, dict[int, torch.UntypedStorage]] = {}
    for value in values:
        if not isinstance(value, torch.Tensor) or value.device.type != "npu":
            yield None
        elif isinstance(value, FakeTensor):
            if value.fake_mode not in storages:
                storages[value.fake_mode] = dict(_traced_storages(value.fake_mode))
            real = storages[value.fake_mode].get(value.untyped_storage()._cdata)
            yield None if real is None else whole_tensor(real)
        else:
            yield value if type(value) in (torch.Tensor, torch.nn.Parameter) else None


def _traced_storages(fake_mode: Any) -> Iterator[tuple[int, torch.UntypedStorage]]:
    converter = fake_mode.fake_tensor_converter.meta_converter
    for real, number in list(converter.describer.lookup_storage.items()):
        fake = converter.storage_memo.get(number)
        if fake is not None and real.device.type == "npu":
            yield fake._cdata, real
