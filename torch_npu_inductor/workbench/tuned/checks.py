"""Judges, on the host, what a launch has left in the copies of its tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu_inductor.workbench.tuned.copies import POISON, Layout, Regions

_ELEMENTS_AT_ONCE = 1 << 22
# A long sum in float32 loses far more than a few roundings to its order.
_LEAST_RTOL = 1e-4
_ROUNDINGS = 4


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by rtol * (its size + the typical size) + atol.

    Without an `rtol`, that goes by the dtype.
    """

    rtol: float | None = None
    atol: float = 0.0

    def difference(self, got: Tensor, expected: Tensor) -> str | None:
        rtol, atol = self._for(expected)
        wrong, example = 0, ""
        for ours, theirs in zip(_chunks(got), _chunks(expected), strict=True):
            if expected.is_floating_point() or expected.is_complex() or atol >= 1:
                ours, theirs = _widened(ours), _widened(theirs)
                # After an overflow, the order of a sum decides between infinity and NaN.
                overflowed = ~(ours.isfinite() | theirs.isfinite())
                differs = ~(ours.isclose(theirs, rtol, atol) | overflowed)
            else:
                differs = ours != theirs
            if (count := int(differs.sum())) and not wrong:
                first = int(differs.byte().argmax())
                example = f"{ours[first].item():.6g} for {theirs[first].item():.6g}"
            wrong += count
        return f"{wrong} of {got.numel()} elements, such as {example}" if wrong else None

    def _for(self, expected: Tensor) -> tuple[float, float]:
        """As `torch.isclose` takes them."""
        if not (expected.is_floating_point() or expected.is_complex()):
            return 0.0, self.atol
        limits = torch.finfo(expected.dtype)
        roundings = _ROUNDINGS if expected.itemsize > 1 else 1
        rtol = max(roundings * limits.eps, _LEAST_RTOL) if self.rtol is None else self.rtol
        # A median, since a mask's few huge values would make any mean allow everything.
        flat = expected.reshape(-1)
        sizes = _widened(flat[:: 1 + len(flat) // _ELEMENTS_AT_ONCE]).abs()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        typical = max(float(sizes.median()) if len(sizes) else 0.0, limits.tiny)
        return rtol, rtol * typical + self.atol


def stray_write(layout: Layout, before: Regions, after: Regions) -> str | None:
    """Whether anything has changed but the elements of the written tensors."""
    restored = list(after)
    for region in {place.region for place in layout.written.values()}:
        restored[region] = after[region].clone()
    for place in layout.written.values():
        place.bytes_in(restored).copy_(place.bytes_in(before))
    for number, place in layout.places.items():
        if not torch.equal(restored[place.region], before[place.region]):
            name = layout.signature.parameters[number].name
            if torch.equal(place.bytes_in(restored), place.bytes_in(before)):
                return f"it wrote outside {name}"
            return f"it wrote to {name}, which it should only read"
    return None


def may_hold_poison(layout: Layout, after: Regions) -> bool:
    """A NaN or a -1 in a pure output may be a true result. Only a second run can tell."""
    return any(_like_poison(layout, number, after).any() for number in layout.outputs)


def gap(layout: Layout, over_poison: Regions, over_zeros: Regions) -> str | None:
    """Whether a pure output shows what it held before the launch."""
    for number in layout.outputs:
        shows = _like_poison(layout, number, over_poison)
        if count := int((shows & ~_like_poison(layout, number, over_zeros)).sum()):
            name = layout.signature.parameters[number].name
            return (
                f"it left {count} of the {shows.numel()} elements of {name} unwritten, or read "
                f"them first. If it is meant to, leave {name} out of outputs=[...]"
            )
    return None


def _like_poison(layout: Layout, number: int, regions: Regions) -> Tensor:
    place = layout.places[number]
    if place.dtype.is_floating_point or place.dtype.is_complex:
        return torch.cat([_widened(x).isnan() for x in _chunks(place.values_in(regions))])
    return (place.bytes_in(regions) == POISON).all(-1)


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    return values.reshape(-1).split(_ELEMENTS_AT_ONCE)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)
