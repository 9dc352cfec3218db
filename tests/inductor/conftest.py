import contextlib

import on_a_card
import pytest

import torch_npu_inductor
from torch_npu_inductor.simulator import control


@pytest.fixture(autouse=True)
def enabled():
    torch_npu_inductor.enable(max_candidates=2, dynamic_m=())
    yield
    torch_npu_inductor.disable()


@pytest.fixture
def fusion_pays():
    """A small epilogue is quicker alone than fused, since a mixed kernel is slow to start."""
    slow_epilogues = control.faults(slow="triton|aten::gelu|npu::npu_swiglu")
    with contextlib.nullcontext() if on_a_card.IS_CARD else slow_epilogues:
        yield
