"""The usual ways to train and to run a model, compiled."""

import copy
import functools
import json

import pytest
import torch
import transformers
from compiling import ONLY_CATLASS, assert_matches, count_of, launches, seeded
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import torch_npu_inductor

floats = functools.partial(seeded, dtype=torch.float32)


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def untuned():
    """For what does not depend on our kernels."""
    with config.patch(max_autotune_gemm=False):
        yield


def on_both(model):
    return copy.deepcopy(model).to("npu"), model


def gradients(model):
    return tuple(each.grad for each in model.parameters() if each.requires_grad)


def new_results(run):
    first = len(torch_npu_inductor.report())
    run()
    return torch_npu_inductor.report()[first:]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_weights_gradient_has_the_weights_layout(autocast, by_columns, untuned):
    def loss(x, w):
        with torch.autocast(x.device.type, torch.bfloat16, autocast):
            return (nn.functional.linear(x, w) * nn.functional.linear(x.flip(0), w)).float().sum()

    x, weight = floats(2, 8, 16), floats(16, 24).T if by_columns else floats(24, 16)
    w, strides = (weight.T.npu().T if by_columns else weight.npu()).requires_grad_(), []
    w.register_hook(lambda gradient: strides.append(gradient.stride()))
    torch.compile(loss)(x.npu(), w).backward()
    loss(x, weight.requires_grad_()).backward()
    assert strides == [weight.stride()]
    dtype = torch.bfloat16 if autocast else torch.float32
    assert_matches(w.grad.to(dtype), weight.grad.to(dtype))


def test_a_file_with_the_gradient_as_autograd_wrote_it_still_serves_strictly(tmp_path, monkeypatch):
    layer, x = nn.Linear(16, 24, bias=False).half().npu(), seeded(2, 8, 16).npu()

    def step():
        torch.compile(layer, options=ONLY_CATLASS)(x).backward(seeded(2, 8, 24).npu())

    torch_npu_inductor.enable(tuning_file=tmp_path / "tuning.json")
    with monkeypatch.context() as patch, config.patch(fx_graph_cache=False):
        patch.setattr("torch_npu_inductor.inductor.joint.gradients._transpose", lambda _: False)
        assert [(each.m, each.n) for each in new_results(step)] == [(16, 24)] * 2
    for mode, sizes in ("strict", (16, 24)), ("tune", (24, 16)), ("strict", (24, 16)):
        torch_npu_inductor.enable(mode=mode)
        with config.patch(fx_graph_cache=False):
            _, backward = new_results(step)
        assert (backward.backend, backward.m, backward.n) == ("catlass", *sizes)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_cross_entropys_gradient_is_one_kernel(reduction):
    loss = functools.partial(nn.functional.cross_entropy, reduction=reduction)
    compiled, upstream = torch.compile(loss), floats(6) if reduction == "none" else floats()
    for targets in torch.tensor([0, 128, -100, 5, 5, 64]), torch.full((6,), -100):
        logits = floats(6, 129) * 20
        ours, theirs = logits.npu().requires_grad_(), logits.clone().requires_grad_()
        value, before = compiled(ours, targets.npu()), launches()
        value.backward(upstream.npu())
        assert not count_of("aten::nll", launches() - before)
        loss(theirs, targets).backward(upstream)
        assert_matches(ours.grad, theirs.grad)


class Scope:
    active = None


def test_a_checkpoint_compiles_if_it_restores_what_it_sets(untuned):
    scope, (layer, reference), x = Scope(), on_both(nn.Linear(16, 16)), floats(8, 16)

    def scoped(x):
        before, scope.active = scope.active, {"layer": layer}
        out = scope.active["layer"](x).sin()
        scope.active = before
        return out

    compiled = torch.compile(lambda x: checkpoint(scoped, x, use_reentrant=False), fullgraph=True)
    compiled(x.npu()).sum().backward()
    reference(x).sin().sum().backward()
    assert_matches(gradients(layer), gradients(reference))
    assert scope.active is None


@pytest.mark.parametrize("effect", ["attribute", "list"])
def test_a_checkpoint_with_a_lasting_effect_has_it_twice_as_in_eager(effect, untuned, capfd):
    scope, seen, layer = Scope(), [], nn.Linear(16, 16).npu()

    def noting(x):
        if effect == "attribute":
            scope.active = (scope.active, x)
        else:
            seen.append(x)
        return layer(x).sin()

    torch_npu_inductor.inductor.escapes._said.clear()
    compiled = torch.compile(lambda x: checkpoint(noting, x + 1, use_reentrant=False))
    for _ in range(2):
        scope.active, seen[:] = None, []
        compiled(floats(8, 16).npu()).sum().backward()
        assert len(seen) == 2 or (scope.active[0] is not None and scope.active[0][0] is None)
    (line,) = (x for x in capfd.readouterr().err.splitlines() if "outside any graph" in x)
    assert "test_recipes.py" in line
    assert "side effect" in line


