"""Keeps vLLM and vllm-ascend from changing the host: its CPUs, its memory and its network.

It is loaded as Python starts, so it imports nothing of theirs until they have done so.
"""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from _torch_npu_inductor_hook import after_import

LOOPBACK = "127.0.0.1"
USUAL_MEMORY_BYTES = 2 << 30
_OWN_NAMES = (LOOPBACK, "::1", "localhost")
_SENDING = ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKING_UP = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def install() -> None:
    os.environ.update(
        VLLM_HOST_IP=LOOPBACK,  # Else vLLM finds its address by aiming a socket at a public one.
        VLLM_LOOPBACK_IP=LOOPBACK,
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
    )
    after_import("vllm.envs", lambda: sys.addaudithook(refuse_other_hosts))
    after_import("vllm_ascend.platform", _guard_platform)
    # This one aims at a public address whatever VLLM_HOST_IP says.
    _replace("vllm_ascend.distributed.weight_transfer.npu_ipc_engine", "get_ip", lambda: LOOPBACK)
    _replace("vllm_ascend.cpu_binding", "bind_cpus", _refuse_to_bind)


def refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    """Sees Python's sockets and its look-ups of names. GLOO_SOCKET_IFNAME holds gloo's."""
    if event in _SENDING and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in _LOOKING_UP and args[0]:
        host = args[0]
    else:
        return
    if os.fsdecode(host) not in _OWN_NAMES:
        raise PermissionError(f"This environment keeps vLLM off {host!r}. Use {LOOPBACK}.")


def _replace(module: str, name: str, function: Callable[..., object]) -> None:
    def replace() -> None:
        if not hasattr(sys.modules[module], name):
            raise ImportError(f"{module} no longer has {name}. Guard its successor in {__file__}.")
        setattr(sys.modules[module], name, function)

    after_import(module, replace)


def _refuse_to_bind(*_: object, **__: object) -> NoReturn:
    raise PermissionError("This environment binds no CPUs, and leaves interrupts where they are.")


def _guard_platform() -> None:
    """vLLM shows its platform each parser of a command line, and each engine's settings."""
    platform = sys.modules["vllm_ascend.platform"].NPUPlatform
    update_parser = platform.pre_register_and_update.__func__
    update_config = platform.check_and_update_config.__func__

    def serve_on_loopback(cls: type, parser: Any = None) -> None:
        update_parser(cls, parser)
        if parser is not None:
            parser.set_defaults(host=LOOPBACK)

    def spare_the_host(cls: type, config: Any) -> None:
        _bind_nothing(config)
        _cap_memory(config.cache_config, config.parallel_config.world_size_across_dp)
        update_config(cls, config)

    platform.pre_register_and_update = classmethod(serve_on_loopback)
    platform.check_and_update_config = classmethod(spare_the_host)


def _bind_nothing(config: Any) -> None:
    """vllm-ascend's binding, on by default, stops irqbalance and moves the host's interrupts."""
    additional = config.additional_config or {}
    if additional.get("enable_cpu_binding") or config.parallel_config.numa_bind:
        warnings.warn("CPU binding stays off in this environment.", stacklevel=1)
    config.additional_config = {**additional, "enable_cpu_binding": False}
    config.parallel_config.numa_bind = False


def _cap_memory(cache: Any, ranks: int) -> None:
    """vLLM fills nine tenths of a device, and a simulated device's memory is the host's."""
    from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

    from torch_npu_inductor.simulator import runtime

    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most = min(installed, get_cgroup_memory_limit() or installed) // (2 * ranks)
    device = runtime.chip().hbm_bytes
    if cache.gpu_memory_utilization is None:
        cache.gpu_memory_utilization = min(USUAL_MEMORY_BYTES, most) / device
    for name, limit in ("gpu_memory_utilization", most / device), ("kv_cache_memory_bytes", most):
        if (getattr(cache, name) or 0) > limit:
            setattr(cache, name, limit)
            warnings.warn(f"{name} is cut to {limit:.3g}: half of the host's memory.", stacklevel=1)
