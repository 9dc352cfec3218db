"""`torch.compile` finds a head and its loss, however they are written."""

import pytest
import torch
import torch.nn.functional as F
from compiling import count_of, launches
from heads import (
    CLASSES,
    assert_as_exact_as_unfused,
    assert_ran_the_head,
    random_head,
    rewritten,
    widened,
)

import torch_npu_inductor
from torch_npu_inductor import linear_log_probs

# Returned logits that get a gradient of their own add a second product, which is rounded too.
TWO_GRADIENTS = 2**0.5


def as_transformers(h, w, y):
    logits = F.linear(h, w)
    shifted = F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(widened(logits).view(-1, CLASSES), shifted.view(-1)), logits


def shifted_logits(h, w, y):
    logits = widened(h @ w.T)[:, :-1].contiguous()
    return F.cross_entropy(logits.transpose(1, 2), y[:, 1:], reduction="none", ignore_index=7)


def weighted_classes(h, w, y):
    logs = F.log_softmax(widened(F.linear(h, w)).flatten(0, 1), dim=1)
    return F.nll_loss(logs, y.flatten(), widened(w[:, 0].detach().abs()))


def linear_cross_entropy(h, w, y):
    return F.linear_cross_entropy(h.flatten(0, 1), w, y.flatten(), reduction="sum")


def by_log_softmax(h, w, y):
    logs = widened(F.linear(h, w)).log_softmax(-1)
    entropy = -(logs.exp() * logs).sum(-1)
    return logs.gather(-1, y[..., None]), entropy


def as_verl(h, w, y):
    logits = widened(F.linear(h, w)).div_((1 + y % 3).unsqueeze(-1) / 2)
    entropy = torch.logsumexp(logits, dim=-1) - torch.sum(
        F.softmax(logits, dim=-1) * logits, dim=-1
    )
    return torch.gather(logits, -1, y.unsqueeze(-1)).squeeze(-1) - logits.logsumexp(-1), entropy


def entropy_for_logging(h, w, y):
    logits = widened(F.linear(h, w))[:, 3:] / 0.7
    with torch.no_grad():
        entropy = (-logits.softmax(-1) * (logits - logits.logsumexp(-1, keepdim=True))).sum(-1)
    return logits.log_softmax(-1).take_along_dim(y[:, 3:, None], -1)[..., 0] * entropy


def capped_and_returned(h, w, y):
    logits = torch.tanh(widened(F.linear(h, w)) / 5) * 5
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1)), logits[:, -1], logits.amax(-1)


FORMS = [
    *(as_transformers, shifted_logits, weighted_classes, linear_cross_entropy, by_log_softmax),
    *(as_verl, entropy_for_logging, capped_and_returned),
]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_found(form):
    most = TWO_GRADIENTS if form is as_transformers else 1.1
    assert_ran_the_head(assert_as_exact_as_unfused(rewritten(form), form, random_head(), most))


def loss_of(logits, y, **options):
    return F.cross_entropy(widened(logits).flatten(0, 1), y.flatten(), **options)


def masked_in_place(h, w, y):
    logits = F.linear(h, w)
    logits[..., :1] = 0
    return loss_of(logits, y)


def targets_change(h, w, y):
    logs, y = widened(F.linear(h, w)).log_softmax(-1), y.clone()
    entropy = (logs.exp() * logs).sum(-1)
    y.clamp_(max=9)
    return logs.gather(-1, y[..., None])[..., 0] + entropy


def half_detached(h, w, y):
    logs = widened(F.linear(h, w)).log_softmax(-1)
    return (logs.exp().detach() * logs).sum(-1)


UNFUSED = {
    "label smoothing": lambda h, w, y: loss_of(F.linear(h, w), y, label_smoothing=0.1),
    "go to `clamp`": lambda h, w, y: loss_of(F.linear(h, w).clamp(max=3), y),
    "are returned": lambda h, w, y: widened(F.linear(h, w)).log_softmax(-1),
    "needs a gradient": lambda h, w, y: loss_of(F.linear(h, w) * w[0, 0], y),
    "before their targets": lambda h, w, y: loss_of(z := F.linear(h, w), z.argmax(-1) * 0),
    "more than one set": lambda h, w, y: loss_of(z := F.linear(h, w), y) + loss_of(z, y // 2),
    "may write": masked_in_place,
    "`relu` may write": lambda h, w, y: (F.relu(z := F.linear(h, w), True), loss_of(z, y)),
    "`clamp_` comes between": targets_change,
    "go to `mul`": half_detached,
}


@pytest.mark.parametrize("reason", UNFUSED)
def test_another_form_stays_as_written_with_its_reason(reason):
    form = UNFUSED[reason]
    launched = assert_as_exact_as_unfused(rewritten(form), form, random_head())
    result = torch_npu_inductor.report()[-1]
    assert (result.op, result.kernel, result.n) == ("linear_log_probs", "unfused", CLASSES)
    assert reason in result.reason
    assert not count_of("logit_gradients", launched)


def test_inductor_takes_any_length_and_spends_nothing_on_unused_logits():
    torch._dynamo.reset()
    compiled = torch.compile(as_transformers, dynamic=True, fullgraph=True)
    assert_ran_the_head(
        assert_as_exact_as_unfused(compiled, as_transformers, random_head(), TWO_GRADIENTS)
    )
    h, w, y = (x.npu().requires_grad_(x.is_floating_point()) for x in random_head(length=29))
    with torch.compiler.set_stance("fail_on_recompile"):
        loss, logits = compiled(h, w, y)
    before, kept = launches(), logits.detach().cpu()
    loss.backward()
    assert not count_of("aten::add", launches() - before)
    assert torch.equal(logits.cpu(), kept)
    loss, logits = compiled(h, w, y)
    logits.div_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("loss", [by_log_softmax, linear_log_probs])
def test_torch_func_keeps_torchs_operators(loss):
    def gradient(h, w, y):
        return torch.func.grad(lambda x: loss(x, w, y)[1].sum())(h)

    assert_as_exact_as_unfused(rewritten(gradient), gradient, random_head(), learning=())


def test_a_hook_on_the_logits_sees_the_gradient_of_the_loss():
    def hooked(h, w, y):
        logits = F.linear(h, w)
        logits.register_hook(lambda grad: grad * 2)
        return loss_of(logits, y)

    assert_as_exact_as_unfused(rewritten(hooked), hooked, random_head())


def test_a_tuning_file_without_the_head_leaves_the_graph_as_written(tmp_path):
    with pytest.warns(match="missing or empty"):
        torch_npu_inductor.enable(mode="strict", tuning_file=tmp_path / "tuning.json")
    launched = assert_as_exact_as_unfused(rewritten(by_log_softmax), by_log_softmax, random_head())
    assert "has no entry" in torch_npu_inductor.report()[-1].reason
    assert not count_of("catlass", launched)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_function_compiles_into_one_graph(mode):
    def unfused(h, w, y):
        log_probs, entropy = by_log_softmax(h, w, y)
        return log_probs[..., 0] * 2, entropy

    def fused(h, w, y):
        log_probs, entropy = linear_log_probs(h, w, y)
        return log_probs * 2, entropy

    torch._dynamo.reset()
    compiled = torch.compile(fused, fullgraph=True, mode=mode)
    for _ in range(3):
        assert_ran_the_head(assert_as_exact_as_unfused(compiled, unfused, random_head()))
    h, w, y = (x.npu().requires_grad_(x.is_floating_point()) for x in random_head())
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(h, w, y + CLASSES)
