"""Quantised weights and a mixture of experts, in bf16 and in graphs."""

import pytest
from serving import tiny_models
from serving.engine import GRAPHS, generate

PROMPTS = [[5, 6, 7, 8, 9], list(range(100, 108))]
TIE = 2**-4  # Two steps of bf16 between logits from 4 to 8, which these models' largest are.


@pytest.mark.parametrize(
    ("save", "operator"),
    [(tiny_models.w8a8, "npu_quant_matmul"), (tiny_models.experts, "npu_grouped_matmul")],
    ids=["w8a8", "experts"],
)
def test_tokens_are_the_same_up_to_ties(save, operator, tmp_path):
    save(tmp_path)
    stock, tuned = (
        generate(tmp_path, PROMPTS, tuned, dtype="bfloat16", **GRAPHS) for tuned in (False, True)
    )
    for expected, actual, steps in zip(stock.tokens, tuned.tokens, stock.best_two, strict=True):
        for theirs, ours, scores in zip(expected, actual, steps, strict=True):
            if theirs != ours:
                assert scores[theirs] - scores[ours] <= TIE
                break
    assert f"npu::{operator}" in stock.launched
    assert [(each.op, each.reason) for each in tuned.report if each.backend != "catlass"] == []
    assert not {f"npu::{operator}", "aten::matmul", "aten::mm"} & set(tuned.launched)
    assert tuned.cache_blocks >= 0.99 * stock.cache_blocks
