"""int8 and grouped matmuls through torch.compile."""

import pytest
import torch
import torch_npu
from compiling import ONLY_CATLASS, Compiled, count_of, launches, run_python, seeded
from quant_grouped_cases import (
    assert_rounded,
    biases,
    grouped_product,
    in_fractals,
    integers,
    on_npu,
    quant_extras,
    quant_product,
    scales,
)
from torch import bfloat16, float16, float32, int32, int64
from torch._inductor.utils import run_and_get_code

import torch_npu_inductor
from catlass_templates import DType
from catlass_templates.usual_problems import (
    GROUPED_MATMUL,
    GROUPED_MM,
    QUANT_MATMUL,
    dense_problem,
)
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.ops.reference import Reference

SIZES = [19, 0, 40, 5]
PER_TOKEN = bfloat16, float32, float32, bfloat16
WITH_VENDOR = {"max_autotune": True}


def compile_and_run(function, *inputs, options=ONLY_CATLASS, **compile_options):
    """The output, and what ran for it."""
    torch._dynamo.reset()
    first, inputs = len(torch_npu_inductor.report()), on_npu(*inputs)
    compiled = torch.compile(function, options=options, fullgraph=True, **compile_options)
    _, code = run_and_get_code(compiled, *inputs)
    before = launches()
    out = compiled(*inputs)
    count = len(torch_npu_inductor.report()) - first
    return out, Compiled(compiled, "\n".join(code), first, count, launches() - before)


def assert_only_catlass(run, matmuls=1):
    run.assert_ran_catlass(matmuls)
    assert not any(count_of(name, run.launched) for name in ("_matmul", "aten::mm", "memcpy"))


def quant_linear(dtype):
    def linear(x, weight, scale, tokens, bias):
        return torch_npu.npu_quant_matmul(
            x, weight, scale, pertoken_scale=tokens, bias=bias, output_dtype=dtype
        )

    return linear


def quant_operands(m, form=PER_TOKEN, batch=(), per_tensor=False):
    return integers(*batch, m, 72), integers(40, 72).T, *quant_extras(m, 40, form, per_tensor)


def experts(group_type=0, **more):
    def layer(x, weight, group_list, scale=None, tokens=None, bias=None):
        lists = {"scale": scale, "per_token_scale": tokens, "bias": bias}
        given = {name: [tensor] for name, tensor in lists.items() if tensor is not None}
        settings = {"split_item": 2, "group_type": group_type, **given, **more}
        return torch_npu.npu_grouped_matmul([x], [weight], group_list=group_list, **settings)[0]

    return layer


def expert_operands(sizes=SIZES, dtype=bfloat16, index=int64):
    x, weight = seeded(sum(sizes), 72, dtype=dtype), seeded(4, 40, 72, dtype=dtype).mT
    return x, weight, torch.tensor(sizes).cumsum(0).to(index)


@pytest.mark.parametrize(
    ("form", "batch", "per_tensor"),
    [
        (PER_TOKEN, (), False),
        (PER_TOKEN, (2,), True),
        ((float16, int64, None, int32), (), False),
        ((float16, float32, None, None), (2, 3), True),
    ],
)
def test_quant_matmul(form, batch, per_tensor):
    operands = quant_operands(21, form, batch, per_tensor)
    out, run = compile_and_run(quant_linear(form[0]), *operands)
    assert_only_catlass(run)
    assert_rounded(out, quant_product(*operands, form[0]))
    (result,) = run.results
    assert (result.op, result.dtype, result.n, result.k) == ("npu_quant_matmul", "int8", 40, 72)
    assert result.m * result.batch == out.numel() // 40
    assert result.candidates[0].kernel == "npu.npu_quant_matmul"
    assert result.aten_time_us > 0
    assert not any(candidate.rejected for candidate in result.candidates[1:])


def test_a_linear_layer_that_quantises_its_input_serves_any_m():
    def linear(x, weight, scale):
        values, tokens = torch_npu.npu_dynamic_quant(x)
        return quant_linear(bfloat16)(values, weight, scale, tokens, None)

    torch_npu_inductor.enable(max_candidates=1, dynamic_m=(16, 256))
    weight, scale = integers(72, 40), scales(40, size=2**-7)
    _, run = compile_and_run(linear, seeded(8, 72, dtype=bfloat16), weight, scale, dynamic=True)
    assert [result.m for result in run.results[0].ranges] == [8, 16, 256]
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in 3, 300, 17:
            inputs, before = on_npu(seeded(m, 72, dtype=bfloat16), weight, scale), launches()
            out = run.function(*inputs)
            assert count_of("_int8", launches() - before) == 1
            assert torch.equal(out.cpu(), linear(*inputs).cpu())


@pytest.mark.parametrize("counted", [0, 1])
def test_grouped_matmul_with_a_bias(counted):
    x, weight, ends = expert_operands(dtype=float16)
    bias, group_list = biases(4, 40, dtype=float16), torch.tensor(SIZES) if counted else ends
    layer = experts(group_list_type=counted)
    out, run = compile_and_run(layer, x, weight, group_list, None, None, bias)
    assert_only_catlass(run)
    assert_rounded(out, grouped_product(x, weight, SIZES, bias=bias))
    (result,) = run.results
    assert (result.op, result.m, result.batch) == ("npu_grouped_matmul", 64, 4)


