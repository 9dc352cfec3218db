"""A pretrained model in fp16 gives the same greedy tokens with and without tuned kernels."""

import pytest
from huggingface_hub import hf_hub_download
from serving.engine import NEW_TOKENS, NO_GRAPHS, UNCOMPILED_GRAPHS, generate
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = 30
# n and k of q/k/v, the attention's output, gate/up, down, and the head.
LINEAR_LAYERS = {(960, 576), (576, 576), (3072, 576), (576, 1536), (49152, 576)}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return [tokenizer.encode(text).ids for text in ("The capital of France is", "One, two, three,")]


@pytest.fixture(scope="module")
def stock(prompts):
    return generate(MODEL, prompts, tuned=False, dtype="float16", **NO_GRAPHS)


def test_vllm_alone_makes_sense(stock, tokenizer):
    assert [tokenizer.decode(tokens[:1]) for tokens in stock.tokens] == [" Paris", " four"]
    assert stock.launched["aten::matmul"] == NEW_TOKENS * (4 * BLOCKS + 1)


def test_an_engine_spares_the_host_without_being_asked(stock):
    assert not stock.binds_cpus and stock.memory_share < 0.05


@pytest.mark.parametrize("mode", [NO_GRAPHS, UNCOMPILED_GRAPHS], ids=["eager", "graphs"])
def test_every_linear_layer_is_tuned_and_nothing_else_changes(mode, prompts, stock):
    tuned = generate(MODEL, prompts, tuned=True, dtype="float16", **mode)
    assert tuned.tokens == stock.tokens
    assert (tuned.replays > 0) == (mode is UNCOMPILED_GRAPHS)
    assert {(each.n, each.k) for each in tuned.report if each.backend == "catlass"} == LINEAR_LAYERS
    ours = sum(count for name, count in tuned.launched.items() if name.startswith("catlass"))
    assert (ours, tuned.launched.get("aten::matmul")) == (stock.launched["aten::matmul"], None)
    if mode is NO_GRAPHS:  # This run measured every kernel while vLLM watched the memory's peak.
        assert {each.source for each in tuned.report} == {"measured"}
        assert tuned.cache_blocks >= 0.99 * stock.cache_blocks
