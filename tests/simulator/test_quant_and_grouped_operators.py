import pytest
import torch
import torch_npu
from compiling import launches, seeded
from quant_grouped_cases import (
    QUANT_FORMS,
    assert_rounded,
    biases,
    grouped_product,
    integers,
    on_npu,
    quant_extras,
    quant_product,
    scales,
)
from torch import bfloat16, float16, float32, int8, int32

from torch_npu_inductor.simulator import control
from torch_npu_inductor.simulator.aten.npu.quant_operators import Forbidden
from torch_npu_inductor.simulator.runtime import NotSimulated

SIZES = [5, 0, 18, 1]


def quant_matmul(a, b, scale, pertoken_scale=None, bias=None, offset=None, output_dtype=float16):
    a, b, scale, tokens, bias, offset = on_npu(a, b, scale, pertoken_scale, bias, offset)
    return torch_npu.npu_quant_matmul(
        a, b, scale, pertoken_scale=tokens, bias=bias, offset=offset, output_dtype=output_dtype
    )


def grouped_matmul(**arguments):
    arguments = {"split_item": 2, "group_type": 0, "group_list_type": 1, **arguments}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            arguments[name] = value.npu() if name == "group_list" else on_npu(value)
    (out,) = torch_npu.npu_grouped_matmul(**arguments)
    return out


@pytest.mark.parametrize("form", QUANT_FORMS, ids=str)
def test_quant_matmul_in_every_documented_form(form):
    operands = integers(2, 7, 40), integers(9, 40).T, *quant_extras(7, 9, form)
    out = quant_matmul(*operands, output_dtype=form[0])
    assert out.dtype == form[0]
    assert_rounded(out, quant_product(*operands, form[0]))


def test_an_int32_output_is_exact_and_unscaled():
    a, b = torch.full((1, 2049), 127, dtype=int8), torch.full((2049, 1), 127, dtype=int8)
    out = quant_matmul(a, b, scales(1), bias=torch.tensor([2], dtype=int32), output_dtype=int32)
    assert out.item() == 2049 * 127 * 127 + 2


@pytest.mark.parametrize(
    ("round_mode", "bits"),
    [(0, [0x3F800000, 0x3F802000, 0xBF800000]), (1, [0x3F800000, 0x3F804000, 0xBF802000])],
)
def test_scales_are_encoded_in_19_bits(round_mode, bits):
    scale = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, -1 - 3 * 2**-12]).npu()
    encoded = torch_npu.npu_trans_quant_param(scale, round_mode=round_mode)
    assert encoded.tolist() == [1 << 46 | value for value in bits]


def test_dynamic_quant_scales_each_token():
    x = torch.tensor([[254, -3, 1], [0, 0, 0], [-1, 0.25, 0]], dtype=bfloat16).npu()
    values, scale = torch_npu.npu_dynamic_quant(x)
    assert values.tolist() == [[127, -2, 0], [0, 0, 0], [-127, 32, 0]]
    assert scale.tolist() == pytest.approx([2, 0, 1 / 127])


@pytest.mark.parametrize(
    ("change", "error", "rule"),
    [
        ({"scale": scales(3)}, Forbidden, "scale's shape"),
        ({"scale": scales(9, dtype=bfloat16)}, Forbidden, "scale must be one of"),
        ({"pertoken_scale": scales(6)}, Forbidden, "pertoken_scale's shape"),
        ({"pertoken_scale": scales(7, dtype=float16)}, Forbidden, "must be float32"),
        ({"bias": seeded(9)}, Forbidden, "bias must be one of"),
        ({"bias": biases(7, 9, dtype=int32)}, Forbidden, "the bias's shape"),
        ({"offset": scales(9)}, Forbidden, "takes an offset"),
        ({"output_dtype": float32}, Forbidden, "does not give"),
        ({"a": integers(7, 41)}, Forbidden, "agree in k"),
        ({"a": integers(0, 40)}, Forbidden, "empty"),
        ({"b": integers(40, 65536), "scale": scales(1)}, Forbidden, "65535"),
        ({"output_dtype": None}, NotSimulated, "an int8 output"),
        ({"b": integers(40, 9, dtype=int32)}, NotSimulated, "torch.int32"),
    ],
)
def test_quant_matmul_refuses(change, error, rule):
    with pytest.raises(error, match=rule):
        quant_matmul(**{"a": integers(7, 40), "b": integers(40, 9), "scale": scales(9), **change})


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.parametrize(("dtype", "bias"), [(float16,) * 2, (bfloat16, float32), (float32, None)])
def test_groups_along_m(dtype, bias, counted):
    x, weight = seeded(26, 40, dtype=dtype), seeded(4, 9, 40, dtype=dtype).mT
    bias, sizes = biases(4, 9, dtype=bias), torch.tensor(SIZES)
    listed = {"group_list": sizes if counted else sizes.cumsum(0), "group_list_type": counted}
    out = grouped_matmul(x=x, weight=weight, bias=bias, **listed)
    assert out.shape == (26, 9)
    assert_rounded(out[:24], grouped_product(x, weight, SIZES, bias=bias))


