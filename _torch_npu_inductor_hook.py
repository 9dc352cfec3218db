"""Acts when torch_npu is imported, whoever imports it.

Without CANN even `import torch` fails once torch_npu is installed, so torch_npu_inductor.pth loads
this module as Python starts. It therefore imports nothing that Python has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_before: "dict[str, list[Callable[[], object]]]" = {}
_after: "dict[str, list[Callable[[], object]]]" = {}
_importing: "set[str]" = set()


def before_import(module_name: str, callback: "Callable[[], object]") -> None:
    """Calls `callback` whenever the module is about to be loaded."""
    _before.setdefault(module_name, []).append(callback)


def after_import(module_name: str, callback: "Callable[[], object]") -> None:
    """Calls `callback` once, when the module has finished importing; at once if it already has."""
    if module_name in sys.modules and module_name not in _importing:
        callback()
    else:
        _after.setdefault(module_name, []).append(callback)


class _WatchedLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "ModuleSpec") -> "Any":
        for callback in _before.get(spec.name, ()):
            callback()
        return self._loader.create_module(spec)

    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = self._loader
        _importing.add(spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            _importing.remove(spec.name)
        for callback in _after.pop(spec.name, ()):
            callback()


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in _before and name not in _after:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = spec.loader and _WatchedLoader(spec.loader)
                return spec
        return None


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "on", "yes")


def enables_itself() -> bool:
    return is_switched_on("NPU_INDUCTOR_ENABLE") or is_switched_on("NPU_INDUCTOR_EAGER")


def _before_torch_npu_links() -> None:
    from torch_npu_inductor import bootstrap

    bootstrap.before_torch_npu()


def _after_torch_npu() -> None:
    from torch_npu_inductor import bootstrap

    bootstrap.after_torch_npu()
    if enables_itself():
        import torch_npu_inductor

        torch_npu_inductor.enable()


if "torch_npu" not in sys.modules:
    # The extension module is the first to need CANN, and by then torch is fully imported.
    before_import("torch_npu._C", _before_torch_npu_links)
    after_import("torch_npu", _after_torch_npu)
sys.meta_path.insert(0, _Finder)
