"""Quantised weights, mixtures of experts and other architectures, in bf16 and in graphs."""

import pytest
import torch
from compiling import count_of
from serving import tiny_models
from serving.engine import GRAPHS, NEW_TOKENS, generate

LAYERS = tiny_models.SIZES["num_hidden_layers"]
PROMPTS = [[5, 6, 7, 8, 9], list(range(100, 108))]
TIE = 2**-4  # Two steps of bf16 between logits from 4 to 8, which these models' largest are.


@pytest.mark.parametrize(
    ("save", "operator"),
    [
        (tiny_models.w8a8, "npu::npu_quant_matmul"),
        (tiny_models.w8a8_llama, "npu::npu_quant_matmul"),
        (tiny_models.experts, "npu::npu_grouped_matmul"),
        (tiny_models.w8a8_experts, "_C_ascend::grouped_matmul_swiglu_quant_weight_nz"),
    ],
    ids=["w8a8", "w8a8_llama", "experts", "w8a8_experts"],
)
def test_tokens_are_the_same_up_to_ties(save, operator, tmp_path):
    save(tmp_path)
    stock, tuned = (
        generate(tmp_path, PROMPTS, tuned, dtype="bfloat16", **GRAPHS) for tuned in (False, True)
    )
    # Its stock rotary embedding rounds three times to our one, and the quantiser magnifies that.
    tie = 2 * TIE if save is tiny_models.w8a8_llama else TIE
    for expected, actual, steps in zip(stock.tokens, tuned.tokens, stock.best_two, strict=True):
        for theirs, ours, scores in zip(expected, actual, steps, strict=True):
            if theirs != ours:
                assert scores[theirs] - scores[ours] <= tie
                break
    assert operator in stock.launched
    assert [(each.op, each.reason) for each in tuned.report if each.backend != "catlass"] == []
    assert not {operator, "aten::matmul", "aten::mm"} & set(tuned.launched)
    assert count_of("rotate_and_cache", tuned.launched) == NEW_TOKENS * LAYERS
    assert tuned.cache_blocks >= 0.99 * stock.cache_blocks
    assert tuned.met_in_requests == []


@pytest.mark.parametrize("save", [tiny_models.deepseek, tiny_models.gemma])
def test_other_architectures_pick_the_tokens_of_transformers(save, tmp_path):
    model = save(tmp_path).float()
    served = generate(tmp_path, PROMPTS, True, dtype="bfloat16", **GRAPHS)
    for prompt, tokens in zip(PROMPTS, served.tokens, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        # Twice the usual tie, as the reference is in float32.
        assert (logits.amax(-1) - logits[range(len(tokens)), tokens]).max() <= 2 * TIE
    assert [(each.op, each.reason) for each in served.report if each.backend != "catlass"] == []
    assert not {"aten::matmul", "aten::mm", "aten::bmm"} & set(served.launched)
    assert served.replays > 0
    assert served.met_in_requests == []
