"""Loaded as Python starts in the environment of `make vllm`, so in each of vLLM's processes.

It guards the host, and stands in for three packages that vllm-ascend imports for every model, that
no text model calls, and that cannot be installed beside the simulator. It also has the simulator
define a few of the operators of vllm-ascend's own extension.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import vllm_host_guards

from _torch_npu_inductor_hook import after_import


def stand_in(name: str, **members: Any) -> None:
    parent, _, child = name.rpartition(".")
    if parent and parent not in sys.modules:
        stand_in(parent)
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __path__=[])
    if parent:
        setattr(sys.modules[parent], child, module)


def stand_in_for_packages() -> None:
    from transformers.utils import is_torchvision_available

    # PyPI's torchvision needs CUDA. transformers remembers this answer, and so does not use it.
    is_torchvision_available()
    modes = SimpleNamespace(BILINEAR="bilinear", BICUBIC="bicubic")
    stand_in("torchvision.transforms.v2.functional", InterpolationMode=modes)
    # Linear attention's kernels, and CANN's own Python binding.
    kernels = ("causal_conv1d_fn", "causal_conv1d_update", "recurrent_gated_delta_rule")
    stand_in("fla_npu.ops.ascendc", **dict.fromkeys((*kernels, "chunk_kda_fwd", "recurrent_kda")))
    stand_in("acl.rt", memcpy=None)


def define_operators() -> None:
    from torch_npu_inductor.simulator.aten.npu import vllm_ascend_operators

    vllm_ascend_operators.define()


os.environ["NPU_INDUCTOR_SIMULATOR"] = "on"
vllm_host_guards.install()
after_import("vllm_ascend", stand_in_for_packages)
after_import("vllm_ascend", lambda: after_import("torch_npu", define_operators))
