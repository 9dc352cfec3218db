"""What lets torch_npu alone compile wherever this package can."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor import config, lowering, scheduler, utils

from torch_npu_inductor.compat.config import keeping_switches_unset
from torch_npu_inductor.installation import release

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


def lacks_strict_sum() -> bool:
    return release("torch-npu") == "2.14"


def taking_strict_sum(make_reduction: Callable[..., Any]) -> Callable[..., Any]:
    def make(
        reduction_type: str, override_return_dtype: Any = None, *, strict_sum: bool = False
    ) -> Any:
        # Inductor sets it only for tensors on CUDA, beside which torch_npu does not load.
        return make_reduction(reduction_type, override_return_dtype)

    return make


@contextlib.contextmanager
def able_to_compile() -> Iterator[None]:
    """Offers ATen where only CATLASS is named, and hides CI, under which fallbacks are errors.

    It also keeps loops on the host out of captured graphs, and lets torch_npu 2.14 lower a sum.
    """
    with contextlib.ExitStack() as undo:

        def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
            undo.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name))))

        if (ci := os.environ.pop("CI", None)) is not None:
            undo.callback(os.environ.__setitem__, "CI", ci)
        wrap(utils, "_use_autotune_backend", lambda named: lambda x: x == "ATEN" or named(x))
        wrap(scheduler, "is_cudagraph_unsafe_op", or_loops_on_the_host)
        if lacks_strict_sum():
            # Each load of torch_npu's backend copies its function over Inductor's.
            from torch_npu._inductor import lowering as npu_lowering

            wrap(npu_lowering, "make_reduction", taking_strict_sum)
            wrap(lowering, "make_reduction", taking_strict_sum)
        # This list misses `_grouped_mm`, but it keeps an earlier, failing graph from being found.
        uncaptured = [*config.custom_should_partition_ops, *_HOST_LOOPS]
        with keeping_switches_unset(), config.patch(custom_should_partition_ops=uncaptured):
            yield
