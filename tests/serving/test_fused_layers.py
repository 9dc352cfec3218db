"""The plugin that fuses vLLM's decoder layers."""

import pytest
import torch
from compiling import count_of
from serving import tiny_models
from serving.engine import GRAPHS, NEW_TOKENS, NO_GRAPHS, generate

from torch_npu_inductor import vllm_plugin

PROMPTS = [[5, 6, 7, 8, 9], list(range(100, 108))]
TIE = 2**-3  # Four steps of bf16 between logits from 4 to 8: the reference is in float32.
PIECEWISE = {"compilation_config": {"cudagraph_capture_sizes": [2], "cudagraph_mode": "PIECEWISE"}}


def test_vllms_compile_cache_tells_our_layers_from_its_own(monkeypatch):
    from vllm import envs

    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(vllm_plugin, "_watch_modules", lambda: None)
    monkeypatch.setattr("torch_npu_inductor.eager.tunes_smaller_buckets", False)
    before = envs.compile_factors()
    monkeypatch.setenv("NPU_INDUCTOR_EAGER", "1")
    vllm_plugin.register()
    assert envs.compile_factors() != before


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (tiny_models.dense, GRAPHS),
        (tiny_models.llama, PIECEWISE),
        (tiny_models.qwen2, GRAPHS),
        (tiny_models.dense, NO_GRAPHS | {"tensor_parallel_size": 2}),
        (tiny_models.llama, NO_GRAPHS | {"tensor_parallel_size": 2}),
    ],
    ids=["qwen3", "llama-piecewise", "qwen2", "qwen3-two-ranks", "llama-two-ranks"],
)
def test_fused_layers_pick_the_tokens_of_transformers(save, options, tmp_path):
    model = save(tmp_path).float()
    served = generate(tmp_path, PROMPTS, True, dtype="bfloat16", **options)
    for prompt, tokens in zip(PROMPTS, served.tokens, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() <= TIE
    assert any("silu mul" in f"{each.kernel} {each.fused}" for each in served.report)
    assert (served.replays > 0) == ("enforce_eager" not in options)
    assert (
        count_of("rotate_and_cache", served.launched) == NEW_TOKENS * model.config.num_hidden_layers
    )
    assert not count_of("scatter_pa", served.launched)
    assert served.launched.get("aten::add", 0) <= NEW_TOKENS  # Only the last layer's residual.


class Layer(torch.nn.Module):
    def __init__(self, factor=1.0, *more):
        super().__init__()
        self.factor = factor
        for name in "input_layernorm", "self_attn", "post_attention_layernorm", "mlp", *more:
            self.add_module(name, torch.nn.Identity())

    def forward(self, positions, hidden_states, residual):
        if residual is None:
            x, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
        x = self.self_attn(positions, x) * self.factor
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp(x), residual


def test_a_layer_that_computes_anything_else_is_left_alone():
    from torch_npu_inductor.decoding.vllm_forms import is_usual_layer

    layers = Layer(), Layer(0.22), Layer(1.0, "post_feedforward_layernorm")
    assert list(map(is_usual_layer, layers)) == [True, False, False]


class Chain(torch.nn.Module):
    def __init__(self, between=lambda x: x, angles_of=lambda angles: angles):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
        self.between, self.angles_of = between, angles_of

    def forward(self, inputs_embeds, position_ids, use_cache):
        x, angles = inputs_embeds, self.rotary_emb(inputs_embeds, position_ids)
        for layer in self.layers:
            x = layer(self.between(x), position_embeddings=self.angles_of(angles))
        return self.norm(x)


def test_layers_leave_their_sum_to_the_next_only_if_nothing_comes_between():
    from torch_npu_inductor.decoding.vllm_forms import only_chains_its_layers

    models = Chain(), Chain(lambda x: x.mul_(1)), Chain(angles_of=lambda angles: [angles])
    assert list(map(only_chains_its_layers, models)) == [True, False, False]
