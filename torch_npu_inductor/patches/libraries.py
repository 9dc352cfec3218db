"""The patches of libraries. Each is applied once its module has been imported."""

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

import torch

from torch_npu_inductor import settings
from torch_npu_inductor.patches.patch import Patch, takes


class _AsIfOnCuda:
    device = torch.device("cuda")

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _also_on_npu(may_compile: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(may_compile)
    def check(self: Any, model_kwargs: Any, generation_config: Any) -> bool:
        is_wanted = generation_config.compile_config is not None or not settings.current().eager
        model = _AsIfOnCuda(self) if self.device.type == "npu" and is_wanted else self
        return may_compile(model, model_kwargs, generation_config)

    return check


def _serves_matmuls() -> bool:
    from torch_npu_inductor.tuning import switches

    return settings.current().eager and "CATLASS" in switches.backends()


def _without_matmuls(register: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(register)
    def register_others() -> None:
        impl, left_out = torch.library.Library.impl, _INVARIANT_MATMULS if _serves_matmuls() else ()

        def unless_left_out(library: Any, name: str, *args: Any, **kwargs: Any) -> None:
            if name not in left_out:
                impl(library, name, *args, **kwargs)

        with mock.patch.object(torch.library.Library, "impl", unless_left_out):
            register()

    return register_others


def _keeping_fractals(override: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(override)
    def override_others() -> None:
        config = sys.modules["vllm_ascend.ascend_config"].get_ascend_config()
        mode = config.weight_nz_mode
        override()
        if _serves_matmuls():
            config.weight_nz_mode = mode

    return override_others


def _tuning_at_start(forward: Any) -> Any:
    from torch_npu_inductor.eager import vllm_mla

    return vllm_mla.tuning_at_start(forward)


def _on_our_head(name: str, **options: Any) -> Callable[[Any], Any]:
    def replace(theirs: Any) -> Any:
        from torch_npu_inductor.loss import frameworks

        return getattr(frameworks, name)(theirs, **options)

    return replace


def _applies(*parameters: str) -> Callable[[Any], bool]:
    return lambda function: takes("ctx", *parameters)(getattr(function, "forward", None))


def _has_schema(*parameters: str) -> Callable[[Any], bool]:
    return lambda operator: takes(*parameters)(getattr(operator, "_init_fn", None))


def _in(module: str, path: str, replace: Any, looks_right: Any, why: str) -> tuple[str, Patch]:
    """`path` is a name in the module, or a class's attribute."""
    inner, _, name = path.rpartition(".")

    def owner() -> Any:
        return getattr(sys.modules[module], inner, None) if inner else sys.modules[module]

    return module, Patch(path, owner, name, replace, looks_right, why)


GENERATION = "transformers.generation.utils"
_INVARIANT_MATMULS = {f"aten::{name}" for name in ("mm", "matmul", "addmm", "bmm", "linear")}
_TORCH = "torch.nn.modules.linear_cross_entropy"
_OPERANDS = "input", "linear_weight", "target", "linear_bias", "weight"
_TRL = (
    "hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs"
)
_PATCHES = (
    _in(
        GENERATION,
        "GenerationMixin._valid_auto_compile_criteria",
        _also_on_npu,
        takes("self", "model_kwargs", "generation_config"),
        why="`generate` compiles its step only on the devices that it lists",
    ),
    _in(
        _TORCH,
        "_linear_cross_entropy_batch_chunked",
        _on_our_head("torch_chunked"),
        _has_schema(*_OPERANDS, "reduction", "ignore_index"),
        why="on npu it takes a few rows at a time, and adds up gradients in 16 bits",
    ),
    _in(
        _TORCH,
        "_linear_cross_entropy_batch_chunked_no_reduction",
        _on_our_head("torch_chunked", reduces=False),
        _has_schema(*_OPERANDS, "ignore_index"),
        why="on npu it takes a few rows at a time, and adds up gradients in 16 bits",
    ),
    _in(
        "trl.trainer.utils",
        "_ChunkedLogProbFunction",
        _on_our_head("trl_chunked"),
        _applies(*_TRL.split(), "support_ids", "score_ids"),
        why="on npu it multiplies in float32, and makes many passes over the logits",
    ),
    _in(
        "verl.utils.experimental.torch_functional",
        "FusedLinearForPPOFunction",
        _on_our_head("verl_ppo"),
        _applies("hidden_states", "vocab_weights", "input_ids", "temperature"),
        why="it makes many passes over the logits, and adds up gradients in 16 bits",
    ),
    _in(
        "verl.utils.kernel.linear_cross_entropy",
        "linear_cross_entropy",
        _on_our_head("verl_kernel"),
        lambda apply: _applies("hidden", "weight", "labels", "temperature", "reduction")(
            getattr(apply, "__self__", None)
        ),
        why="its Triton kernel does not compile for Ascend",
    ),
    _in(
        "vllm_ascend.batch_invariant",
        "enable_batch_invariant_mode",
        _without_matmuls,
        takes(),
        why="its own batch-invariant matmuls would hide ours",
    ),
    _in(
        "vllm_ascend.batch_invariant",
        "override_envs_for_invariance",
        _keeping_fractals,
        takes(),
        why="it gives up FRACTAL_NZ, which only its own matmuls cannot read",
    ),
    _in(
        "vllm_ascend.attention.mla_v1",
        "AscendMLAImpl.forward",
        _tuning_at_start,
        takes("self", "layer_name", "hidden_states", "kv_cache", "attn_metadata"),
        why="its start-up run skips its projections, so a request would wait while they are tuned",
    ),
)
MODULES = tuple(dict(_PATCHES))


def patches(modules: Collection[str] = MODULES) -> list[Patch]:
    """Of those modules that are imported. A release that looks otherwise is left alone."""
    found = (patch for module, patch in _PATCHES if module in modules and module in sys.modules)
    return [patch for patch in found if patch.looks_right(getattr(patch.owner(), patch.name, None))]
