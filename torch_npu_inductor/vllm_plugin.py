"""vLLM calls `register` in each of its processes, as one of its general plugins."""

import functools

import torch

from torch_npu_inductor import __version__, eager, settings

_FROM_TRANSFORMERS = "vllm.model_executor.models.transformers"


def register() -> None:
    """In eager mode, tunes ahead of requests, and fuses the decoder layers that vLLM builds."""
    chosen = settings.current()
    eager.tunes_smaller_buckets = chosen.eager
    if chosen.eager and settings.fuses():
        from vllm import envs

        # These are in the key of vLLM's compile cache, and a layer's class is not.
        envs.environment_variables["TORCH_NPU_INDUCTOR_MODELS"] = lambda: __version__
        _watch_modules()


@functools.cache
def _watch_modules() -> None:
    """vLLM has no extension point between a whole model and its single operators. torch has."""
    torch.nn.modules.module.register_module_module_registration_hook(_added)


def _added(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    if not eager.current:
        return
    if type(module).__module__.startswith("vllm") and hasattr(module, "self_attn"):
        from torch_npu_inductor.decoding.vllm_fusing import fuse

        fuse(module)
    # This comes last, when vLLM has put its own modules into the model.
    elif name == "logits_processor" and type(parent).__module__ == _FROM_TRANSFORMERS:
        from torch_npu_inductor.decoding.vllm_fusing import fuse_transformers

        fuse_transformers(parent.model)
