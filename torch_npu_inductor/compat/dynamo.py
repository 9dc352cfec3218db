"""Dynamo's internals, as of torch 2.13."""

from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from torch._C import _set_grad_enabled
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch._guards import CompileContext

Function = TypeVar("Function", bound=Callable[..., Any])
_RUNNERS_OF_GRAPHS = "torch._inductor.", "torch._functorch._aot_autograd.", "torch.fx."
SET_GRAD_MODE = _set_grad_enabled  # As its graphs call it.


def is_called_by_dynamo() -> bool:
    return CompileContext.try_get() is not None


def never_compile(function: Function) -> Function:
    """Nor what it calls. Unlike `torch.compiler.disable`, this adds no frame."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def is_compiled_call(frame: FrameType) -> bool:
    """Whether it is the wrapper that `torch.compile` returns."""
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def is_generated(frame: FrameType) -> bool:
    """Whether it runs a graph."""
    return str(frame.f_globals.get("__name__")).startswith(_RUNNERS_OF_GRAPHS)


def graph_breaks() -> Counter[str]:
    """Dynamo's messages so far, for graph breaks and for frames that it gave up."""
    return counters["graph_break"] + counters["unimplemented"]
