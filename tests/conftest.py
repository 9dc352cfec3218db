import collections
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import on_a_card
import pytest
from hypothesis import HealthCheck, settings

runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ.setdefault("NPU_INDUCTOR_SIM_CHECKS", "1")
# torch is stricter where this is set, so a laptop sees what a CI service would.
os.environ.setdefault("CI", "true")
# Tests read what commands print, and these would colour or fold it.
for name in ("FORCE_COLOR", "PY_COLORS", "TTY_COMPATIBLE", "GITHUB_ACTIONS", "COLUMNS"):
    os.environ.pop(name, None)
# Tests already run side by side, where idle OpenMP threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and some tests send one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # One cache for the run and its workers: kernels are built once, and no earlier run leaks in.
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="inductor-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder.name
    if on_a_card.IS_CARD:
        on_a_card.bar_the_simulator(pytest.MonkeyPatch())


def pytest_collection_modifyitems(config, items):
    # These run the same kernels as for Atlas A2, and building them again takes minutes.
    again = "matmul schedules fused_matmul fused_operations several_weights quant_grouped mutants"
    files = {f"test_{name}.py" for name in again.split()}
    for item in items:
        ids = getattr(getattr(item, "callspec", None), "id", "").split("-")
        if item.path.parent.name == "kernels" and item.path.name in files and "950" in ids:
            item.add_marker("long")
        if item.get_closest_marker("long"):
            item.add_marker("thorough")
    if hasattr(config, "workerinput"):
        put_long_files_first(items)


def put_long_files_first(items):
    """So that the workers end together. A file of only thorough tests has few, and long ones."""
    tests = collections.Counter(item.path for item in items)
    mixed = {item.path for item in items if not item.get_closest_marker("thorough")}
    items.sort(key=lambda item: (item.path in mixed, -tests[item.path], item.path))


def pytest_runtest_setup(item):
    if not on_a_card.IS_CARD:
        return
    import torch

    if on_a_card.needs_simulator(item):
        on_a_card.skip()
    if on_a_card.needs_two_devices(item) and torch.accelerator.device_count() < 2:
        pytest.skip("it needs two devices")


@pytest.fixture(autouse=True)
def same_device_and_stream():
    """Nothing of ours changes them for its caller, and the tests that follow rely on that."""
    yield
    npu = getattr(sys.modules.get("torch"), "npu", None)
    if npu is None or not npu.is_initialized():
        return
    # torch_npu keeps this on the device of its first capture, whichever is current later.
    npu.graph.default_capture_stream = None
    left, default = npu.current_stream(), npu.default_stream(0)
    if left != default:
        npu.set_stream(default)
        pytest.fail(f"It left {left} current.")


@pytest.fixture(autouse=True)
def no_graph_stays_captured():
    """Dynamo's reset leaves torch_npu's, and one forward without its backward stops all replays."""
    yield
    if trees := sys.modules.get("torch_npu.npu._graph_tree"):
        trees.reset_npugraph_trees()
