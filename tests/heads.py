"""Runs a loss on the device and in float64. Shared by the tests of the output head."""

from typing import NamedTuple

import torch
from compiling import count_of, launches
from torch._dynamo.backends.debugging import aot_eager

import torch_npu_inductor

# Tests share these, and so their kernels. The classes make a whole chunk and a ragged one.
BATCH, LENGTH, FEATURES, CLASSES = 2, 11, 32, 3205


class Head(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    targets: torch.Tensor


def random_head(length=LENGTH, classes=CLASSES, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(length)
    hidden = torch.randn(BATCH, length, FEATURES, generator=generator)
    weight = torch.randn(classes, FEATURES, generator=generator) / 3
    targets = torch.randint(classes, (BATCH, length), generator=generator)
    return Head(hidden.to(dtype), weight.to(dtype), targets)


def in_float64(x):
    return x.double() if x.is_floating_point() else x


def results_of(function, arguments, place, learning=(0, 1), upstream=None):
    """Its outputs, and then the gradients for a different upstream one of each element."""
    given = [place(x.clone()).requires_grad_(i in learning) for i, x in enumerate(arguments)]
    outputs = function(*given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    total, generator = 0, torch.Generator().manual_seed(0)
    for output in outputs:
        weights = (
            torch.randint(-4, 5, output.shape, generator=generator) / 4
            if output.dim()
            else torch.tensor(1.5)
        )
        total = (
            total + (output * (weights if upstream is None else upstream).to(output.device)).sum()
        )
    if learning:
        total.backward()
    found = *outputs, *(given[i].grad for i in learning)
    return [x.detach().cpu().double() for x in found]


def assert_as_exact_as_unfused(fused, unfused, arguments, most=1.1, **options):
    """Against float64, with a tenth to spare: the two round the same values, in another order."""
    exact = results_of(unfused, arguments, in_float64, **options)
    theirs = results_of(unfused, arguments, torch.clone, **options)
    before = launches()
    ours = results_of(fused, arguments, lambda x: x.to("npu"), **options)
    for own, other, wanted in zip(ours, theirs, exact, strict=True):
        assert own.shape == wanted.shape
        error, their_error = (float((x - wanted).norm()) for x in (own, other))
        assert error <= most * their_error + 1e-6 * wanted.norm(), (error, their_error)
    return launches() - before


def assert_ran_the_head(launched, backward=True):
    fused = [x for x in torch_npu_inductor.report() if "entropy" in x.epilogue]
    assert any(count_of(x.kernel, launched) for x in fused), launched
    assert bool(count_of("logit_gradients", launched)) == backward
    assert not any(count_of(x, launched) for x in ("log_softmax", "nll_loss"))


def rewritten(function, **options):
    """Through our rewrite and AOTAutograd, but not through Inductor, which takes seconds."""
    from torch_npu_inductor.inductor import head  # The other tests also run on older releases.

    torch._dynamo.reset()

    def backend(module, inputs):
        return head.compiled_with_heads(module, lambda: aot_eager(module, inputs))

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))
