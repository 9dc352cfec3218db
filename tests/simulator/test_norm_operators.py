import pytest
import torch
import torch.nn.functional as F
import torch_npu

from torch_npu_inductor.simulator.aten.npu.quant_operators import Forbidden

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
VIEWS = {
    "rows": lambda x: x,
    "batch of one": lambda x: x[None],
    "heads of a merged projection": lambda x: x[:, 16:48].unflatten(1, (4, 8)),
}


def random(*shape, dtype=torch.half, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_norms_match_torchs(view, dtype):
    x, residual = random(5, 64, dtype=dtype), random(5, 64, dtype=dtype, seed=1)
    gamma = random(view(x).shape[-1], dtype=dtype)
    plain = torch_npu.npu_rms_norm(view(x.npu()), gamma.npu(), 0.1)
    *added, total = torch_npu.npu_add_rms_norm(
        view(x.npu()), view(residual.npu()), gamma.npu(), 0.1
    )
    assert torch.equal(total.cpu(), view(x + residual))
    for (y, rstd), source in (plain, view(x).double()), (added, view(x + residual).double()):
        expected = F.rms_norm(source, gamma.shape, gamma.double(), 0.1)
        torch.testing.assert_close(y.cpu(), expected.to(dtype))
        torch.testing.assert_close(rstd.cpu(), (expected / source / gamma)[..., :1].float())
        assert y.is_contiguous()


def test_gamma_chooses_the_axes_that_are_normalised():
    x, gamma = random(3, 4, 8), random(4, 8)
    y, rstd = torch_npu.npu_rms_norm(x.npu(), gamma.npu())
    assert rstd.shape == (3, 1, 1)
    torch.testing.assert_close(y.cpu(), F.rms_norm(x.float(), (4, 8), gamma.float(), 1e-6).half())


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_swiglu_gates_the_second_half_by_the_first(dtype, dim):
    x = random(6, 64, dtype=dtype)
    gate, up = x[:, 8:40].double().chunk(2, dim)
    found = torch_npu.npu_swiglu(x.npu()[:, 8:40], dim)
    torch.testing.assert_close(found.cpu(), (gate * gate.sigmoid() * up).to(dtype))


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda x: torch_npu.npu_rms_norm(x, x[0, :4]), "gamma's shape"),
        (lambda x: torch_npu.npu_rms_norm(x, x[0].float()), "gamma must have the input's dtype"),
        (lambda x: torch_npu.npu_add_rms_norm(x, x[:1], x[0]), "x2 must have x1's shape"),
        (lambda x: torch_npu.npu_swiglu(x, 0), "must be even"),
        (lambda x: torch_npu.npu_swiglu(x.int()), "must be float16"),
    ],
)
def test_what_the_docs_forbid_is_refused(call, rule):
    with pytest.raises(Forbidden, match=rule):
        call(random(3, 8).npu())
