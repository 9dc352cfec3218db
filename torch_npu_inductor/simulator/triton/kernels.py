"""Triton kernels, Inductor's and the user's own, as tasks on the simulated device."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torch_npu_inductor.compat import dispatcher, triton_backend
from torch_npu_inductor.simulator import tasks
from torch_npu_inductor.simulator.clock.triton_work import Work
from torch_npu_inductor.simulator.operands import Operand, find, replace
from torch_npu_inductor.simulator.triton import interpreter as triton_interpreter

# Whole tensors make the fastest blocks; this only bounds the interpreter's temporaries.
_BLOCK_ELEMENTS = 1 << 20

Grid = tuple[int, ...]
Tiling = Callable[[dict[str, Any]], tuple[dict[str, Any], Grid]]
"""From a call's arguments to the block sizes that it lacks, and its grid."""


class InterpretedKernel:
    """Stands where Inductor expects an autotuner. There is one tiling, so nothing is measured."""

    autotune_cache_info = None
    launchers = (SimpleNamespace(n_regs=None),)  # A template's benchmark request reads this.

    def __init__(self, function: Any, tiling: Tiling, options: dict[str, Any]) -> None:
        self.fn, self._tiling = function, tiling
        self.inductor_meta, self.triton_meta = options["inductor_meta"], options["triton_meta"]
        self._work: dict[tuple[int, ...], Work] = {}  # Only a run tells.

    def set_compile_info(self, *args: Any) -> None:
        """Inductor's compile metrics have nothing to record."""

    def precompile(self, **options: Any) -> None:
        """There is nothing to compile."""

    def _triton_make_ttir(self) -> None:
        """Raises if the kernel is ill-formed; torch_npu then generates it in a simpler style."""
        signature = self.triton_meta["signature"]
        arguments = self.triton_meta.get("constants", {}) | {
            name: triton_interpreter.placeholder(kind)
            for name, kind in signature.items()
            if kind != "constexpr" and "BLOCK" not in name
        }
        with tasks.plain_torch():
            triton_interpreter.rehearse(self.fn, self._tiling(arguments)[0] | arguments)

    def _as_declared(self, values: dict[str, Any]) -> dict[str, Any]:
        wide = (name for name, kind in self.triton_meta["signature"].items() if kind == "i64")
        return values | {name: triton_interpreter.Int64(values[name]) for name in wide}

    @tasks.hidden_from_dynamo
    def run(self, *args: Any, stream: int, **kwargs: Any) -> None:
        """Launches in order with torch_npu's task queue, as triton-ascend does."""
        extras = self.inductor_meta.get("extra_launcher_args", ())
        names = [p.name for p in self.fn.params if not p.is_constexpr]
        given = dict(zip(names, args[: len(args) - len(extras)], strict=False), **kwargs)
        given.update(zip(reversed(extras), reversed(args), strict=False))
        device = next(find(given, Tensor)).device.index
        arguments = replace(given, Tensor, Operand.of)
        blocks, grid = self._tiling(arguments)

        sizes = tuple(value for value in arguments.values() if isinstance(value, int))

        def body(run: tasks.Run) -> float:
            known = self._work.get(sizes)
            if not (run.timing_only and known and not known.writes_integers):
                values = self._as_declared(blocks | arguments)
                self._work[sizes] = triton_interpreter.run(self.fn, grid, values, run.timing_only)
            return self._work[sizes].time_ns(run.device, arguments)

        kernel_name = self.inductor_meta.get("kernel_name", self.fn.__name__)
        tasks.launch(kernel_name, device, body, stream, call=(arguments, None))


@tasks.hidden_from_dynamo
def launch_by_hand(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """`kernel[grid](...)`. Keywords that are not the kernel's are options for a compiler."""
    if warmup:
        return
    bound = kernel.signature.bind(
        *args, **{name: value for name, value in kwargs.items() if name in kernel.arg_names}
    )
    bound.apply_defaults()
    name, device = kernel.fn.__name__, dispatcher.current_device()
    for argument, value in bound.arguments.items():
        for tensor in find(value, Tensor):
            if tensor.device != torch.device("npu", device):
                raise ValueError(
                    f"{name} runs on npu:{device}, and its argument {argument} is on "
                    f"{tensor.device}. Move the tensor, or make its device current."
                )
    sizes = grid(dict(bound.arguments)) if callable(grid) else grid
    programs = (*map(int, sizes), 1, 1)[:3]
    arguments = {
        p.name: value if p.is_constexpr else replace(value, Tensor, Operand.of)
        for p, value in zip(kernel.params, bound.arguments.values(), strict=True)
    }

    def body(run: tasks.Run) -> float:
        return triton_interpreter.run(kernel, programs, arguments).time_ns(run.device, arguments)

    tasks.launch(name, device, body, call=(arguments, None))


def with_large_blocks(
    size_hints: dict[str, int], **options: Any
) -> Callable[[Any], InterpretedKernel]:
    """Replaces torch_npu's `pointwise`, `reduction` and `persistent_reduction` decorators."""
    inductor_meta = options["inductor_meta"]
    axes = inductor_meta["axis_names"]
    split = [axes[index] for index in inductor_meta["split_axis"]]

    def decorate(function: Any) -> InterpretedKernel:
        # Kernels in Inductor's style say xnumel and XBLOCK; in torch_npu's, x0_numel and X0BLOCK.
        numels = [f"{a}numel" if f"{a}numel" in function.arg_names else f"{a}_numel" for a in axes]

        @functools.lru_cache(maxsize=256)
        def tile(*sizes: int) -> tuple[dict[str, Any], Grid]:
            blocks = {axis: size or 1 for axis, size in zip(axes, sizes, strict=True)}
            for axis in split:
                size = blocks[axis]
                room = _BLOCK_ELEMENTS * size // math.prod(blocks.values()) or 1
                if room < size and not axis.startswith("r"):
                    # Only a divisor is safe: a kernel for static sizes may have no masks.
                    divisor = next(n for n in range(room, 0, -1) if size % n == 0)
                    blocks[axis] = divisor if 16 * divisor >= room else size
            config: dict[str, Any] = {
                f"{axis.upper()}BLOCK{suffix}": size
                for axis, size in blocks.items()
                for suffix in ("", "_SUB")
            }
            config["split_axis"] = inductor_meta["split_axis"]
            config["split_blocks"] = [blocks[axis] for axis in split]
            grid = triton_backend.grid_of(inductor_meta, config, numels)
            return config, grid.eval_slow(config | dict(zip(numels, sizes, strict=True)))

        def tiling(arguments: dict[str, Any]) -> tuple[dict[str, Any], Grid]:
            names = zip(numels, axes, strict=True)
            return tile(*(arguments.get(numel, size_hints.get(axis, 1)) for numel, axis in names))

        return InterpretedKernel(function, tiling, options)

    return decorate


def with_first_config(
    size_hints: Any, configs: list[Any], **options: Any
) -> Callable[[Any], InterpretedKernel]:
    """Replaces `cached_autotune`, for templates, combined kernels and the user's own."""

    def decorate(function: Any) -> InterpretedKernel:
        numels = [name for name in function.arg_names if "_numel" in name]
        grid = triton_backend.grid_of(options["inductor_meta"], configs[0], numels)
        blocks = options["triton_meta"].get("constants", {}) | configs[0].kwargs
        return InterpretedKernel(
            function, lambda arguments: (blocks, grid.eval_slow(blocks | arguments)), options
        )

    return decorate
