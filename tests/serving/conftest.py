"""These tests need vLLM's own environment: `make test-vllm`."""

import importlib.util
import os
from pathlib import Path

import pytest

if importlib.util.find_spec("vllm_without_a_card") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True, scope="session")
def scratch_home(tmp_path_factory):
    """vllm-ascend writes to the home folder and to the working one."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.getenv("XDG_CACHE_HOME") or str(Path.home() / ".cache"))
        patch.setenv("HOME", str(home))
        patch.setenv("VLLM_CACHE_ROOT", os.getenv("VLLM_CACHE_ROOT") or str(home / "vllm"))
        patch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "CATLASS")
        patch.setenv("NPU_INDUCTOR_SIM_CHECKS", "0")  # The kernels' own tests look for races.
        patch.chdir(home)
        yield