@pytest.mark.parametrize("escapes", [False, True])
def test_a_graph_break_is_mentioned_only_if_a_matmul_escapes(escapes, untuned, capfd):
    outside = torch.compiler.disable((lambda x: x @ x) if escapes else (lambda x: x + x))
    torch_npu_inductor.inductor.escapes._said.clear()
    x = floats(8, 8).npu()
    torch.compile(lambda x: outside(x @ x) @ x)(x)
    torch.mm(x, x)
    assert capfd.readouterr().err.count("outside any graph") == escapes


def two_layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2)))


@pytest.mark.filterwarnings("ignore:.*inline_inbuilt_nn_modules")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_micro_batches_add_up_with_captured_graphs(reentrant, untuned):
    model, reference = on_both(two_layers())
    layers = [torch.compile(layer, mode="reduce-overhead") for layer in model]
    skips = counters["inductor"]["cudagraph_skips"]

    def forward(x):
        for layer in layers:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x

    # At first there is nothing to add, so that graphs are being replayed when there is.
    for step, micro_batches in enumerate([1, 1, 1, 3, 2]):
        model.zero_grad()
        reference.zero_grad()
        for seed in range(micro_batches):
            x = floats(8, 16, seed=10 * step + seed)
            forward(x.npu().requires_grad_()).square().sum().backward()
            reference(x).square().sum().backward()
        assert_matches(gradients(model), gradients(reference))
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=1)]
)
def test_a_compiled_optimizer_follows_the_cpu(kind):
    models = on_both(nn.Linear(4, 4))
    ours, theirs = (kind(model.parameters(), lr=0.01) for model in models)
    for model, step in zip(models, (torch.compile(ours.step), theirs.step), strict=True):
        for seed in range(3):
            for each in model.parameters():
                each.grad = floats(*each.shape, seed=seed).to(each.device)
            step()
    assert_matches(*(tuple(x.detach() for x in model.parameters()) for model in models))


@pytest.mark.thorough
def test_flex_attention_takes_a_block_mask():
    inputs = [seeded(1, 1, 128, 64, seed=seed) for seed in range(3)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device="npu")
    out = torch.compile(flex_attention)(*(x.npu() for x in inputs), block_mask=mask)
    assert_matches(out, nn.functional.scaled_dot_product_attention(*inputs, is_causal=True))


@pytest.mark.thorough
def test_a_loop_over_experts_is_a_grouped_kernel_forward_and_backward():
    import transformers.integrations.moe  # noqa: F401  It defines the operator.

    def experts(x, weights, offsets):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.mT, offsets)

    offsets, results = torch.tensor([5, 5, 19], dtype=torch.int32), []
    first, before = len(torch_npu_inductor.report()), launches()
    for run, device in (torch.compile(experts, options=ONLY_CATLASS), "npu"), (experts, "cpu"):
        leaves = [x.to(device).requires_grad_() for x in (seeded(24, 32), seeded(3, 48, 32))]
        out = run(*leaves, offsets.to(device))
        upstream = seeded(24, 48).to(device)
        results.append((out.detach(), *torch.autograd.grad(out, leaves, upstream)))
    assert_matches(*results)
    found = torch_npu_inductor.report()[first:]
    assert [(x.op, x.backend) for x in found] == [("npu_grouped_matmul", "catlass")] * 3
    assert all(count_of(x.kernel, launches() - before) for x in found)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*inline_inbuilt_nn_modules")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_mixture_of_experts_runs_and_can_be_compared(dtype, mode):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = transformers.Qwen3MoeModel(transformers.Qwen3MoeConfig(**SMALL, **sizes))
    block, reference = on_both(model.layers[0].mlp.to(dtype).requires_grad_(False))
    compiled, x = torch.compile(block, mode=mode), seeded(1, 8, 64, dtype=dtype)
    with config.patch(max_autotune_gemm_backends="CATLASS"):
        results = new_results(lambda: compiled(x.npu()))
        for _ in range(2):
            assert_matches(compiled(x.npu()), reference(x))
        found = torch_npu_inductor.compare(lambda: compiled(x.npu()), steps=1)
    assert [each.backend for each in results if "grouped" in each.op] == ["catlass"] * 2
    assert found.launches < found.baseline_launches


