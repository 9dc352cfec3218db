import pytest
import torch
import torch.nn.functional as F
import torch_npu
from compiling import seeded

from torch_npu_inductor.simulator import control
from torch_npu_inductor.simulator.operands import Operand
from torch_npu_inductor.simulator.runtime import NotSimulated

X = seeded(6, 8, dtype=torch.float32)
INDEX = torch.arange(32).view(4, 8) * 5 % 6
IMAGES = seeded(2, 4, 9, 9, dtype=torch.float32)

CALLS = {
    "numbers": lambda x, i: (2 - x, x % 0.3, 2**x, i & 3, x * torch.tensor(2.0), x.clamp(min=0)),
    "reductions": lambda x, i: (x.max(1), torch.var_mean(x), x.sum().item(), x.argsort(0)),
    "factories": lambda x, i: (torch.arange(5, device=x.device), x.new_ones(2), x.new_zeros(3)),
    "indexing": lambda x, i: (x[i], x[i.cpu()], x.index_put((i[0],), x[0], accumulate=True)),
    "sizes from values": lambda x, i: (x[x > 0], i.unique(), F.one_hot(i), torch.equal(x, x)),
    "in place": lambda x, i: (x.t()[1:].mul_(2), x.masked_fill_(x > 1, 0), x),
    "zeroing": lambda x, i: (x[1].zero_(), x[:, 2].zero_(), x[3].fill_(-0.0).signbit(), x),
    "out": lambda x, i: (
        torch.mm(x, x.t(), out=x.new_empty(0)),
        torch.nonzero(i, out=i[:0].clone()),
    ),
    "two outs": lambda x, i: torch.max(x, 1, out=(x.new_empty(0), i.new_empty(0))),
    "resize": lambda x, i: x.resize_(10_000)[:48],
    "empty": lambda x, i: (x[:0] @ x.t(), x[:, :0] @ x[:, :0].t(), x[:0].sum(), x[:0].cpu()),
    "to the host": lambda x, i: (x.t().to("cpu", torch.half), torch.zeros(8, 6).t().copy_(x)),
    "from the host": lambda x, i: x.t().copy_(torch.arange(6)),
    "lists": lambda x, i: (torch.cat([x, x]), torch._foreach_add([x, x], 1)),
    "copying a list": lambda x, i: (torch._foreach_copy_([x[0], x[1]], [X[5], x[4]]), x),
    "conjugates": lambda x, i: (torch.complex(x, x).conj().cpu(), torch.complex(x, x).conj().imag),
    "matmuls": lambda x, i: (x @ x[0], torch.einsum("ij,kj", x, x), i.int() @ i.int().t()),
}

DIFFERENTIABLE = {
    "matmul": lambda x: x @ x[0, 0] + x[0, 0] @ x + (x @ x[0, 0, 0])[..., None] + x @ x[:1],
    "convolution": lambda x: F.max_pool2d(F.conv2d(x, x[:, :, :3, :3], padding=1), 2),
    "batch norm": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4), training=True) * x,
    "layer norm": lambda x: F.gelu(F.layer_norm(x, (9,), x[0, 0, 0], x[0, 0, 1])),
    "softmax": lambda x: x.softmax(1).gather(1, (x > 0).long()),
    "losses": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().abs(), x[0, 0].detach()),
    "causal attention": lambda x: attend(x[:, :, :5], x, x, is_causal=True),
    "masked attention": lambda x: attend(x, x * 2, x, attn_mask=x[0, 0] > -0.5, scale=0.7),
    "fully masked rows": lambda x: attend(x, x, x, attn_mask=(x[0, 0, :, :1] > 0).expand(9, 9)),
    "grouped attention": lambda x: attend(x, x[:, :2], x[:, 2:], enable_gqa=True),
}


def attend(query, key, value, **options):
    return F.scaled_dot_product_attention(query[..., :8], key[..., 1:], value[..., :8], **options)


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


@pytest.mark.parametrize("name", CALLS)
def test_operators_match_the_cpu_on_a_device_that_is_not_current(name):
    before = control.counters(0)
    assert_same(CALLS[name](X.to("npu:1"), INDEX.to("npu:1")), CALLS[name](X.clone(), INDEX))
    assert torch.npu.current_device() == 0
    assert (control.counters(0) - before).launches == {}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_the_cpu(name):
    def value_and_gradient(x):
        y = DIFFERENTIABLE[name](x.requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), x)

    before = control.counters()
    actual = value_and_gradient(IMAGES.npu())
    assert_same(actual, value_and_gradient(IMAGES.clone()), rtol=1e-3, atol=1e-3)
    fused = [task for task in (control.counters() - before).launches if "attention" in task]
    assert len(fused) == (2 if "attention" in name or "masked" in name else 0)


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND"])
def test_fused_attention_takes_every_dense_layout(layout):
    def arrange(x):
        x = x.transpose(1, 2)
        return {"BSND": x, "BSH": x.flatten(2), "SBH": x.flatten(2).transpose(0, 1)}[layout]

    q, k, v = IMAGES, IMAGES[:, :2], IMAGES[:, 2:]
    on_device = [arrange(x).npu() for x in (q, k, v)]
    actual = torch_npu.npu_fusion_attention(*on_device, 4, layout, scale=1 / 3)[0]
    assert_same(actual, arrange(F.scaled_dot_product_attention(q, k, v, enable_gqa=True)))


