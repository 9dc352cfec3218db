"""vLLM calls `register` in each of its processes, as one of its general plugins."""

from torch_npu_inductor import settings


def register() -> None:
    """In eager mode, has vLLM build Qwen3 with its gate, up projection and SwiGLU in one kernel."""
    chosen = settings.current()
    if chosen.eager and chosen.fuse_epilogues:
        from vllm import ModelRegistry

        # By name, so that no process imports a model that it does not build.
        fused = "torch_npu_inductor.eager.vllm_models:Qwen3ForCausalLM"
        ModelRegistry.register_model("Qwen3ForCausalLM", fused)
