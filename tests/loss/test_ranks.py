from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from compiling import run_python


@pytest.mark.two_devices
@pytest.mark.thorough
def test_two_ranks_give_the_gradients_of_one(tmp_path):
    def run(rank):
        return run_python(Path(__file__).with_name("rank.py"), rank, tmp_path / "store").stdout

    with ThreadPoolExecutor() as pool:
        for printed in pool.map(run, "01"):
            assert printed.splitlines()[-5:] == ["sharded", "traced", "DDP", "FSDP2", "head apart"]
