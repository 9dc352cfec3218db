"""What the matmuls of a backward pass take in: derivatives, sums of gradients and LoRA's terms."""

import copy
import functools

import peft
import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, launches, seeded
from torch import nn
from torch.nn import functional

import torch_npu_inductor
from catlass_templates.graph.fusion import Fusion
from torch_npu_inductor import npu_matmul_add_fp32, report
from torch_npu_inductor.tuning.store import Entry
from torch_npu_inductor.tuning.store.tuning_file import open_tuning_file

HIDDEN, WIDE, RANK = 72, 96, 8


class Mlp(nn.Module):
    def __init__(self, activation, is_gated=False, linear=nn.Linear):
        super().__init__()
        self.activation, self.gate = activation, linear(HIDDEN, WIDE)
        self.up, self.down = linear(HIDDEN, WIDE) if is_gated else None, linear(WIDE, HIDDEN)

    def forward(self, x):
        hidden = self.activation(self.gate(x))
        return x + self.down(hidden * self.up(x) if self.up else hidden)


def stepped(model, function, x):
    x = x.requires_grad_()
    out, leaves = function(x), [x, *(each for each in model.parameters() if each.requires_grad)]
    gradients = torch.autograd.grad(out, leaves, seeded(*x.shape, dtype=torch.bfloat16).to(x))
    return [each.detach().cpu().double() for each in (out, *gradients)]


def fusions_in_a_step(model):
    """What `report()` says was fused. The errors against float64 are no larger than eager's."""
    torch._dynamo.reset()
    x, exact, first = seeded(2, 40, HIDDEN).bfloat16(), copy.deepcopy(model).double(), len(report())
    expected = stepped(exact, exact, x.double())
    compiled = torch.compile(model.npu(), options=ONLY_CATLASS)
    ours, eager = (
        torch.tensor([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])
        for found in (stepped(model, function, x.npu()) for function in (compiled, model))
    )
    # One tensor's error varies with the luck of its roundings.
    assert ours.mean() <= eager.mean() and (ours <= 1.3 * eager).all(), (ours, eager)
    assert {result.backend for result in report()[first:]} == {"catlass"}
    return [result.fused for result in report()[first:]]


def adapted(model, **options):
    options |= {"target_modules": ["gate", "up", "down"], "init_lora_weights": False}
    return peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=RANK, lora_alpha=12, **options))


@pytest.fixture(autouse=True)
def same_weights():
    torch.manual_seed(0)


def test_each_derivative_and_its_bias_gradient_are_in_the_matmul_before_them(always_fused):
    activations = [functional.gelu, functools.partial(functional.gelu, approximate="tanh")]
    activations += [torch.relu, torch.tanh, torch.sigmoid]
    model = nn.Sequential(*map(Mlp, activations), Mlp(functional.silu, is_gated=True))
    model[0].gate.weight = model[1].gate.weight
    fused = fusions_in_a_step(model.bfloat16())
    assert [each for each in fused if "backward" in each] == [
        "mul mul silu_backward sum sum",
        *(f"{name}_backward sum" for name in ("sigmoid", "tanh", "threshold", "gelu", "gelu")),
    ]
    assert fused[-26:].count("add") == 5 and "add add" in fused  # The residuals' gradients.


def test_lora_rides_on_its_base_matmuls_with_a_weight_at_two_scales(always_fused):
    model = adapted(Mlp(functional.silu, is_gated=True), alpha_pattern={"up": 5})
    model.up.lora_B["default"].weight = model.gate.lora_B["default"].weight
    assert fusions_in_a_step(model) == [
        *("2 weights", "2 weights low_rank silu mul cast", "", "low_rank add", "", ""),
        "low_rank mul mul cast cast mul silu_backward cast mul cast",
        *("2 weights", "", "low_rank", "", "3 weights", "low_rank add"),
    ]


def test_lora_keeps_its_dropout_and_a_layers_own_forward(always_fused):
    class Coarse(nn.Linear):
        def forward(self, x):
            return functional.linear(x, (self.weight * 32).round() / 32, self.bias)

    class Dropout(nn.Module):
        """The same mask on every device."""

        def __init__(self, width):
            super().__init__()
            self.register_buffer("kept", torch.rand(2, 40, width) < 0.5)

        def forward(self, x):
            return x * self.kept * 2

    model = adapted(Mlp(functional.gelu, linear=Coarse), lora_dropout=0.5)
    for layer in model.gate, model.down:
        layer.lora_dropout["default"] = Dropout(layer.in_features)
    fused = fusions_in_a_step(model)  # A dropped gradient is no term.
    assert [each for each in fused if "low_rank" in each] == ["low_rank gelu", "low_rank add"]


def test_a_term_is_recorded_and_a_file_without_any_keeps_the_products_apart(tmp_path):
    def adapter(x, weight, down, up):
        return (x @ weight + (x.float() @ down.T) @ up.T * 1.5).to(x.dtype)

    def launched(mode, path):
        torch._dynamo.reset()
        torch_npu_inductor.enable(mode=mode, tuning_file=path)
        before = launches()
        assert_matches(torch.compile(adapter)(*(x.npu() for x in operands)), adapter(*operands))
        return launches() - before

    operands = seeded(80, HIDDEN), seeded(HIDDEN, WIDE)
    operands += seeded(RANK, HIDDEN).float(), seeded(WIDE, RANK).float()
    recording = launched("record", tmp_path / "new.json")
    fusions = [Fusion.of(x.problem) for x in open_tuning_file(tmp_path / "new.json").entries()]
    (term,) = (x.terms[0] for x in fusions if x.terms)
    assert Fusion.of(term) in fusions and recording["aten::mm"] == 3
    open_tuning_file(tmp_path / "old.json").put(Entry(term))
    # The factor is not scaled by a kernel of its own.
    assert launched("replay", tmp_path / "old.json").total() == recording.total() - 1


ACCUMULATIONS = {
    "function": npu_matmul_add_fp32,
    "addmm_": lambda x, dy, total: total.addmm_(dy.t(), x),
    "out": lambda x, dy, total: torch.addmm(total, dy.t(), x, out_dtype=torch.float32, out=total),
}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("accumulate", ACCUMULATIONS.values(), ids=ACCUMULATIONS)
def test_micro_batches_add_to_main_grad_in_place_and_unrounded(accumulate, compiles):
    torch._dynamo.reset()
    torch_npu_inductor.enable(eager=not compiles, mode="predict")
    accumulate = torch.compile(accumulate, fullgraph=True) if compiles else accumulate
    bucket = torch.ones(2, 17, 33).npu()  # Megatron's gradients are views of one buffer.
    exact = bucket.cpu().double()
    for seed in range(2):
        x, dy = seeded(65, 33, seed=seed), seeded(65, 17, seed=seed)
        arguments, before = (x.npu(), dy.npu(), bucket[1]), launches()
        accumulate(*arguments)
        launched = launches() - before
        exact[1] += dy.double().T @ x.double()
    assert report()[-1].backend == "catlass" and launched == {report()[-1].kernel: 1}
    torch.testing.assert_close(bucket.cpu().double(), exact, rtol=1e-5, atol=1e-5)


def test_main_grad_takes_no_rows_and_must_be_float32():
    x, dy, total = seeded(0, 2, 8).npu(), seeded(0, 2, 4).npu(), torch.ones(4, 8).npu()
    npu_matmul_add_fp32(x, dy, total)
    assert total.cpu().eq(1).all()
    for wrong in total.half(), total.T:
        with pytest.raises(torch_npu_inductor.Error, match=r"Give float32 of shape \(4, 8\)"):
            npu_matmul_add_fp32(x, dy, wrong)
