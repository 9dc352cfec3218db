"""What torch_npu's own import must skip on a machine without CANN. It imports no torch."""

import sys

from _torch_npu_inductor_hook import after_import

_REGISTRY = "torch_npu._init.registry.registry_manager"


def skip_package_check() -> None:
    """That check prints to stdout that CANN is missing."""
    after_import(_REGISTRY, lambda: setattr(sys.modules[_REGISTRY], "_cann_package_check", bool))