SMALL = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "qwen3": {},
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6},
}


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpointed_model_is_one_graph_and_follows_the_cpu(family, untuned):
    fields = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    model, reference = on_both(transformers.AutoModelForCausalLM.from_config(fields).train())
    model.activation_checkpointing_enable()
    compiled, tokens = torch.compile(model, fullgraph=True), torch.randint(3, 64, (2, 12))
    for mask in torch.ones_like(tokens), (torch.arange(12) < torch.tensor([[12], [7]])).long():
        losses = []
        for run, device in (compiled, "npu"), (reference, "cpu"):
            run.zero_grad()
            inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask}
            loss = run(**{name: x.to(device) for name, x in inputs.items()}, use_cache=False).loss
            loss.backward()
            losses.append(loss.detach())
        assert_matches((losses[0], *gradients(model)), (losses[1], *gradients(reference)))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*inline_inbuilt_nn_modules")
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_compiles_its_step_and_gives_the_cpus_tokens(family, untuned):
    sizes = {**SMALL, **FAMILIES[family], "initializer_range": 0.2}
    fields = transformers.AutoConfig.for_model(family, **sizes)
    model, reference = on_both(transformers.AutoModelForCausalLM.from_config(fields).eval())
    tokens, mask = torch.randint(3, 64, (2, 4)), torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    options = {"max_new_tokens": 5, "eos_token_id": None, "cache_implementation": "static"}
    graphs = counters["stats"]["unique_graphs"]
    expected = reference.generate(tokens, attention_mask=mask, **options)
    assert counters["stats"]["unique_graphs"] == graphs
    assert_matches(model.generate(tokens.npu(), attention_mask=mask.npu(), **options), expected)
    assert counters["stats"]["unique_graphs"] > graphs


@pytest.mark.thorough
def test_checkpointed_lora_layers_are_tuned_and_follow_the_cpu(fusion_pays):
    import peft

    base = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SMALL)).train()
    base.activation_checkpointing_enable()
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model, reference = on_both(peft.get_peft_model(base, adapters))
    tokens = torch.randint(64, (2, 8))
    torch_npu_inductor.enable(mode="predict", fuse_epilogues=False)
    compiled = torch.compile(model)
    for _ in range(2):
        model.zero_grad()
        before = launches()
        compiled(input_ids=tokens.npu(), labels=tokens.npu(), use_cache=False).loss.backward()
    launched = launches() - before
    reference(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    assert_matches(gradients(model), gradients(reference))
    assert count_of("catlass", launched) >= 2 * 11
    assert not count_of("aten::matmul", launched) + count_of("aten::mm", launched)


def plain_mm(m=24, **options):
    torch._dynamo.reset()
    a, b = seeded(m, 32), seeded(32, 16)
    (result,) = new_results(
        lambda: assert_matches(torch.compile(torch.mm, **options)(a.npu(), b.npu()), a @ b)
    )
    return result


@config.patch(max_autotune_gemm_backends="CATLASS")
def test_any_mode_tunes_unless_a_switch_is_set_to_off(monkeypatch):
    assert plain_mm().backend == "catlass"
    for name in "max_autotune", "max_autotune_gemm":
        assert "is off" in plain_mm(options={name: False}).reason
        with config.patch({name: False}):
            assert "is off" in plain_mm().reason
        with monkeypatch.context() as patch:
            patch.setenv(f"TORCHINDUCTOR_{name.upper()}", "0")
            assert "is off" in plain_mm().reason
        assert plain_mm(options={name: True}).backend == "catlass"
        assert plain_mm().backend == "catlass"
    torch_npu_inductor.disable()
    with config.patch(max_autotune=True):
        pass
    torch_npu_inductor.enable(max_candidates=2)
    assert plain_mm().backend == "catlass"


def test_strict_mode_asks_a_plain_compile_only_of_a_file_that_could_hold_it(tmp_path):
    path = tmp_path / "tuning.json"
    torch_npu_inductor.enable(tuning_file=path)
    plain_mm()
    torch_npu_inductor.enable(mode="strict")
    with pytest.raises(Exception, match="No winner for"):
        plain_mm(m=25)
    older = json.loads(path.read_text())
    older["covers"]["ways_in"].remove("implicit")
    (path := tmp_path / "older.json").write_text(json.dumps(older))
    torch_npu_inductor.enable(tuning_file=path)
    assert "strict mode measures nothing" in plain_mm(m=25).reason
    layer, x = nn.Linear(32, 16).half().npu(), seeded(25, 32).npu()
    saving = torch.compile(lambda: checkpoint(layer, x, use_reentrant=False), mode="max-autotune")
    assert {each.source for each in new_results(saving)} == {"untuned"}
    with pytest.raises(Exception, match="No winner for"):
        plain_mm(m=25, mode="max-autotune")
