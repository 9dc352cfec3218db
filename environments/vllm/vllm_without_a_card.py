"""Loaded as Python starts in the environment of `make vllm`, so in each of vLLM's processes.

It keeps vLLM on the loopback interface, and stands in for three packages that vllm-ascend imports
for every model, that no text model calls, and that cannot be installed beside the simulator.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from _torch_npu_inductor_hook import after_import

LOOPBACK = "127.0.0.1"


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


def refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    """Sees Python's sockets. GLOO_SOCKET_IFNAME holds gloo's."""
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = args[1]
        if isinstance(address, tuple) and address[0] not in (LOOPBACK, "::1", "localhost"):
            raise PermissionError(f"This environment keeps vLLM on loopback, not on {address}.")


os.environ.update(
    NPU_INDUCTOR_SIMULATOR="on",
    VLLM_HOST_IP=LOOPBACK,  # Otherwise vLLM finds its address by aiming a socket at a public one.
    VLLM_LOOPBACK_IP=LOOPBACK,
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
)
after_import("vllm.envs", lambda: sys.addaudithook(refuse_other_hosts))
after_import("vllm_ascend", stand_in_for_packages)
