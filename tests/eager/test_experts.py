"""The one call for 8-bit experts' gate and up projections, and the rows that they are tuned for."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch_npu
from compiling import count_of, launches, run_python
from quant_grouped_cases import in_fractals, integers

import torch_npu_inductor
from torch_npu_inductor.eager.vllm_experts import share_of_rows
from torch_npu_inductor.simulator.aten.npu import vllm_ascend_operators
from torch_npu_inductor.simulator.aten.npu.quant_operators import Forbidden
from torch_npu_inductor.toolchain import dispatch
from torch_npu_inductor.tuning import size_ranges

pytestmark = pytest.mark.simulator
K, N, GROUPS = 64, 128, 4


def operands(m=12):
    weight = in_fractals(integers(GROUPS, K, N, seed=1).npu())
    scale, tokens = torch.full((GROUPS, N), 2.0**-9).npu(), torch.linspace(0.01, 0.03, m).npu()
    return integers(m, K).npu(), weight, scale, tokens, torch.tensor([3, 3, 8, m]).npu()


def of_torch_npu(x, weight, scale, *others, **options):
    return torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [scale], *others, **options)


def of_vllm_ascend(*given, **options):
    return torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz(*given, **options)


@pytest.fixture
def with_vllm_ascend():
    vllm_ascend_operators.define()
    torch_npu_inductor.disable()
    torch_npu_inductor.enable(eager=True, max_candidates=1, dynamic_m=(16,))


@pytest.mark.parametrize("call", [of_torch_npu, of_vllm_ascend])
def test_one_verified_kernel_serves_the_call(call, with_vllm_ascend):
    given = operands()
    with dispatch.vendor_only():
        expected = [x.cpu() for x in call(*given)]
    for _ in range(2):  # Python serves the first call, and C++ the second.
        before = launches()
        found = call(*given)
        launched, result = launches() - before, torch_npu_inductor.report()[-1]
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
        assert (found[0].cpu().int() - expected[0]).abs().max() <= 1
        torch.testing.assert_close(found[1].cpu(), expected[1])
    assert (result.op, result.backend) == ("npu_grouped_matmul_swiglu_quant_v2", "catlass")
    assert count_of(result.kernel, launched) == launched.total() == 1


def test_what_no_kernel_takes_is_the_vendors_with_its_reason(with_vllm_ascend):
    x, weight, scale, *others = operands()
    of_vllm_ascend(x, weight, scale, *others, swiglu_limit=7.0)
    assert torch_npu_inductor.report()[-1].reason == "the kernels take no swiglu_limit"
    of_torch_npu(x, weight, scale.bfloat16(), *others)
    assert "float32 scales" in torch_npu_inductor.report()[-1].reason
    with pytest.raises(Forbidden, match="FRACTAL_NZ"):
        of_torch_npu(x, integers(GROUPS, K, N).npu(), scale, *others)


@pytest.mark.thorough
def test_vllm_ascends_call_is_served_once_its_extension_loads(tmp_path):
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend/vllm_ascend_C.py").write_text(
        "from torch_npu_inductor.simulator.aten.npu.vllm_ascend_operators import define\ndefine()"
    )
    script = f"""
        import sys, torch_npu_inductor
        sys.path.insert(0, {str(tmp_path)!r})
        from eager.test_experts import of_vllm_ascend, operands
        torch_npu_inductor.enable(eager=True, mode="predict")
        given = operands()
        import vllm_ascend.vllm_ascend_C
        of_vllm_ascend(*given)
        assert [each.backend for each in torch_npu_inductor.report()] == ["catlass"]
    """
    run_python(script)


@pytest.fixture
def in_vllm(monkeypatch):
    def enter(way, ranks, local_experts=GROUPS):
        config = SimpleNamespace(
            experts_per_token=8, ep_size=ranks, num_local_experts=local_experts
        )
        context = SimpleNamespace(
            moe_comm_type=SimpleNamespace(name=way),
            moe_comm_method=SimpleNamespace(moe_config=config),
        )
        for name, members in (
            ("vllm_ascend.ascend_forward_context", {"_EXTRA_CTX": context}),
            ("vllm.forward_context", {"is_forward_context_available": lambda: True}),
        ):
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))

    return enter


@pytest.mark.parametrize(
    ("way", "local_experts", "share"),
    [("ALLGATHER", 4, 1 / 8), ("MC2", 16, 1 / 8), ("MC2", 4, 1 / 4), ("ALLTOALL", 4, 1)],
)
def test_a_ranks_share_of_the_rows(way, local_experts, share, in_vllm):
    in_vllm(way, 8, local_experts)
    assert share_of_rows() == share


@pytest.mark.parametrize(("m", "ranks", "bucket"), [(400, 8, 64), (400, 1, 512), (3000, 1, 1024)])
def test_experts_are_tuned_for_the_rows_that_they_get(m, ranks, bucket, in_vllm):
    torch_npu_inductor.enable(dynamic_m=(16, 64, 128))
    in_vllm("ALLGATHER", ranks)
    x, weight, scale, tokens, ends = operands(m)
    values, _ = of_torch_npu(x, weight, scale, tokens, ends)
    result = torch_npu_inductor.report()[-1]
    assert (result.m, result.backend) == (bucket, "catlass")
    with dispatch.vendor_only():  # More rows may come than were expected.
        expected, _ = of_torch_npu(x, weight, scale, tokens, ends)
    assert (values.cpu().int() - expected.cpu()).abs().max() <= 1


def test_one_tokens_rows_have_a_bucket_where_most_experts_get_none():
    assert size_ranges.for_groups((16, 64), 16)[:5] == [1, 2, 8, 16, 64]
    assert size_ranges.for_groups((16, 64), 8)[:3] == [16, 64, 128]


def test_strict_mode_takes_a_file_that_was_tuned_for_all_the_rows(in_vllm, tmp_path):
    def multiply():
        options = {"group_list": torch.tensor([9, 9, 20, 50]).npu(), "split_item": 2}
        x, weight = torch.ones(128, K).half().npu(), torch.ones(GROUPS, K, N).half().npu()
        torch_npu.npu_grouped_matmul([x], [weight], group_type=0, **options)
        result = torch_npu_inductor.report()[-1]
        return result.m, result.backend

    torch_npu_inductor.enable(mode="tune", tuning_file=tmp_path / "tuning.json")
    assert multiply() == (128, "catlass")
    torch_npu_inductor.enable(mode="strict")
    in_vllm("ALLGATHER", 8)
    assert multiply() == (128, "catlass")
