"""The head's matmuls. Each is tuned for one chunk of the vocabulary, and serves them all."""

import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from catlass_templates import Chip, DType, MatmulConfig, Problem, Strides, candidates
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Computation, Fusion, Input, Store
from catlass_templates.graph.operations import SOFTMAX
from torch_npu_inductor import eager, settings
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.eager.winners import Winner, Winners
from torch_npu_inductor.ops import epilogues
from torch_npu_inductor.ops.operands import dtype_name
from torch_npu_inductor.tuning import size_ranges

# Few, since a batch's length changes at every step, and each new one tunes four matmuls.
TOKENS = (64, 256, 1024, 4096)
_ROWS_AT_ONCE = 1024  # Where torch's operators need float32 copies.
_PER_ROW = Strides(0, 1, 1)
_WORTH_FEWER_LAUNCHES = 1.02

Launch = Callable[..., None]
"""Takes a matmul's tensors in the order of a launch, but the first as `out=`."""


@dataclass(frozen=True)
class Chunk:
    """The sizes of a head that has `width` classes."""

    tokens: int
    width: int
    features: int
    dtype: torch.dtype
    has_bias: bool

    def logits(self) -> Problem:
        return self._problem(self._rows, self.width, self.features, "NT", self.has_bias)

    def statistics(self, has_factors: bool, cap_scale: float) -> Fusion:
        """It stores the logits, and then `SOFTMAX` of their scores."""
        matmul, scores = self.logits(), PRODUCT
        if cap_scale:
            scores = Node("tanh", (Node("mul", (scores, Node("constant", value=cap_scale))),))
        if has_factors:
            scores = Node("mul", (scores, Node("extra", value=0)))
        reduced = (Store(Node(name, (scores,), -1), DType.FLOAT32, _PER_ROW) for name in SOFTMAX)
        inputs = (Input(DType.FLOAT32, Strides(0, 1, 0)),) * has_factors
        return Fusion((matmul,), (Store(PRODUCT, matmul.dtype, matmul.out), *reduced), inputs)

    def hidden_gradient(self) -> Problem:
        """It adds to a float32 sum."""
        matmul = self._problem(self._rows, self.features, self.width, "NN", True)
        matmul = dataclasses.replace(matmul, bias=matmul.out)
        wide = DType.FLOAT32
        if matmul.dtype is wide:
            return matmul
        return dataclasses.replace(matmul, op="addmm.dtype", out_dtype=wide, bias_dtype=wide)

    def weight_gradient(self) -> Problem:
        return self._problem(self.width, self.features, self._rows, "TN", False)

    @property
    def _rows(self) -> int:
        return size_ranges.serving(TOKENS, self.tokens)

    def _problem(self, m: int, n: int, k: int, layout: str, adds: bool) -> Problem:
        dtype = DType(dtype_name(self.dtype))
        return Problem.dense(m, n, k, dtype, layout, "addmm" if adds else "mm")


def tuned(problem: Computation, device: torch.device) -> Launch:
    winner = _winner(problem, device)
    if winner.launcher and winner.kernel:
        return winner.launcher
    if isinstance(problem, Fusion):
        return functools.partial(_unfused, problem, tuned(problem.matmuls[0], device))
    return functools.partial(_on_vendor, problem)


def suits(whole: Fusion, chunk: Fusion, device: torch.device) -> bool:
    """Whether the winner of a `chunk` is expected to be as fast on the `whole` vocabulary.

    To tune that itself would take several copies of the logits, in the middle of a step.
    """
    kernel = _winner(chunk, device).kernel
    return bool(kernel and _keeps_its_pace(kernel.name, whole, chunk, DeviceManager(device).chip))


@functools.lru_cache(maxsize=64)
def _keeps_its_pace(name: str, whole: Fusion, chunk: Fusion, chip: Chip) -> bool:
    config = next((x for x in candidates(chunk, chip).fitting if x.name == name), None)
    if not isinstance(config, MatmulConfig) or config.why_not(whole, chip):
        return False
    if config.repack or config.splits > 1:  # Their workspaces grow with the vocabulary.
        return False
    of_whole, of_chunk = (config.predicted_us(x, chip) / x.matmuls[0].n for x in (whole, chunk))
    return of_whole <= _WORTH_FEWER_LAUNCHES * of_chunk


def _winner(problem: Computation, device: torch.device) -> Winner:
    return _winners(settings.current(), eager.current).find(problem, device)


@functools.lru_cache(maxsize=1)
def _winners(chosen: settings.Settings, serving: eager.Serving | None) -> Winners:
    """They last until the next `enable()` or `disable()`."""
    as_given = dataclasses.replace(chosen, dynamic_m=())
    caller = threading.current_thread(), contextvars.copy_context()
    return Winners(as_given, *caller, is_optional=True)


def _on_vendor(problem: Problem, a: Tensor, b: Tensor, *bias: Tensor, out: Tensor) -> None:
    wide: Any = {"out_dtype": out.dtype} if problem.out_dtype else {}
    if bias:
        torch.addmm(bias[0], a, b, **wide, out=out)
    else:
        torch.mm(a, b, out=out)


def _unfused(problem: Fusion, multiply: Launch, *inputs: Tensor, out: Tensor) -> None:
    tensors = out, *inputs
    multiply(*inputs[: 2 + bool(problem.matmuls[0].bias)], out=out)
    factors = tensors[-len(SOFTMAX) - len(problem.inputs) : -len(SOFTMAX)]
    (scores,) = problem.stores[-1].node.args
    for first in range(0, len(out), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        leaves = epilogues.leaves(problem, [out[rows]], [x[rows] for x in factors])
        values = epilogues.softmax_statistics(epilogues.evaluate(scores, leaves))
        for statistic, value in zip(tensors[-len(SOFTMAX) :], values, strict=True):
            statistic[rows] = value
