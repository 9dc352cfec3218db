"""What lets torch_npu alone compile wherever this package can."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor import config, scheduler, utils

from torch_npu_inductor.compat.config import keeping_switches_unset

# On npu these read their offsets on the host, which ends a capture with an error.
_HOST_LOOPS = (
    "aten::_grouped_mm",
    "transformers::grouped_mm_fallback",
    "transformers::grouped_mm_fallback_backward",
)


def or_loops_on_the_host(is_unsafe: Callable[..., bool]) -> Callable[..., bool]:
    """Extends Inductor's test for the operators that it leaves out of a captured graph."""

    def check(node: Any) -> bool:
        is_loop = getattr(getattr(node, "op_overload", None), "_name", None) in _HOST_LOOPS
        return (is_loop and node.get_device().type == "npu") or is_unsafe(node)

    return check


@contextlib.contextmanager
def able_to_compile() -> Iterator[None]:
    """Offers ATen where only CATLASS is named, and hides CI, under which fallbacks are errors.

    It also keeps loops on the host out of captured graphs.
    """
    is_named, ci = utils._use_autotune_backend, os.environ.pop("CI", None)
    utils._use_autotune_backend = lambda backend: backend == "ATEN" or is_named(backend)
    is_unsafe = scheduler.is_cudagraph_unsafe_op
    scheduler.is_cudagraph_unsafe_op = or_loops_on_the_host(is_unsafe)
    try:
        # This list misses `_grouped_mm`, but it keeps an earlier, failing graph from being found.
        uncaptured = [*config.custom_should_partition_ops, *_HOST_LOOPS]
        with keeping_switches_unset(), config.patch(custom_should_partition_ops=uncaptured):
            yield
    finally:
        scheduler.is_cudagraph_unsafe_op = is_unsafe
        utils._use_autotune_backend = is_named
        if ci is not None:
            os.environ["CI"] = ci
