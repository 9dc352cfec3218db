"""Reductions, stores that add or scatter, and inputs that are integers or serve blocks of rows."""

from dataclasses import replace

import pytest
import torch
from fusion_harness import extra, op
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_harness import A2, ASCEND_950, Case, launch_cleanly, loaded, with_bias
from mutation import mutate_folder, survivors
from quant_grouped_cases import integers

from catlass_templates import DType, MatmulConfig, Problem, Strides, candidates
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion, Input, Store
from catlass_templates.graph.operations import REDUCTIONS
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.ops.reference import Reference

HALF, FLOAT = DType.FLOAT16, DType.FLOAT32
SMALL = MatmulConfig(32, 32, 32, 16)
WIDE = MatmulConfig(128, 256, 16, 16)
sizes = st.integers(1, 40) | st.integers(1, 600)


class Reduced:
    """Two reductions along each axis, of small integers."""

    def __init__(self, m, n, k, batch=1, names=("sum", "amax")):
        self.roots = [(name, axis) for name in names for axis in (-1, -2)]
        self.a, self.b = (
            integers(batch, m, k, bound=3).half(),
            integers(batch, k, n, seed=1, bound=3).half(),
        )
        shapes = [(batch, m, 1) if axis == -1 else (batch, 1, n) for _, axis in self.roots]
        self.outs = [torch.full(shape, 7.0).npu() for shape in shapes]
        stores = (
            Store(Node(name, (PRODUCT,), axis), FLOAT, Strides(*out.stride()))
            for (name, axis), out in zip(self.roots, self.outs, strict=True)
        )
        self.fusion = Fusion((Problem.dense(m, n, k, op="bmm", batch=batch),), tuple(stores))

    @property
    def arguments(self):
        return self.outs[0], self.a.npu(), self.b.npu(), None, 1.0, 1.0, tuple(self.outs[1:])

    def check(self, config, chip, cores=3):
        assert config.why_not(self.fusion, chip) is None
        runs = launch_cleanly(config.source(self.fusion, chip), chip, self.arguments, cores)
        assert len(runs) == 1
        self.assert_exact()

    def assert_exact(self):
        product = (self.a.double() @ self.b.double()).half().double()
        for (name, axis), out in zip(self.roots, self.outs, strict=True):
            expected, error = (
                getattr(torch, name)(product, axis, True),
                2e-6 * (name == "logsumexp"),
            )
            torch.testing.assert_close(
                out.cpu().double(), expected, rtol=error, atol=error, equal_nan=True
            )


@pytest.mark.parametrize(
    ("chip", "schedule"),
    [
        (A2, {}),
        pytest.param(ASCEND_950, {"splits": 3}, marks=pytest.mark.thorough),
        pytest.param(A2, {"stream": True}, marks=pytest.mark.thorough),
    ],
    ids=["tiles", "split", "stream"],
)
@settings(max_examples=25)
@given(
    m=sizes,
    n=sizes,
    k=st.integers(1, 99),
    batch=st.integers(1, 2),
    tiles=st.sampled_from([SMALL, WIDE]),
)
def test_reductions_of_ragged_tiles(chip, schedule, m, n, k, batch, tiles):
    Reduced(m, n, k, batch, REDUCTIONS[-2:]).check(replace(tiles, **schedule), chip)


def test_a_reduction_passes_on_nan_and_infinities():
    case = Reduced(70, 300, 2, names=REDUCTIONS[-2:])
    case.b[:, 0] = 1
    case.a[0, :2, 0] = torch.tensor([-torch.inf, torch.inf])
    case.check(WIDE, A2)
    case.a[0, 5, 0] = torch.nan
    case.check(WIDE, A2)


def picking(m, n, rows):
    """Keeps the columns that each row names, gates them by blocks, and scatters the rows."""
    kept = op("where", op("eq", extra(0), extra(1)), op("mul", PRODUCT, extra(2)), -1)
    inputs = (
        Input(DType.INT64, Strides(0, 0, 1)),
        Input(DType.INT32, Strides(0, 1, 0)),
        Input(HALF, Strides(0, n, 1), blocks=3),
        Input(DType.INT64, Strides(0, 1, 0)),
    )
    store = Store(kept, HALF, Strides(0, n, 1), index=3, rows=rows)
    return Fusion((Problem.dense(m, n, 20),), (store,), inputs)


