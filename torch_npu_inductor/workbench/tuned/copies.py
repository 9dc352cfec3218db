"""Copies of a call's tensors. They have its values, strides and alignment, and overlap as it does.

Tensors that overlap share a region of memory, which has a guard band at each end. Regions reach a
worker as files.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from catlass_templates.tiling import round_up
from torch_npu_inductor.device import formats
from torch_npu_inductor.workbench.parameters import Parameter, Signature
from torch_npu_inductor.workbench.tensors import memory_of

POISON = 0xFF  # All ones are NaN in each float type.
_GUARD_BYTES = 16384
_ALIGNMENT = 512

Regions = list[Tensor]


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in its region. One in FRACTAL_NZ lies there in ND."""

    region: int
    first_byte: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def values_in(self, regions: Regions) -> Tensor:
        first = self.first_byte // self.dtype.itemsize
        return regions[self.region].view(self.dtype).as_strided(self.shape, self.strides, first)

    def bytes_in(self, regions: Regions) -> Tensor:
        """With one more axis, for the bytes of an element."""
        size = self.dtype.itemsize
        strides = *(stride * size for stride in self.strides), 1
        return regions[self.region].as_strided((*self.shape, size), strides, self.first_byte)


@dataclass(frozen=True)
class Layout:
    """A call without its tensors' values. `places` and `scalars` go by the parameter's position."""

    signature: Signature
    places: dict[int, Place]
    scalars: dict[int, Any]
    outputs: tuple[int, ...]
    """The pure outputs, but for any whose memory is also another argument's."""

    @property
    def written(self) -> dict[int, Place]:
        return {n: x for n, x in self.places.items() if self.signature.parameters[n].is_written}

    def fill_outputs(self, regions: Regions, byte: int) -> None:
        for number in self.outputs:
            self.places[number].bytes_in(regions).fill_(byte)


def downloaded(
    signature: Signature, arguments: Sequence[Any], outputs: Collection[int]
) -> tuple[Layout, Regions]:
    """The call's layout, and its regions on the host, with the pure `outputs` poisoned."""
    given = dict(enumerate(zip(arguments, signature.parameters, strict=True)))
    memories = {n: memory_of(*pair) for n, pair in given.items() if isinstance(pair[0], Tensor)}
    groups: list[list[int]] = []
    end = 0
    for number in sorted(memories, key=lambda number: memories[number].address):
        memory = memories[number]
        if memory.address >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, memory.address + memory.bytes)
    places, regions = {}, Regions()
    for group in groups:
        start = memories[group[0]].address // _ALIGNMENT * _ALIGNMENT - _GUARD_BYTES
        end = max(memories[number].address + memories[number].bytes for number in group)
        size = round_up(end - start, _ALIGNMENT) + _GUARD_BYTES
        regions.append(torch.full((size,), POISON, dtype=torch.uint8, device="cpu"))
        for number in group:
            parameter, tensor, address, span = memories[number]
            geometry = tensor.dtype, tuple(tensor.shape), tensor.stride()
            place = places[number] = Place(len(regions) - 1, address - start, *geometry)
            if span:  # With whatever lies between its elements.
                count = tensor.numel() if parameter.is_fractal else span // tensor.itemsize
                flat = formats.in_plain_format(tensor.detach()).as_strided((count,), (1,))
                whole = dataclasses.replace(place, shape=(count,), strides=(1,))
                whole.values_in(regions).copy_(flat.cpu())
    alone = tuple(group[0] for group in groups if len(group) == 1 and group[0] in outputs)
    scalars = {n: plain(*pair) for n, pair in given.items() if n not in memories}
    layout = Layout(signature, places, scalars, alone)
    layout.fill_outputs(regions, POISON)
    return layout, regions


def plain(value: Any, parameter: Parameter) -> Any:
    """A worker does not know the program's own classes."""
    if parameter.is_number:
        return float(value) if parameter.is_float else int(value)
    return bytes(value) if parameter.is_structure else None


def save(regions: Regions, path: Path) -> None:
    draft = path.with_suffix(".draft")  # A worker may be stopped at any time.
    with draft.open("wb") as file:
        numpy.savez(file, *(region.numpy() for region in regions))
    draft.replace(path)


def load(path: Path) -> Regions:
    with numpy.load(path) as arrays:
        return [torch.from_numpy(array) for array in arrays.values()]


class Copies:
    """A call's `arguments` on a device, starting with the values in `regions`."""

    def __init__(self, layout: Layout, regions: Regions, device: torch.device) -> None:
        self.signature, self.device, self._layout = layout.signature, device, layout
        self._regions = [region.to(device) for region in regions]
        self._fractals: dict[Place, Tensor] = {}
        self.arguments = [
            self._tensor(layout.places[n], each) if n in layout.places else layout.scalars[n]
            for n, each in enumerate(self.signature.parameters)
        ]
        self._before: dict[int, Tensor] = {}

    def upload(self, regions: Regions) -> None:
        for own, given in zip(self._regions, regions, strict=True):
            own.copy_(given)
        self._cast_to_fractals(self._fractals)

    def download(self) -> Regions:
        for place, tensor in self._fractals.items():
            place.values_in(self._regions).copy_(formats.in_plain_format(tensor))
        return [region.cpu() for region in self._regions]

    def reset(self, regions: Regions) -> None:
        """As `upload` of the same `regions` each time, but on the device, and of what matters."""
        layout = self._layout
        changing = [place for n, place in layout.written.items() if n not in layout.outputs]
        for region in {place.region for place in changing}:
            if region not in self._before:
                self._before[region] = regions[region].to(self.device)
            self._regions[region].copy_(self._before[region])
        self._cast_to_fractals([place for place in changing if place in self._fractals])

    def _tensor(self, place: Place, parameter: Parameter) -> Tensor:
        values = place.values_in(self._regions)
        if not parameter.is_fractal:
            return values
        if place not in self._fractals:
            is_whole = values.is_contiguous()
            whole = formats.in_fractals((values if is_whole else values.mT).clone())
            self._fractals[place] = whole if is_whole else whole.mT
        return self._fractals[place]

    def _cast_to_fractals(self, places: Collection[Place]) -> None:
        for place in places:
            formats.written_back(self._fractals[place], place.values_in(self._regions).clone())