def test_attention_drops_the_same_weights_going_back():
    value = torch.eye(8, device="npu").expand(1, 1, 8, 8).clone().requires_grad_()
    query = torch.zeros(1, 1, 8, 8, device="npu")
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    assert set(weights.flatten().tolist()) == {0, 0.25}
    weights.backward(value.detach())
    assert_same(value.grad, weights.mT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_matmul_rounds_once(dtype):
    a, b, bias = seeded(5, 4096, dtype=dtype), seeded(4096, 7, dtype=dtype), seeded(7, dtype=dtype)
    expected = torch.addmm(bias.float(), a.float(), b.float()).to(dtype)
    assert torch.equal(torch.addmm(bias.npu(), a.npu(), b.npu()).cpu(), expected)


def test_batch_norm_updates_16_bit_statistics():
    mean, variance = torch.zeros(4).half().npu(), torch.ones(4).half().npu()
    F.batch_norm(IMAGES.half().npu() + 1, mean, variance, training=True, momentum=1.0)
    assert_same(mean.float(), IMAGES.mean((0, 2, 3)) + 1, atol=2e-3, rtol=0)


def test_a_large_fill_zeroes_exactly_its_bytes():
    buffer = torch.ones(17 << 20, dtype=torch.uint8, device="npu")
    buffer[3:-5].zero_()
    assert buffer.cpu().nonzero().flatten().tolist() == [0, 1, 2, *range(len(buffer))[-5:]]


def test_copies_cross_between_devices():
    moved = X.npu().t().to("npu:1", torch.half)
    assert moved.device == torch.device("npu:1")
    assert_same(moved, X.t().half())


def test_queued_work_ignores_the_modes_of_whoever_waits_for_it():
    x = X.npu()
    product = x @ x.t()
    with torch._subclasses.FakeTensorMode(), torch.autocast("cpu"), torch.device("meta"):
        torch.npu.synchronize()
    assert_same(product, X @ X.t())


def test_a_scalar_on_the_cpu_is_read_at_the_call():
    factor = torch.tensor(2.0)
    doubled = X.npu() * factor
    factor.fill_(9)
    assert_same(doubled, X * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + X, RuntimeError, "same device.*cpu and npu:0"),
        (lambda x: x @ X.t().to("npu:1"), RuntimeError, "same device.*npu:0 and npu:1"),
        (lambda x: x @ x, RuntimeError, "6x8 and 6x8"),
        (lambda x: x.normal_(generator=torch.Generator()), RuntimeError, "'npu' device type"),
        (lambda x: torch_npu.npu_iou(x, x), NotSimulated, "npu_iou is not simulated"),
        (lambda x: torch_npu.npu_fusion_attention(x, x, x, 1, "TND"), NotSimulated, "layout TND"),
    ],
)
def test_a_bad_call_fails_at_once_and_leaves_the_device_usable(call, error, message):
    x = X.npu()
    with pytest.raises(error, match=message):
        call(x)
    assert_same(x + 1, X + 1)


def test_an_index_out_of_range_is_a_device_error():
    picked = X.npu()[torch.tensor([6]).npu()]
    with pytest.raises(RuntimeError, match=r"aten::index failed.*out of bounds"):
        picked.cpu()


def test_an_operator_that_torch_npu_lacks_falls_back_to_the_cpu_as_on_a_card():
    a = INDEX.char()
    before = control.counters()
    assert_same(torch._int_mm(a.npu(), a.t().npu()), a.int() @ a.int().t())
    assert "aten::_int_mm" not in (control.counters() - before).launches


def test_the_device_has_its_own_random_state():
    torch.manual_seed(7)
    cpu_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = torch.randn(64, device="npu"), torch.randn(64, device="npu")
    torch.npu.set_rng_state(state)
    assert torch.equal(torch.randn(64, device="npu"), first)
    assert not torch.equal(first, second)
    own = torch.Generator("npu").manual_seed(7)
    assert torch.equal(torch.randn(64, device="npu", generator=own), first)
    assert torch.equal(torch.randn(64, device="npu"), second)
    assert 0.3 < F.dropout(torch.ones(500, device="npu")).bool().float().mean() < 0.7
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_fractal_nz_is_really_stored_in_fractals():
    weight = seeded(20, 40)
    torch.npu.config.allow_internal_format = True
    try:
        cast = torch_npu.npu_format_cast(weight.npu(), 29)
        filled = torch.empty_like(cast).copy_(weight)
    finally:
        torch.npu.config.allow_internal_format = False
    strips = F.pad(weight, (0, 8, 0, 12)).view(32, 3, 16).transpose(0, 1)
    for packed in cast, filled:
        assert torch_npu.get_npu_format(packed) == 29
        assert_same(packed, weight)
        stored = Operand(packed.data_ptr(), torch.half, (3, 32, 16), (512, 16, 1)).on_host()
        assert torch.equal(stored, strips)
        assert_same(weight.npu() @ packed.t(), (weight.float() @ weight.float().t()).half())
