"""Loaded as Python starts in the environment of `make test-torch-2.14`.

conda-forge builds torch 2.14 with an older pybind11 than PyTorch and torch_npu use. torch_npu then
crashes where it derives its process groups and RPC from torch's, so this environment has neither.
"""

import sys
from types import ModuleType

from _torch_npu_inductor_hook import after_import


class Missing:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("Beside conda-forge's torch 2.14, torch_npu has no HCCL.")


def stand_in() -> None:
    groups = ModuleType("torch_npu._C._distributed_c10d")
    names = "ParallelStore ProcessGroupHCCL _is_support_hccl_comm_name"
    vars(groups).update(dict.fromkeys([*names.split(), "_verify_params_across_processes"], Missing))
    extension = vars(sys.modules["torch_npu._C"])
    extension["_distributed_c10d"] = groups
    del extension["_rpc_npu_init"]


after_import("torch_npu._C", stand_in)
