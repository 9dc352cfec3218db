"""Says so when a compiled call runs matmuls outside any graph.

After a graph break, the rest of that one call is watched with Python's profile hook, which changes
nothing that Dynamo guards on.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from torch_npu_inductor.compat.dynamo import is_compiled_call, is_generated, never_compile

_MATMULS = frozenset(["linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "_grouped_mm"])
_MOST_EVENTS = 2_000_000  # A compiled function may hold a whole training loop.
_said: set[str] = set()


class Watch:
    def __init__(self, call: FrameType, reason: str) -> None:
        self._call, self.reason, self._events = call, reason, 0

    @never_compile
    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        self._events += 1
        if (event == "return" and frame is self._call) or self._events > _MOST_EVENTS:
            sys.setprofile(None)
        elif _multiplies(frame, event, argument) and _has_npu_tensors(frame):
            sys.setprofile(None)
            self._say(frame)

    def _say(self, frame: FrameType) -> None:
        if self.reason in _said:
            return
        _said.add(self.reason)
        own = (x for x in _stack(frame) if not x.f_globals.get("__name__", "").startswith("torch."))
        place = next(own, frame)
        print(
            "torch-npu-inductor: matmuls of a compiled call run outside any graph, as at "
            f"{place.f_code.co_filename}:{place.f_lineno}. Dynamo's reason: {self.reason}. "
            "TORCH_LOGS=graph_breaks tells more.",
            file=sys.stderr,
        )


def pause() -> Watch | None:
    """Ends this thread's watch, and returns it."""
    watch = sys.getprofile()
    if not isinstance(watch, Watch):
        return None
    sys.setprofile(None)
    return watch


def resume(watch: Watch | None, reason: str | None) -> None:
    """Goes on watching, or starts to for a new reason, unless a profiler is running."""
    if reason and reason not in _said:
        calls = [frame for frame in _stack(inspect.currentframe()) if is_compiled_call(frame)]
        watch = Watch(calls[-1], reason) if calls else watch
    if watch and sys.getprofile() is None:
        sys.setprofile(watch)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _multiplies(frame: FrameType, event: str, function: Any) -> bool:
    if event == "c_call":
        is_matmul = getattr(function, "__name__", None) in _MATMULS
    else:
        is_matmul = event == "call" and _has_matmul_operator(frame.f_code)
    return is_matmul and not any(map(is_generated, _stack(frame)))


@functools.lru_cache(4096)
def _has_matmul_operator(code: CodeType) -> bool:
    steps = dis.get_instructions(code)
    return any(
        "MATRIX_MULTIPLY" in x.opname or (x.opname == "BINARY_OP" and "@" in x.argrepr)
        for x in steps
    )


def _has_npu_tensors(frame: FrameType) -> bool:
    values = frame.f_locals.values()
    return any(issubclass(type(x), torch.Tensor) and x.device.type == "npu" for x in values)
