"""What torch_npu must do without on a machine without CANN. It imports no torch."""

import functools
import sys
from typing import Any

from _torch_npu_inductor_hook import after_import

# Where torch_npu 2.13 and 2.10 define their check of CANN.
_CHECKS = ("torch_npu._init.registry.registry_manager", "torch_npu.utils.npu_intercept")
_ATB = "torch_npu.op_plugin.atb._atb_ops"


def skip_package_check() -> None:
    """That check prints to stdout that CANN is missing."""
    for name in _CHECKS:
        after_import(name, functools.partial(_drop_check, name))


def _drop_check(module_name: str) -> None:
    vars(sys.modules[module_name])["_cann_package_check"] = bool


def name_communicators() -> None:
    """torch_npu starts HCCL to learn a group's name, which only operators that communicate use."""
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    def name(group: Any, *args: Any, **kwargs: Any) -> str:
        return f"group_name_{group.options.group_id}"

    ProcessGroupHCCL.get_hccl_comm_name = name


def replace_atb(kernels: dict[str, Any], missing: Any) -> None:
    """Stands in for the library of ATB's operators. `missing(name)` runs for all but `kernels`."""
    import torch_npu

    module: Any = sys.modules[_ATB]
    module._register_atb_extensions = lambda: None
    for owner, names in ((torch_npu, module.API_LIST), (module.ATB_MODULE, module.ATB_API_LIST)):
        for name in names:
            setattr(owner, name, kernels.get(name) or missing(name))
