"""The plugin that has vLLM's Qwen3 call `swiglu_linear`."""

import torch
from serving import tiny_models
from serving.engine import GRAPHS, generate

from torch_npu_inductor import vllm_plugin

PROMPTS = [[5, 6, 7, 8, 9], list(range(100, 108))]
TIE = 2**-3  # Four steps of bf16 between logits from 4 to 8: the reference is in float32.


def test_vllms_compile_cache_tells_our_models_from_its_own(monkeypatch):
    from vllm import ModelRegistry, envs

    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(ModelRegistry, "register_model", lambda *_: None)
    monkeypatch.setattr("torch_npu_inductor.eager.tunes_smaller_buckets", False)
    before = envs.compile_factors()
    monkeypatch.setenv("NPU_INDUCTOR_EAGER", "1")
    vllm_plugin.register()
    assert envs.compile_factors() != before


def test_a_model_with_a_fused_mlp_picks_the_tokens_of_transformers(tmp_path):
    model = tiny_models.dense(tmp_path).float()
    served = generate(tmp_path, PROMPTS, True, dtype="bfloat16", **GRAPHS)
    assert any("silu mul" in f"{each.kernel} {each.fused}" for each in served.report)
    assert served.replays > 0
    for prompt, tokens in zip(PROMPTS, served.tokens, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() <= TIE
