import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from compiling import run_python

SCRIPT = Path(__file__).with_name("lora_rank.py")


@pytest.mark.two_devices
@pytest.mark.long
@pytest.mark.skipif("without_hccl" in sys.modules, reason="this environment has no HCCL")
def test_lora_with_checkpointing_on_two_ranks_leaves_nothing_untuned(tmp_path):
    def run(rank):
        only = {"TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS": "CATLASS"} if rank == "1" else {}
        return run_python(SCRIPT, rank, tmp_path / "store", NPU_INDUCTOR_EAGER="1", **only).stdout

    with ThreadPoolExecutor() as pool:
        for printed in pool.map(run, "01"):
            assert printed.splitlines()[-2:] == ["12 gradients", "a shard of 24"]