def test_int8_experts():
    x, weight, group_list = integers(64, 72), integers(4, 72, 40), torch.tensor(SIZES)
    extras = scales(4, 40, dtype=bfloat16), scales(64), biases(4, 40, dtype=int32)
    layer = experts(group_list_type=1, output_dtype=bfloat16)
    out, run = compile_and_run(layer, x, weight, group_list, *extras)
    assert_only_catlass(run)
    assert_rounded(out, grouped_product(x, weight, SIZES, *extras))


def test_groups_along_k():
    x, grad = seeded(64, 72, dtype=bfloat16).T, seeded(64, 40, dtype=bfloat16)
    out, run = compile_and_run(experts(group_type=2), x, grad, torch.tensor(SIZES).cumsum(0))
    assert_only_catlass(run)
    assert_rounded(out, grouped_product(x, grad, SIZES))


def test_grouped_mm_and_its_backward_graph():
    x, weight, offsets = expert_operands(index=int32)
    grad, on_device = seeded(64, 40, dtype=bfloat16), on_npu(x, weight, offsets)
    leaves = [tensor.requires_grad_() for tensor in on_device[:2]]
    torch._dynamo.reset()
    first = len(torch_npu_inductor.report())
    compiled = torch.compile(lambda *args: torch._grouped_mm(*args), options=WITH_VENDOR)
    torch.autograd.grad(compiled(*on_device), leaves, grad.npu())
    grad_on_device, before = grad.npu(), launches()
    out = compiled(*on_device)
    x_grad, weight_grad = torch.autograd.grad(out, leaves, grad_on_device)
    run = Compiled(compiled, "", first, 3, launches() - before)
    assert_only_catlass(run, matmuls=3)
    assert all("no graph can capture" in result.candidates[0].rejected for result in run.results)
    assert_rounded(out, grouped_product(x, weight, SIZES))
    assert_rounded(x_grad, grouped_product(grad, weight.mT, SIZES))
    assert_rounded(weight_grad, grouped_product(x.T, grad, SIZES))


@pytest.mark.parametrize(
    ("layer", "index"), [(lambda *args: torch._grouped_mm(*args), int32), (experts(), int64)]
)
def test_a_captured_graph_follows_each_new_group_list(layer, index):
    _, run = compile_and_run(layer, *expert_operands(index=index))
    static, graph = on_npu(*expert_operands(index=index)), torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream()):
        out = run.function(*static)
    for sizes in [0, 64, 0, 0], [16, 16, 31, 1]:
        x, weight, group_list = expert_operands(sizes, index=index)
        static[2].copy_(group_list)
        before = launches()
        graph.replay()
        assert count_of("_grouped", launches() - before) == 1
        assert_rounded(out, grouped_product(x, weight, sizes))


def test_max_autotune_mode_with_any_number_of_tokens():
    torch_npu_inductor.enable(max_candidates=1, dynamic_m=(2, 256))
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: torch._grouped_mm(*x), mode="max-autotune", dynamic=True)
    for sizes in SIZES, SIZES[::-1], [1, 2, 3, 58], [0, 0, 2, 0], [100, 1, 0, 200]:
        operands = expert_operands(sizes, index=int32)
        assert_rounded(compiled(*on_npu(*operands)), grouped_product(*operands[:2], sizes))
    assert [result.backend for result in torch_npu_inductor.report()[-1].ranges] == ["catlass"] * 3


def left_to_the_vendor():
    x, weight, ends = expert_operands()
    matmul, plain = quant_linear(bfloat16), (integers(8, 72), integers(72, 40))
    float_bias = biases(4, 40, dtype=float32)
    return [
        (quant_linear(int32), (*plain, scales(40), None, None), "whole fractals"),
        (matmul, quant_operands(8, batch=(2, 2)), "more than one batch axis"),
        (experts(), (x, weight, ends, None, None, float_bias), "the bias's dtype"),
        (experts(), (x[:0], weight, ends * 0), "one of its sizes is 0"),
        (torch.ops.aten._grouped_mm, (x.view(4, 16, 72), weight), "along m or k"),
    ]


@pytest.mark.parametrize(("function", "operands", "reason"), left_to_the_vendor())
def test_other_forms_run_on_the_vendors_operator(function, operands, reason):
    out, run = compile_and_run(lambda *args: function(*args), *operands)
    (result,) = run.results
    assert result.backend == "aten"
    assert reason in result.reason
    assert not count_of("catlass", run.launched)
    assert torch.equal(out.cpu(), function(*on_npu(*operands)).cpu())


