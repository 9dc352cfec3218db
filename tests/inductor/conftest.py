import contextlib

import on_a_card
import pytest
import torch

import torch_npu_inductor
from torch_npu_inductor.runtime import Launcher
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning.choices import CatlassChoice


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


@pytest.fixture
def always_fused(monkeypatch):
    """Every fusion is taken and none is built: the vendor computes the problem that it states."""
    torch_npu_inductor.enable(mode="predict")
    monkeypatch.setattr(CatlassChoice, "build", lambda choice: setattr(choice, "key", "unbuilt"))
    monkeypatch.setattr(Launcher, "_load", lambda *arguments: None)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield
