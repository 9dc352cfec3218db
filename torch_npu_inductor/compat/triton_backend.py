"""Lets torch_npu's Inductor backend load and run with stock Triton and no Ascend compiler.

Each change is made when its module is imported, so a process that compiles nothing pays nothing.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from _torch_npu_inductor_hook import after_import, before_import

_CHANGES: dict[str, Callable[[Any], None]] = {}
_interpreter = SimpleNamespace()


def install(math: Any, driver: type, load_kernels: Callable[[], Any]) -> None:
    """`math` has LIBDEVICE and EXTENSION. `load_kernels` gives what tiles and launches kernels."""
    _interpreter.math, _interpreter.driver, _interpreter.load_kernels = math, driver, load_kernels
    for name, change in _CHANGES.items():
        after_import(name, functools.partial(_apply, name, change))


def before_inductor_loads(check: Callable[[], None]) -> None:
    before_import("torch_npu._inductor", check)


def grid_of(inductor_meta: dict[str, Any], config: Any, numels: list[str]) -> Any:
    from torch_npu._inductor.runtime.triton_heuristics import GridExprNpu

    return GridExprNpu.from_meta_and_set_numel(inductor_meta, config, numels)


def _apply(name: str, change: Callable[[Any], None]) -> None:
    change(sys.modules[name])


def _changes(name: str) -> Callable[[Callable[[Any], None]], None]:
    return functools.partial(_CHANGES.__setitem__, name)


@_changes("triton")
def _become_triton_ascend(module: Any) -> None:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        _interpreter.load_kernels().launch_by_hand(kernel, *args, **kwargs)

    no_compiler = SimpleNamespace(supports_target=lambda target: False)
    backends = module.backends
    backends.backends["ascend"] = backends.Backend(no_compiler, _interpreter.driver)
    module.JITFunction.run = run
    math = _interpreter.math
    cann = ModuleType("triton.language.extra.cann")
    module.language.extra.cann = sys.modules[cann.__name__] = cann
    for library in (math.LIBDEVICE, math.EXTENSION):
        sys.modules[library.__name__] = library
        setattr(cann, library.__name__.rpartition(".")[2], library)


@_changes("triton.runtime.cache")
def _spare_the_compilers_hash(module: Any) -> None:
    """Cache keys hash Triton's compiler, which takes seconds. Nothing here runs that compiler."""
    module.triton_key = lambda: f"{sys.modules['triton'].__version__} interpreted"


@_changes("torch.utils._triton")
def _name_the_compiler(module: Any) -> None:
    """Cache keys ask the GPU's driver. This keeps simulated entries apart from a card's."""
    backend = SimpleNamespace(hash=lambda: "simulated-npu", parse_options=lambda _: None)
    module.triton_backend = lambda: backend
    module.triton_hash_with_backend = lambda: "SIMULATEDNPU"


@_changes("torch._inductor.async_compile")
def _start_no_compile_workers(module: Any) -> None:
    """They exist to compile Triton kernels, and an interpreter has nothing to compile."""
    module.AsyncCompile.warm_pool = staticmethod(lambda: None)
    module.AsyncCompile.use_process_pool = staticmethod(lambda: False)


@_changes("torch._inductor.runtime.triton_helpers")
def _stand_in_for_triton_ascend(module: Any) -> None:
    module.set_driver_to_gpu = lambda: None
    module.libdevice = _interpreter.math.LIBDEVICE


@_changes("torch_npu._inductor.runtime.triton_helpers")
def _complete_triton_math(module: Any) -> None:
    """triton-ascend's `tl.math` has more functions than stock Triton's."""
    module.math = module.libdevice


@_changes("torch_npu._inductor.config")
def _leave_gathers_to_aten(module: Any) -> None:
    """The 950's gather and scatter built-ins are not simulated. This is the "fallback" mode."""
    module.inductor_indirect_memory_mode = None


@_changes("torch_npu._inductor.utils")
def _offer_no_triton_matmuls(module: Any) -> None:
    """The simulator has no clock for Triton's matmul templates."""
    original = module.use_triton_template
    module.use_triton_template = lambda layout, **options: (
        layout.device.type != "npu" and original(layout, **options)
    )


@_changes("torch_npu._inductor.runtime.triton_heuristics")
def _interpret_kernels(module: Any) -> None:
    triton_kernels = _interpreter.load_kernels()
    module.cached_autotune = triton_kernels.with_first_config
    module.pointwise = module.reduction = triton_kernels.with_large_blocks
    module.persistent_reduction = triton_kernels.with_large_blocks
