"""`linear_log_probs`, without a compiler."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import count_of, launches, run_python
from heads import (
    CLASSES,
    FEATURES,
    assert_as_exact_as_unfused,
    assert_ran_the_head,
    random_head,
    results_of,
    widened,
)
from torch._inductor import config

import torch_npu_inductor
from torch_npu_inductor import Error, linear_log_probs
from torch_npu_inductor.loss import logit_gradients, matmuls
from torch_npu_inductor.loss.matmuls import Chunk, tuned


def unfused(hidden, weight, targets, bias=None, temperature=1.0, softcap=None):
    logits = widened(F.linear(hidden, weight, bias))
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.to(logits)[..., None]
    logs = (logits / temperature).log_softmax(-1)
    picked = logs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    entropy = -(logs.exp() * logs.clamp(min=-1e30)).sum(-1)
    return picked * (targets >= 0), entropy * (targets >= 0)


def check(arguments, pick=slice(None), learning=(0, 1), upstream=None, **options):
    def call(function):
        return lambda h, w, y, bias=None: function(h, w, y, bias=bias, **options)[pick]

    launched = assert_as_exact_as_unfused(
        call(linear_log_probs), call(unfused), arguments, learning=learning, upstream=upstream
    )
    assert_ran_the_head(launched, backward=bool(learning))
    return launched


@pytest.fixture(params=[2.0, 0.0001], ids=["kept", "recomputed"])
def keeps_logits(request):
    torch_npu_inductor.enable(logits_budget_gib=request.param)
    return request.param > 1


@pytest.mark.parametrize("pick", [slice(None), 0, 1], ids=["both", "log-probs", "entropy"])
def test_each_token_has_its_own_upstream_gradient(keeps_logits, pick):
    head = random_head()
    head.targets[0, :3] = torch.tensor([-100, 0, CLASSES - 1])
    launched = check(head, pick)
    matmuls = count_of("catlass", launched) - count_of("_fused", launched)
    assert matmuls == count_of("logit_gradients", launched) * (2 if keeps_logits else 3)


@pytest.mark.parametrize("temperature", [0.7, torch.tensor([[0.5], [2.0]])], ids=["one", "each"])
def test_a_bias_a_cap_and_a_temperature(temperature):
    bias = torch.linspace(-2, 2, CLASSES).bfloat16()
    check((*random_head(), bias), learning=(0, 1, 3), temperature=temperature, softcap=5.0)


@pytest.mark.parametrize("learning", [(0,), (1,), ()], ids=["frozen head", "frozen input", "none"])
def test_only_what_is_needed_is_computed(learning):
    launched = check(random_head(), learning=learning)
    assert count_of("catlass", launched) - count_of("_fused", launched) == 2 * len(learning)


@pytest.mark.parametrize("suits", [True, False])
def test_logits_that_are_kept_take_one_launch_if_the_kernel_suits_them(monkeypatch, suits):
    monkeypatch.setattr(matmuls, "_keeps_its_pace", lambda *_: suits)
    assert count_of("_fused", check(random_head())) == (1 if suits else 2)


def with_logits(logits, targets, dtype=torch.bfloat16):
    """A head whose every token has exactly these."""
    hidden, weight = torch.zeros(len(targets), FEATURES), torch.zeros(len(logits), FEATURES)
    hidden[:, 0], weight[:, 0] = 1, logits
    return hidden.to(dtype), weight.to(dtype), torch.tensor(targets)


def sure_of_class_5():
    logits = torch.full((CLASSES,), 5.0)
    logits[5] += math.log(999 * CLASSES)
    return logits


EXTREMES = {
    "all -200": (torch.full((CLASSES,), -200.0), [0, 3200]),
    "129 classes": (torch.full((129,), -20.0), [128, 0]),
    "p = 0.999": (sure_of_class_5(), [5]),
    "p = 0": (sure_of_class_5() * 40, [6, 5]),
    "only the last has a label": (torch.linspace(-3, 3, CLASSES), [-100] * 40 + [CLASSES - 1]),
    "all ignored": (torch.linspace(-3, 3, CLASSES), [-100, -100]),
}


@pytest.mark.parametrize("case", EXTREMES)
def test_extremes(keeps_logits, case):
    check(with_logits(*EXTREMES[case]), upstream=torch.tensor(1.0))


def test_a_bias_may_mask_whole_chunks():
    head, bias = random_head(), torch.zeros(CLASSES).bfloat16()
    bias[:3100] = -torch.inf
    check((*head[:2], head.targets % 100 + 3100, bias), softcap=None)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_with_a_loss_scale(dtype):
    head = random_head(dtype=dtype)
    check(head, pick=0, upstream=torch.tensor(65536 / head.targets.numel()))


def test_sums_across_chunks_are_in_float32():
    torch_npu_inductor.enable(logits_budget_gib=0)
    hidden, weight, targets = with_logits(torch.zeros(512 * 256), [0])
    weight[1:, 1] = 1.0078125
    launched = check((hidden, weight, targets), pick=0, learning=(0,), upstream=torch.tensor(1.0))
    assert count_of("logit_gradients", launched) == 512


def test_offsets_do_not_overflow_past_two_billion_logits():
    hidden, weight, targets = (x[:5].npu() for x in with_logits(torch.arange(5.0), [0, 1, 2, 3, 4]))
    logits = hidden.new_empty_strided((5, 5), (2**29 + 16, 1))
    chunk, statistics = Chunk(5, 5, FEATURES, hidden.dtype, False), torch.empty(3, 5, 1).npu()
    before = launches()
    tuned(chunk.statistics(False, 0.0), hidden.device)(hidden, weight.T, *statistics, out=logits)
    ones, shifts = torch.ones(5).npu(), statistics[0, :, 0]
    tokens = logit_gradients.Tokens(targets, None, shifts, ones, None, -ones)
    logit_gradients.write(logits, logits, tokens, 0, 0.0)
    assert_ran_the_head(launches() - before)
    assert logits[4].tolist() == pytest.approx([*(math.exp(z - 4) for z in range(4)), -1], rel=0.01)


def on_npu(head):
    return [x.npu().requires_grad_(x.is_floating_point()) for x in head]


def test_autocast_takes_float32_operands():
    def under_autocast(function):
        def call(h, w, y):
            with torch.autocast(h.device.type, torch.bfloat16):
                return function(h, w, y)

        return call

    functions = map(under_autocast, (linear_log_probs, unfused))
    assert_ran_the_head(assert_as_exact_as_unfused(*functions, random_head(dtype=torch.float32)))


def test_backward_twice_adds_the_same_again_and_a_second_derivative_raises(keeps_logits):
    hidden, weight, targets = on_npu(random_head())
    loss, seen = sum(linear_log_probs(hidden, weight, targets)).sum(), []
    weight.register_hook(lambda grad: seen.append(grad.cpu()))
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert torch.equal(*seen) and torch.equal(weight.grad.cpu(), 2 * seen[0])
    with pytest.raises(Error, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_strided_operands_and_a_tied_weight():
    def tied(function):
        return lambda h, w, y: function(
            (h + w[y])[:, ::2], w.T.contiguous().T, y.int().T[::2].T.long()
        )

    assert_ran_the_head(
        assert_as_exact_as_unfused(tied(linear_log_probs), tied(unfused), random_head())
    )


@pytest.mark.parametrize("target", [CLASSES, -1, 2**40])
def test_a_target_out_of_range_is_an_error_that_harms_nothing(target):
    hidden, weight, targets = on_npu(random_head())
    bad = targets.clone()
    bad[1, 2] = target
    with pytest.raises(IndexError, match=f"Target {target} of token 13 .* 0 to {CLASSES - 1}"):
        linear_log_probs(hidden, weight, bad)
    assert linear_log_probs(hidden, weight, targets)[0].isfinite().all()


BAD_CALLS = {
    "classes, features": lambda h, w, y: linear_log_probs(h, w.T, y),
    "one for each token": lambda h, w, y: linear_log_probs(h, w, y[0]),
    "one floating-point dtype": lambda h, w, y: linear_log_probs(h.float(), w, y),
    "one device": lambda h, w, y: linear_log_probs(h, w, y.cpu()),
    "above 0": lambda h, w, y: linear_log_probs(h, w, y, temperature=0),
    "broadcast": lambda h, w, y: linear_log_probs(h, w, y, temperature=y[:, 0] + 1.0),
    "gets no gradient": lambda h, w, y: linear_log_probs(h, w, y, temperature=w[0, 0]),
    "for each class": lambda h, w, y: linear_log_probs(h, w, y, bias=w[0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_names_its_cause(message):
    with pytest.raises(Error, match=message):
        BAD_CALLS[message](*on_npu(random_head()))


def test_no_tokens_and_the_cpu_take_torchs_operators():
    hidden, weight, targets = on_npu(random_head())
    assert linear_log_probs(hidden[:0], weight, targets[:0])[1].shape == (0, 11)
    found, wanted = (results_of(x, random_head(), torch.clone) for x in (linear_log_probs, unfused))
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-2)


def test_without_kernels_of_ours_it_is_as_exact(monkeypatch):
    monkeypatch.setattr(logit_gradients.KERNEL, "get", lambda *_: None)
    torch_npu_inductor.enable(max_candidates=2)
    with config.patch(max_autotune_gemm_backends="ATEN"):
        launched = assert_as_exact_as_unfused(
            *(
                lambda *x, f=f: f(*x, temperature=0.7, softcap=5.0)
                for f in (linear_log_probs, unfused)
            ),
            random_head(),
        )
    assert not count_of("catlass", launched)
    assert "not among the backends" in torch_npu_inductor.report()[-1].reason


def test_it_is_tuned_once_and_replays_from_a_file(tmp_path):
    file, first = tmp_path / "tuning.json", len(torch_npu_inductor.report())
    torch_npu_inductor.enable(mode="tune", tuning_file=file)
    for length in (11, 12):
        check(random_head(length))
    torch_npu_inductor.enable(mode="strict")
    check(random_head())
    results = torch_npu_inductor.report()[first:]
    assert [x.source for x in results[3:]] == ["cached"] * 3
    assert [x.kernel for x in results[3:]] == [x.kernel for x in results[:3]]


def test_it_holds_one_copy_of_the_logits_or_one_chunk(keeps_logits):
    hidden, weight, targets = on_npu(random_head(length=32, classes=40000))
    for _ in range(2):  # The first call builds the kernels.
        hidden.grad = weight.grad = None
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        sum(linear_log_probs(hidden, weight, targets)).sum().backward()
    held = torch.npu.max_memory_allocated() - before - weight.nbytes
    copies = held / (targets.numel() * len(weight) * 2)
    assert 1 < copies < 1.2 if keeps_logits else copies < 0.2


@pytest.mark.long
@pytest.mark.simulator
def test_on_ascend_950():
    arguments = "-m", "pytest", "-q", __file__, "-k", "both or a_cap or extremes or mask"
    done = run_python(*arguments, check=False, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
    assert done.returncode == 0, done.stdout
