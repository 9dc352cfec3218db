from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from compiling import run_python

SCRIPT = Path(__file__).with_name("two_ranks.py")


@pytest.mark.long
def test_two_ranks_communicate_and_train_like_the_cpu(tmp_path):
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda rank: run_python(SCRIPT, rank, tmp_path / "store"), "01"))
    checks = ["collectives", "transfers", "graph", "ddp", "fsdp2", "tensor_parallel"]
    assert [rank.stdout.split() for rank in ranks] == [checks, checks]
