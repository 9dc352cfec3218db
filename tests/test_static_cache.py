"""What docs/serve/transformers.md tells a user to do, on a small model."""

import pytest
import torch
import transformers
from compiling import count_of, launches
from torch._dynamo.utils import counters
from torch._inductor import config

import torch_npu_inductor

STEPS = 5
LINEAR_LAYERS = 7 + 1


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@config.patch(max_autotune_gemm_backends="CATLASS")
def test_greedy_tokens_match_the_cpu(compiles, request):
    torch.manual_seed(0)
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 64)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).half().eval()
    prompts = [torch.arange(3, end).unsqueeze(0) for end in (8, 10)]
    options = {"max_new_tokens": STEPS, "eos_token_id": None}
    expected = [model.generate(prompt, **options).tolist() for prompt in prompts]

    options |= {"cache_implementation": "static", "max_cache_len": 16}
    if compiles:
        options["compile_config"] = transformers.CompileConfig(mode="max-autotune")
    request.addfinalizer(torch_npu_inductor.disable)
    torch_npu_inductor.enable(eager=True, mode="predict", fuse_epilogues=False)
    graphs = counters["stats"]["unique_graphs"]
    for prompt, tokens in zip(prompts, expected, strict=True):
        before = launches()
        assert model.npu().generate(prompt.npu(), **options).tolist() == tokens
    assert count_of("catlass", launches() - before) >= STEPS * LINEAR_LAYERS
    assert counters["stats"]["unique_graphs"] - graphs == compiles