def only_on_a_card():
    x, weight, ends = expert_operands()
    a, b, scale = integers(64, 72), integers(72, 40), scales(40)

    def with_offset(a, b, scale):
        return torch_npu.npu_quant_matmul(a, b, scale, offset=scale)

    def in_lists(x, weight):
        return torch_npu.npu_grouped_matmul([x, x], [weight[0], weight[1]], group_type=-1)

    def with_a_python_list(x, weight):
        matrices = [weight[0], weight[1]]
        return torch_npu.npu_grouped_matmul([x], matrices, group_list=[9, 64], split_item=2)

    matmul, int4 = quant_linear(float16), (a.view(int32), b.T.contiguous().view(int32).T)
    return [
        (with_offset, (a, b, scale), "take no offset"),
        (matmul, (*int4, scale, None, None), "take int8, not int32"),
        (matmul, (a.view(2, 32, 72), b, scale, scales(64), None), "pertoken_scale is not (m,)"),
        (in_lists, (x, weight), "one x, one weight"),
        (with_a_python_list, (x, weight), "a tensor as group_list"),
        (experts(act_type=1), (x, weight, ends), "take no act_type"),
        (experts(group_list_type=2), (x, weight, ends), "group_list_type of 0 or 1"),
        (experts(), (x, weight[0], ends), "other axes"),
        (experts(), (x, weight, ends, scales(4, 40)), "other dtypes without"),
        (experts(), (x, weight, ends, None, None, scale), "a row for each group"),
        (experts(), (x, integers(4, 72, 40), ends), "differ in dtype"),
        (experts(), (x, weight, ends.to(torch.int16)), "no CATLASS kernels for int16"),
    ]


@pytest.mark.parametrize(("function", "operands", "reason"), only_on_a_card())
def test_forms_that_the_simulated_vendor_refuses_still_reach_it(function, operands, reason):
    with pytest.raises(torch_npu_inductor.Error, match=r"npu::npu_\w+_matmul"):
        compile_and_run(function, *operands)
    result = torch_npu_inductor.report()[-1]
    assert (result.backend, result.kernel) == ("aten", f"npu.{result.op}")
    assert reason in result.reason


@pytest.mark.parametrize(("enabled_ops", "backend"), [("mm", "aten"), ("grouped_mm", "catlass")])
def test_torch_npus_name_for_the_grouped_operator(enabled_ops, backend, monkeypatch):
    monkeypatch.setattr("torch_npu._inductor.config.catlass.catlass_enabled_ops", enabled_ops)
    _, run = compile_and_run(experts(), *expert_operands())
    assert run.results[0].backend == backend
    assert count_of("catlass", run.launched) == (backend == "catlass")


def test_without_max_autotune_nothing_changes():
    operands = quant_operands(8)
    out, run = compile_and_run(quant_linear(bfloat16), *operands, options={"max_autotune": False})
    assert "max-autotune is off" in run.results[0].reason
    assert run.launched["npu::npu_quant_matmul"] == 1
    assert_rounded(out, quant_product(*operands, bfloat16))


def test_a_call_that_the_kernel_refuses_falls_back():
    x, weight, scale, tokens, bias = quant_operands(8)
    _, run = compile_and_run(quant_linear(bfloat16), x, weight, scale, tokens, bias)
    assert_only_catlass(run)
    inputs, before = on_npu(x, weight, scale, tokens, bias), launches()
    inputs[0] = in_fractals(inputs[0])
    with pytest.warns(UserWarning, match="FRACTAL_NZ"):
        out = run.function(*inputs)
    assert (launches() - before)["npu::npu_quant_matmul"] == 1
    assert run.results[0].kernel == "npu.npu_quant_matmul"
    assert_rounded(out, quant_product(x, weight, scale, tokens, bias, bfloat16))


@pytest.mark.parametrize(
    ("op", "dtype", "layout"),
    [
        (QUANT_MATMUL, DType.INT8, "NT"),
        (GROUPED_MATMUL, DType.INT8, "NN"),
        (GROUPED_MATMUL, DType.FLOAT16, "TN"),
        (GROUPED_MM, DType.BFLOAT16, "NT"),
    ],
)
def test_the_reference_on_the_host_agrees_with_the_vendor_and_can_fail(op, dtype, layout):
    problem = dense_problem(op, 48, 40, 72, dtype, layout, groups=1 if op == QUANT_MATMUL else 4)
    vendor = operator_for(problem)
    operands = vendor.operands(problem, torch.device("npu:0"))
    operands.fill()
    tensors = operands.tensors
    on_host = vendor.product_on_host(problem, tensors.map(torch.Tensor.cpu))
    assert 0.5 < on_host.float().std() < 2
    reference = Reference(operands, vendor.product(problem, tensors))
    for factor in 1, 1.05:
        operands.fenced_outputs[0].poison()
        tensors.out.copy_(on_host * factor)
        assert (reference.fault() is None) == (factor == 1)


@pytest.mark.long
@pytest.mark.simulator
def test_on_ascend_950():
    tests = [f"{__file__}::{name}" for name in ("test_int8_experts", "test_groups_along_k")]
    done = run_python("-m", "pytest", "-q", *tests, NPU_INDUCTOR_SIM_CHIP="Ascend950PR_9599")
    assert "2 passed" in done.stdout
