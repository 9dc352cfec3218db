"""The output head alone, forward and backward, beside its matmuls. `bench_steps.py` runs it."""

import functools
import gc
from typing import NamedTuple

import torch
import torch.nn.functional as F
from real_steps import DTYPE, MODELS, TOKENS

import torch_npu_inductor
from torch_npu_inductor import installation
from torch_npu_inductor.comparison import kernel_details, runs

HEADS = "Qwen3-0.6B", "Qwen3-8B"
LONG = 32768


class Cost(NamedTuple):
    ms: float
    held: int
    """Bytes at the peak, beyond the operands and their gradients."""


def cross_entropy(hidden, weight, targets):
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def log_probs(hidden, weight, targets):
    logs = F.linear(hidden, weight).float().log_softmax(-1)
    entropy = -(logs.exp() * logs).sum(-1)
    return -(logs.gather(-1, targets[:, None]).mean() + 0.01 * entropy.mean())


def called(loss, hidden, weight, targets):
    """The same loss, from `linear_log_probs`."""
    picked, entropy = torch_npu_inductor.linear_log_probs(hidden, weight, targets)
    return -(picked.mean() + 0.01 * entropy.mean()) if loss is log_probs else -picked.mean()


def operands_of(name, tokens):
    features, classes = (MODELS[name][1][x] for x in ("hidden_size", "vocab_size"))
    hidden, weight = (
        torch.empty(rows, features, dtype=DTYPE, device="npu") for rows in (tokens, classes)
    )
    return hidden, weight, torch.randint(classes, (tokens,)).to("npu")


def cost_of(loss, hidden, weight, targets):
    learned = [x.detach().requires_grad_() for x in (hidden, weight)]
    gc.collect()
    before = torch.npu.memory_allocated()
    ms, peak = measured(lambda: torch.autograd.grad(loss(*learned, targets), learned))
    return Cost(ms, peak - before - hidden.nbytes - weight.nbytes)


def measured(step):
    """The ms of its kernels, and its peak of memory. The simulator needs only one warm call."""
    if not installation.is_simulated():
        rows, peak = runs.profile(step, 10)
        return sum(x.time_us for x in kernel_details.kernel_times(rows, 10)) / 1e3, peak
    from torch_npu_inductor.simulator import control

    step()
    torch.npu.synchronize()
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    before = control.counters()
    step()
    torch.npu.synchronize()
    return (control.counters() - before).busy_us / 1e3, torch.npu.max_memory_allocated()


def matmuls_ms(hidden, weight):
    """The product and its two gradients, each as one matmul."""
    grad = hidden.new_empty(len(hidden), len(weight))
    pairs = (hidden, weight.T), (grad, weight), (grad.T, hidden)
    return [measured(functools.partial(torch.mm, *x))[0] for x in pairs]


def lines_of(name, mode, has_long):
    operands = operands_of(name, TOKENS)
    (_, features), copy = operands[1].shape, TOKENS * len(operands[1]) * DTYPE.itemsize
    eager = {loss: cost_of(loss, *operands) for loss in (cross_entropy, log_probs)}
    vendors = matmuls_ms(*operands[:2])
    torch_npu_inductor.enable(mode=mode, eager=True)
    plain = list(map(min, vendors, matmuls_ms(*operands[:2])))
    torch_npu_inductor.enable(eager=False)
    times = " + ".join(f"{ms:.2f}" for ms in plain)
    yield f"Hidden size {features}. Each matmul by the faster of the vendor and us: {times} ms"
    cases = [(loss, compiles, True) for loss in eager for compiles in (True, False)]
    for loss, compiles, keeps in (*cases, (log_probs, True, False), (log_probs, False, False)):
        torch_npu_inductor.enable(logits_budget_gib=2 if keeps else 1)
        ours = cost_of(
            torch.compile(loss) if compiles else functools.partial(called, loss), *operands
        )
        way = (
            f"{loss.__name__}, {'compiled' if compiles else 'called'}{', recomputed' * (not keeps)}"
        )
        matmuls, theirs = sum(plain) + plain[0] * (not keeps), eager[loss]
        yield (
            f"  {way:32}{ours.ms:7.2f} ms  ×{ours.ms / matmuls:.2f} of {4 - keeps} matmuls  "
            f"×{ours.ms / theirs.ms:.2f} of eager  "
            f"holds {ours.held / copy:.3f} of the logits, eager {theirs.held / copy:.1f}"
        )
    if has_long:
        torch_npu_inductor.enable(logits_budget_gib=2)
        ours = cost_of(functools.partial(called, log_probs), *operands_of(name, LONG))
        yield f"  {LONG} tokens: {ours.ms:.1f} ms, and holds {ours.held / 2**31:.2f} of the budget"
