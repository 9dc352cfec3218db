"""Every way to write a matmul reaches a kernel, and gives what the CPU gives."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_matches, count_of, launches, seeded
from eager_mode import on_device, run_and_check

import torch_npu_inductor
from torch_npu_inductor.device.formats import in_fractals
from torch_npu_inductor.eager.forms import forms
from torch_npu_inductor.ops import operators

X, W, BIAS = seeded(20, 48), seeded(40, 48), seeded(40)
X3, W3, X4 = seeded(3, 5, 48), seeded(3, 48, 40), seeded(2, 6, 3, 48)


def into(function, *shape):
    def call(*inputs):
        out = inputs[0].new_empty(shape)
        assert function(*inputs, out=out) is out
        return out

    return call


def in_place(name):
    def call(c, a, b):
        c = c.clone()
        assert getattr(c, name)(a, b, beta=0.5, alpha=-2) is c
        return c

    return call


FORMS = {
    "linear": (F.linear, X, W),
    "linear with a bias": (F.linear, X, W, BIAS),
    "linear on three axes": (F.linear, X3, W),
    "linear on three axes with a bias": (F.linear, X3, W, BIAS),
    "the last token": (lambda x, w: F.linear(x[:, -1:], w), X3, W),
    "rows that must be copied": (lambda x, w: x.transpose(0, 1) @ w.T, X3, W),
    "mm": (torch.mm, X, W.T),
    "vector by matrix": (torch.matmul, X[0], W.T),
    "matrix by vector": (torch.matmul, X, W[0]),
    "vector by vector": (torch.matmul, X[0], W[0]),
    "vector by batch": (torch.matmul, X[0], W3),
    "matrix by batch": (torch.matmul, X, W3),
    "batches": (torch.matmul, X3, W3),
    "heads": (lambda x: x @ x.mT, X4),
    "heads that must be copied": (lambda x: x.transpose(1, 2) @ x.permute(0, 2, 3, 1), X4),
    "broadcast heads": (torch.matmul, X4, seeded(2, 1, 48, 8)),
    "einsum": (lambda x, w: torch.einsum("bmk,bkn->bmn", x, w), X3, W3),
    "mm out=": (into(torch.mm, 20, 40), X, W.T),
    "mm out= to be resized": (into(torch.mm, 0), X, W.T),
    "matmul out=": (into(torch.matmul, 3, 5, 40), X3, W.T),
    "addmm out=": (into(torch.addmm, 20, 40), BIAS, X, W.T),
    "bmm out=": (into(torch.bmm, 3, 5, 40), X3, W3),
    "addmm_": (in_place("addmm_"), seeded(20, 40), X, W.T),
    "baddbmm_": (in_place("baddbmm_"), seeded(3, 5, 40), X3, W3),
    "beta = 0": (lambda c, a, b: torch.addmm(c / 0, a, b, beta=0), BIAS, X, W.T),
    "padded rows": (torch.mm, seeded(21, 70)[1:, 3:51], W.T),
    "an expanded batch": (torch.bmm, X3, W3[:1].expand(3, -1, -1)),
    "one tensor thrice": (lambda x: torch.addmm(x, x, x), seeded(24, 24)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_runs(form):
    run_and_check(*FORMS[form]).assert_ran_catlass()


def test_every_operator_of_the_registry_has_its_forms():
    found = {(form.target, form.writes) for form in forms()}
    targets = [target for each in operators().values() for target in each.targets]
    assert {(target, None) for target in targets} <= found
    assert {(torch.ops.aten.addmm.default, writes) for writes in ("out", "self")} <= found


def test_operands_that_were_one_tensor_are_told_apart_later():
    x, y = seeded(24, 24), seeded(24, 24, seed=1)
    run_and_check(lambda x: x @ x, x).assert_ran_catlass()
    assert count_of("catlass", run_and_check(torch.matmul, x, y).launched) == 1


def test_scalars_are_part_of_a_signature():
    for alpha in 2, 3, 2.5:
        run = run_and_check(lambda *x, alpha=alpha: torch.addmm(*x, alpha=alpha), BIAS, X, W.T)
        run.assert_ran_catlass()


LEFT = {
    "no unit stride": (torch.mm, seeded(40, 96)[::2, ::2], W.T),
    "one of its sizes is 0": (torch.addmm, BIAS, X[:, :0], W.T[:0]),
    "differ in dtype": (lambda x, w: torch.mm(x, w if x.is_npu else w.half()), X, W.T.float()),
    "no CATLASS kernels for int32": (torch.mm, X.mul(9).int(), W.T.mul(9).int()),
    "rows are not contiguous": (lambda x, w: torch.mm(x, w, out=x.new_empty(40, 20).T), X, W.T),
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_vendor_runs_with_a_reason(reason):
    run_and_check(*LEFT[reason]).assert_ran_aten(reason)


def test_an_output_that_overlaps_an_input_only_now_goes_to_the_vendor():
    both, a, b = (on_device(x) for x in (seeded(39, 40), X, W.T))
    c = both[:20]
    expected = torch.addmm(c, a, b, out=torch.empty_like(c)).cpu()
    before = launches()
    assert_matches(torch.addmm(c, a, b, out=c), expected)
    assert count_of("catlass", launches() - before) == 1
    with pytest.warns(UserWarning, match="overlaps an input"):
        torch.addmm(c, a, b, out=both[19:])
    assert count_of("catlass", launches() - before) == 1
    assert "overlaps an input" in torch_npu_inductor.report()[-1].reason


def test_a_weight_in_fractals_is_told_from_a_plain_one_and_from_its_reshape():
    x, plain = on_device(X), on_device(W)
    for weight in plain, in_fractals(plain), plain, in_fractals(plain):
        before = launches()
        assert_matches(F.linear(x, weight), F.linear(X, W))
        assert count_of("catlass", launches() - before) == 1
    with pytest.warns(UserWarning, match="only a part"):
        part = in_fractals(on_device(torch.cat([W, W])))[40:]
        assert_matches(F.linear(x, part), F.linear(X, W))


@pytest.mark.parametrize("rows", [(20,), (4, 5)])
def test_int8_as_vllm_calls_it(rows):
    a, b = seeded(*rows, 64).mul(100).char(), seeded(64, 32).mul(100).char()
    scale = seeded(32, dtype=torch.bfloat16).abs() / 1e3

    def quantised(a, b, scale):
        return torch.ops.npu.npu_quant_matmul(a, in_fractals(b), scale, output_dtype=15)

    def reference(a, b, scale):
        return (a.float() @ b.float() * scale).bfloat16()

    run_and_check(quantised, a, b, scale, reference=reference).assert_ran_catlass()


def test_a_router_with_a_wider_output():
    def router(x, w):
        return torch.mm(x, w.T, out_dtype=torch.float32)

    run_and_check(router, X, W, reference=lambda x, w: x.float() @ w.T.float()).assert_ran_catlass()


def test_an_operator_that_the_vendor_lacks():
    a, b = seeded(20, 64).mul(100).char(), seeded(64, 32).mul(100).char()
    run_and_check(torch._int_mm, a, b).assert_ran_catlass()


def test_experts_as_vllm_calls_them():
    def grouped(x, w, sizes):
        options = {"split_item": 2, "group_type": 0, "group_list_type": 1}
        (out,) = torch.ops.npu.npu_grouped_matmul([x], [w], group_list=sizes, **options)
        return out

    def reference(x, w, sizes):
        return torch.cat(
            [rows @ each for rows, each in zip(x.split(sizes.tolist()), w, strict=True)]
        )

    run_and_check(
        grouped, X, W3, torch.tensor([7, 0, 13]), reference=reference
    ).assert_ran_catlass()


BAD = {
    "sizes": lambda x, w: x @ w,
    "sizes in mm": lambda x, w: torch.mm(x, w),
    "the CPU": lambda x, w: torch.mm(x, w.T.cpu()),
    "a bias": lambda x, w: torch.addmm(x[0], x, w.T),
    "batches": lambda x, w: torch.bmm(x[None], w.T.expand(2, -1, -1)),
    "a scalar": lambda x, w: x[0, 0] @ w,
    "the dtype of out": lambda x, w: torch.mm(x, w.T, out=x.new_empty(20, 40).int()),
    "in place on a row": lambda x, w: w[:, 0].addmm_(x, w.T),
}


@pytest.mark.parametrize("mistake", BAD)
def test_a_mistake_raises_what_it_raises_without_us(mistake):
    def raised():
        with pytest.raises(Exception) as caught:
            BAD[mistake](on_device(X), on_device(W))
        torch.npu.synchronize()
        return caught.type, str(caught.value).partition("\n")[0]

    first, second = raised(), raised()
    torch_npu_inductor.disable()
    assert first == second == raised()
