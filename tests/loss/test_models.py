"""`fuse_loss`, and the losses of torch, TRL and verl, each beside its own on the CPU."""

import copy
import inspect
import pickle
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import launches
from heads import (
    CLASSES,
    FEATURES,
    assert_as_exact_as_unfused,
    assert_ran_the_head,
    random_head,
    rewritten,
    widened,
)

import torch_npu_inductor
from torch_npu_inductor import Error, fuse_loss

SIZES = {"vocab_size": CLASSES, "hidden_size": FEATURES, "intermediate_size": 48, "head_dim": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def model_of(kind="qwen3", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.3, **options)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16().npu().train()


def batch():
    tokens = random_head().targets.npu()
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def stepped(model, **more):
    output = model(**batch(), **more)
    output.loss.backward()
    return output, [x.grad.cpu().float() for x in model.parameters() if x.requires_grad]


def assert_alike(fused, plain, **more):
    wanted, gradients = stepped(plain, **more)
    before = launches()
    output, found = stepped(fused, **more)
    assert_ran_the_head(launches() - before)
    torch.testing.assert_close(output.loss.cpu(), wanted.loss.cpu().float(), rtol=2e-3, atol=0)
    for ours, theirs in zip(found, gradients, strict=True):
        assert (ours - theirs).norm() <= 0.03 * theirs.norm()
    return output, wanted


FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 5.0, "attn_logit_softcapping": None},
    "granite": {"logits_scaling": 4.0},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_model_trains_as_it_did_and_has_its_logits_in_evaluation(kind):
    plain = model_of(kind, **FAMILIES[kind])
    fused = fuse_loss(copy.deepcopy(plain))
    output, _ = assert_alike(fused, plain)
    assert output.logits is None and "logits" not in output
    assert_alike(fused, plain, num_items_in_batch=torch.tensor(40))  # A second micro-batch.
    with torch.no_grad():
        ours, theirs = (model.eval()(**batch()).logits.cpu() for model in (fused, plain))
        assert torch.equal(fused(batch()["input_ids"]).logits.cpu(), theirs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_compiler_finds_transformers_loss(kind):
    plain = model_of(kind, use_cache=False, **FAMILIES[kind])
    output, wanted = assert_alike(rewritten(copy.deepcopy(plain)), plain)
    torch.testing.assert_close(output.logits.cpu(), wanted.logits.cpu())


def test_the_logits_may_be_kept_and_the_model_stays_whole():
    plain = model_of()
    fused = fuse_loss(fuse_loss(copy.deepcopy(plain)), return_logits=True)
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert list(fused.state_dict()) == list(plain.state_dict())
    output, wanted = assert_alike(copy.deepcopy(fused), plain)
    torch.testing.assert_close(output.logits.cpu(), wanted.logits.cpu())
    assert all(x.grad is None for x in fused.parameters())
    assert (
        pickle.loads(pickle.dumps(fused.cpu()))(**{k: x.cpu() for k, x in batch().items()}).loss > 0
    )


def test_peft_with_checkpointing():
    import peft

    lora = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    plain = model_of()
    plain.gradient_checkpointing_enable()
    plain = peft.get_peft_model(plain, lora)
    assert_alike(fuse_loss(copy.deepcopy(plain)), plain)


class Clamping(transformers.Qwen3ForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state).clamp(max=1)
        return (self.loss_function(logits, labels, CLASSES),)


class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


def test_what_is_not_followed_is_refused_by_name():
    changes = {
        "a Noisy, has a forward": lambda x: setattr(x.lm_head, "__class__", Noisy),
        "a hook": lambda x: x.lm_head.register_forward_hook(lambda *_: None),
        "not ForCausalLMLoss": lambda x: setattr(x, "loss_function", F.mse_loss),
    }
    for message, change in changes.items():
        change(model := model_of())
        with pytest.raises(Error, match=f"Qwen3ForCausalLM: .*{message}"):
            fuse_loss(model)
    with pytest.raises(Error, match="Qwen3Model: it is no language model"):
        fuse_loss(model.model)
    (model := model_of()).__class__ = Clamping
    head = model.lm_head
    with pytest.raises(Error, match="Clamping: it uses `clamp`"):
        fuse_loss(model)(**batch())
    assert model.lm_head is head


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torchs_chunked_loss(reduction):
    def loss(h, w, y, options=None):
        weights = (1 + torch.arange(CLASSES, device=h.device) % 2).to(h.dtype)
        return F.linear_cross_entropy(
            h.flatten(0, 1), w, y.flatten(), weight=weights, reduction=reduction, options=options
        )

    head = random_head()
    head.targets[0, 0] = -100
    chunked = torch.nn.LinearCrossEntropyOptions()
    assert_ran_the_head(assert_as_exact_as_unfused(lambda *x: loss(*x, chunked), loss, head))
    h, w, y = (x.npu().requires_grad_(x.is_floating_point()) for x in head)
    of_none = loss(h, w, torch.full_like(y, -100), chunked).sum()
    of_none.backward()
    assert of_none.isnan() == (reduction == "mean") and not w.grad.any()


def test_trls_function():
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer import utils

    hidden, weight, targets = random_head()
    weight[9] = weight[3100] = weight[11] = hidden[0, 0] * 2  # The first of equals is the top one.
    hidden[0, 1:3], targets[0, :3] = hidden[0, 0], torch.tensor([9, 11, 3100])
    padded = torch.cat([weight, weight[:3] + 9])

    def call(function, device, outputs):
        operands = (
            hidden.flatten(0, 1).to(device),
            padded.to(device),
            None,
            targets.flatten().to(device),
        )
        return function.apply(*operands, 0.7, 8192, None, 0.5, outputs, None, None, CLASSES)

    asked, before = ("log_probs", "entropy", "mean_logits", "is_top1"), launches()
    found = call(utils._ChunkedLogProbFunction, "npu", asked)
    assert_ran_the_head(launches() - before, backward=False)
    assert found[4][:3].tolist() == [True, False, False]
    wanted = call(ChunkedLogProbFunction, "cpu", asked)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, check_device=False)
    assert call(utils._ChunkedLogProbFunction, "npu", ("log_sum_sq_probs",))[2] is not None
    assert torch_npu_inductor.report()[-1].reason == "TRL asks for log_sum_sq_probs"
    torch_npu_inductor.disable()
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction


# Only the names and parameters that verl 0.9 has. verl itself needs Ray and much more.
VERL = {
    "kernel/linear_cross_entropy": """
        import torch
        class LinearCrossEntropy(torch.autograd.Function):
            def forward(ctx, hidden, weight, labels, temperature, reduction, group): ...
        linear_cross_entropy = LinearCrossEntropy.apply
    """,
    "experimental/torch_functional": """
        import torch
        class FusedLinearForPPOFunction(torch.autograd.Function):
            def forward(ctx, hidden_states, vocab_weights, input_ids, temperature, chunk_size): ...
    """,
}


def test_verls_call_forms(tmp_path, monkeypatch):
    for name, text in VERL.items():
        path = tmp_path / "verl/utils" / f"{name}.py"
        path.parent.mkdir(parents=True)
        path.write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    from verl.utils.experimental.torch_functional import FusedLinearForPPOFunction
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    def unfused(h, w, y):
        logs = (widened(F.linear(h, w)) / 0.7).log_softmax(-1)
        return logs.gather(-1, y[..., None])[..., 0], -(logs.exp() * logs).sum(-1)

    pairs = (
        (
            lambda *x: linear_cross_entropy(*x, 0.7, "none"),
            lambda *x: tuple(y.flatten() for y in unfused(*x)),
        ),
        (lambda *x: FusedLinearForPPOFunction.apply(*x, 0.7, 512)[0], lambda *x: unfused(*x)[0]),
    )
    for fused, plain in pairs:
        assert_ran_the_head(assert_as_exact_as_unfused(fused, plain, random_head()))
    for name in [name for name in sys.modules if name.startswith("verl")]:
        del sys.modules[name]
