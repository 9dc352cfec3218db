import pytest
import torch

import torch_npu_inductor


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "CATLASS")
    torch._dynamo.reset()
    torch_npu_inductor.enable(max_candidates=1, dynamic_m=(8,))
    with torch.no_grad(), torch._inductor.config.patch(max_autotune_gemm_backends="CATLASS"):
        yield
    torch_npu_inductor.disable()