class Picked:
    def __init__(self, block, n):
        m = 3 * block
        self.fusion, self.a, self.b = (
            picking(m, n, m + 2),
            integers(m, 20, bound=3).half(),
            integers(20, n, bound=3).half(),
        )
        places = torch.randperm(m + 2, generator=torch.Generator().manual_seed(0))[:m, None]
        places[m // 2] = -1
        named = torch.arange(m, dtype=torch.int32)[:, None] % 3
        self.inputs = torch.arange(n) % 3, named, integers(3, n, seed=2, bound=3).half(), places
        self.out = torch.full((m + 2, n), 99.0).half().npu()

    @property
    def arguments(self):
        return (
            self.out,
            self.a.npu(),
            self.b.npu(),
            None,
            1.0,
            1.0,
            tuple(x.npu() for x in self.inputs),
        )

    def assert_exact(self):
        columns, named, gate, places = self.inputs
        gated = (self.a.float() @ self.b.float()) * gate.repeat_interleave(len(self.a) // 3, 0)
        expected = torch.full((len(self.out) + 1, len(columns)), 99.0)
        expected[places[:, 0]] = torch.where(columns == named, gated, -1)
        assert torch.equal(self.out.cpu().float(), expected[:-1])


@pytest.mark.parametrize(
    "chip", [A2, pytest.param(ASCEND_950, marks=pytest.mark.thorough)], ids=["a2", "950"]
)
@settings(max_examples=15)
@given(block=st.integers(1, 70), n=sizes, config=st.sampled_from([SMALL, WIDE]))
def test_integers_blocks_of_rows_and_a_scattered_store(chip, block, n, config):
    case = Picked(block, n)
    launch_cleanly(config.source(case.fusion, chip), chip, case.arguments, 3)
    case.assert_exact()


@pytest.mark.parametrize("rows", [10, 50])
def test_the_tuner_checks_a_scattered_store(rows):
    fusion = picking(30, 40, rows)
    operator = operator_for(fusion)
    operands = operator.operands(fusion, torch.device("npu", 0))
    operands.fill()
    reference = Reference(operands, operator.product(fusion, operands.tensors))
    for error, fault in (0, None), (5, "outputs differ"):
        operands.fenced_outputs[0].poison()
        launch_cleanly(SMALL.source(fusion, A2), A2, operands.tensors.for_kernel(fusion))
        operands.tensors.out[-1, 3] += error
        found = reference.fault()
        assert fault in found if fault else found is None


@pytest.mark.parametrize("config", [SMALL, replace(SMALL, splits=2)], ids=["tiles", "split"])
@pytest.mark.parametrize(("m", "n"), [(70, 90), (1, 90), (70, 1)])
def test_the_bias_may_be_the_output(config, m, n):
    case = Case(with_bias(Problem.dense(m, n, 70), (0, n, 1), beta=2))
    _, a, b, bias, *scalars = case.arguments
    source = config.source(case.problem, A2)
    launch_cleanly(source, A2, (bias, a, b, bias, *scalars), 3)
    assert torch.equal(bias.cpu().double(), case.expected())
    shifted = bias.as_strided(bias.shape, bias.stride(), bias.storage_offset() + 1)
    assert "overlaps an input" in loaded(source, A2).why_not(shifted, a, b, bias, *scalars)


ROWS = Node("sum", (PRODUCT,), -1)


@pytest.mark.parametrize(
    ("store", "reason"),
    [
        (Store(op("relu", ROWS), FLOAT, Strides(0, 1, 1)), "goes on after a reduction"),
        (Store(ROWS, FLOAT, Strides(0, 2, 1)), "not contiguous"),
        (Store(replace(ROWS, value=0), FLOAT, Strides(0, 1, 1)), "along the rows or the columns"),
        (Store(PRODUCT, HALF, Strides(0, 40, 1), index=0, rows=9), "an integer for each row"),
    ],
)
def test_a_store_without_a_kernel_has_a_reason(store, reason):
    assert reason in candidates(Fusion((Problem.dense(8, 40, 32),), (store,)), A2).reason


@pytest.mark.thorough
def test_each_set_and_wait_after_a_scalar_read_is_needed(tmp_path):
    mutants = mutate_folder(tmp_path, "scalars.h", "steps/steps.h")
    # Only a card could miss such a flag as a whole.
    mutants = [each for each in mutants if "::S_" in each.what and "any" not in each.what]
    case = Picked(5, 40)
    source = replace(SMALL.source(case.fusion, A2), include_dirs=(tmp_path,))
    assert len(mutants) == 4
    assert survivors(mutants, [(source, case)], A2) == []


@pytest.mark.thorough
def test_every_flag_and_barrier_of_the_reductions_is_needed(tmp_path):
    mutants = mutate_folder(tmp_path, "steps/reductions.h")
    case = Reduced(150, 300, 16, names=REDUCTIONS[-2:])
    source = replace(WIDE.source(case.fusion, A2), include_dirs=(tmp_path,))
    assert len(mutants) >= 5 and survivors(mutants, [(source, case)], A2) == []
