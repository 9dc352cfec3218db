import pytest
from eager_mode import CAN_COMPILE
from torch._inductor import config

import torch_npu_inductor


@pytest.fixture(autouse=True)
def only_catlass():
    """Predict mode, so that only the tests of tuning pay for it."""
    with config.patch(max_autotune_gemm_backends="CATLASS"):
        torch_npu_inductor.enable(mode="predict", max_candidates=1, eager=not CAN_COMPILE)
        yield
        torch_npu_inductor.disable()
