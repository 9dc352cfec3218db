"""vLLM calls `register` in each of its processes, as one of its general plugins."""

from torch_npu_inductor import __version__, eager, settings


def register() -> None:
    """In eager mode, tunes ahead of requests, and has vLLM build Qwen3 with a fused MLP."""
    chosen = settings.current()
    eager.tunes_smaller_buckets = chosen.eager
    if chosen.eager and chosen.fuse_epilogues:
        from vllm import ModelRegistry, envs

        # These are in the key of vLLM's compile cache, and a model's class is not.
        envs.environment_variables["TORCH_NPU_INDUCTOR_MODELS"] = lambda: __version__
        # By name, so that no process imports a model that it does not build.
        fused = "torch_npu_inductor.eager.vllm_models:Qwen3ForCausalLM"
        ModelRegistry.register_model("Qwen3ForCausalLM", fused)
