"""What lets torch_npu alone compile wherever this package can."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor import config, scheduler, utils

from torch_npu_inductor.compat import mends
from torch_npu_inductor.compat.config import keeping_switches_unset
from torch_npu_inductor.compat.inductor import load_npu_backend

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

    It also keeps loops on the host out of captured graphs, and mends torch_npu 2.14.
    """
    with contextlib.ExitStack() as undo:

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            undo.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name))))

        if (ci := os.environ.pop("CI", None)) is not None:
            undo.callback(os.environ.__setitem__, "CI", ci)
        wrap(utils, "_use_autotune_backend", lambda named: lambda x: x == "ATEN" or named(x))
        wrap(scheduler, "is_cudagraph_unsafe_op", or_loops_on_the_host)
        if mends.are_needed():
            load_npu_backend()
        for mend in mends.mends():
            wrap(mend.owner(), mend.attribute, mend.wrap)
        # This list misses `_grouped_mm`, but it keeps an earlier, failing graph from being found.
        uncaptured = [*config.custom_should_partition_ops, *_HOST_LOOPS]
        with keeping_switches_unset(), config.patch(custom_should_partition_ops=uncaptured):
            yield