def test_groups_along_k():
    x, weight = seeded(24, 7).T, seeded(24, 9)
    out = grouped_matmul(x=x, weight=weight, group_list=torch.tensor(SIZES), group_type=2)
    assert_rounded(out, grouped_product(x, weight, SIZES))


def test_int8_groups():
    x, weight, bias = integers(24, 40), integers(4, 40, 9), biases(4, 9, dtype=int32)
    scale, tokens = scales(4, 9, dtype=bfloat16), scales(24)
    extras = {"scale": scale, "per_token_scale": tokens, "bias": bias, "output_dtype": bfloat16}
    out = grouped_matmul(x=x, weight=weight, group_list=torch.tensor(SIZES), **extras)
    assert_rounded(out, grouped_product(x, weight, SIZES, scale, tokens, bias))


@pytest.mark.parametrize(
    ("change", "error", "rule"),
    [
        ({"group_list": torch.tensor(SIZES, dtype=int32)}, Forbidden, "int64"),
        ({"group_list": torch.tensor(SIZES[:3])}, Forbidden, "one matrix for each group"),
        ({"group_list": torch.zeros(1025).long()}, Forbidden, "1024 groups"),
        ({"x": seeded(40, 24).T}, Forbidden, "may not be transposed"),
        ({"group_type": None}, Forbidden, "group_type"),
        ({"group_type": 2, "weight": seeded(40, 9)}, Forbidden, "x must be transposed"),
        ({"split_item": 0}, Forbidden, "split_item"),
        ({"bias": seeded(4, 9, dtype=float32)}, Forbidden, "bias must be one of"),
        ({"scale": scales(4, 9)}, Forbidden, "scale must be one of"),
        (
            {"weight": integers(4, 40, 2, dtype=int32), "scale": scales(4, 1, 16)},
            NotSimulated,
            "int32",
        ),
        ({"act_type": 1}, NotSimulated, "act_type"),
        ({"group_type": -1}, NotSimulated, "a tensor for each group"),
    ],
)
def test_grouped_matmul_refuses(change, error, rule):
    given = {"x": seeded(24, 40), "weight": seeded(4, 40, 9), "group_list": torch.tensor(SIZES)}
    with pytest.raises(error, match=rule):
        grouped_matmul(**given | change)


@pytest.mark.parametrize("sizes", [[5, -1, 0, 0], [5, 0, 18, 2]])
def test_a_bad_group_list_is_a_device_error(sizes):
    out = grouped_matmul(x=seeded(24, 40), weight=seeded(4, 40, 9), group_list=torch.tensor(sizes))
    try:
        with pytest.raises(RuntimeError, match="negative size, or groups beyond the 24"):
            out.cpu()
    finally:
        control.clear_error(0)


def test_empty_groups_cost_no_time():
    x, weight = (torch.empty(shape, device="npu").half() for shape in [(8, 1024), (8, 1024, 1024)])

    def simulated_us(sizes):
        group_list = torch.tensor(sizes).npu()
        torch.npu.synchronize()
        before = control.counters(0).busy_us
        with control.timing_only():
            torch_npu.npu_grouped_matmul(
                [x], [weight], group_list=group_list, split_item=2, group_type=0, group_list_type=1
            )
            torch.npu.synchronize()
        return control.counters(0).busy_us - before

    assert simulated_us([8, 0, 0, 0, 0, 0, 0, 0]) < simulated_us([1] * 8)


def test_torchs_grouped_mm_is_one_mm_for_each_group_as_on_a_card():
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "PrivateUse1")
    a, b = seeded(24, 40, dtype=bfloat16), seeded(4, 40, 16, dtype=bfloat16)
    operands = on_npu(a, b, torch.tensor(SIZES).cumsum(0).int())
    before = launches()
    out = torch._grouped_mm(*operands)
    assert (launches() - before)["aten::mm"] == len(SIZES)
    assert_rounded(out, grouped_product(a, b, SIZES))
