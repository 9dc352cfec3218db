"""The math library of triton-ascend, computed by torch for Triton's interpreter."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_npu_inductor.simulator.runtime import NotSimulated

_OTHER_NAMES: dict[str, Callable[..., torch.Tensor]] = {
    "nearbyint": torch.round,
    "rint": torch.round,
    "llrint": lambda x: x.round().long(),
    "round": lambda x: torch.where(x.frac().abs() == 0.5, x.trunc() + x.sign(), x.round()),
    "ilogb": lambda x: x.frexp().exponent - 1,
    "fma": lambda x, y, z: (x.double() * y + z).to(x.dtype),
    "sqrt_rn": torch.sqrt,
    "div_rn": torch.div,
    "mul_rn": torch.mul,
    "finitef": torch.isfinite,
    "isfinited": torch.isfinite,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "y0": torch.special.bessel_y0,
    "y1": torch.special.bessel_y1,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "erfcx": torch.special.erfcx,
}
_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
    floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin
    sinh sqrt tan tanh trunc
    """.split()  # noqa: SIM905


class _Library(ModuleType):
    def __init__(self, name: str, functions: dict[str, Callable[..., torch.Tensor]]) -> None:
        super().__init__(f"triton.language.extra.cann.{name}")
        self._name, self._functions = name, functions

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        from torch_npu_inductor.simulator.triton import interpreter as triton_interpreter

        if name not in self._functions:
            raise NotSimulated(f"Triton's {self._name}.{name} is not simulated. Run it on a card.")
        return triton_interpreter.apply_torch(name, self._functions[name], *args)


LIBDEVICE = _Library(
    "libdevice", {name: getattr(torch, name) for name in _SAME_NAMES} | _OTHER_NAMES
)
EXTENSION = _Library("extension", {})
