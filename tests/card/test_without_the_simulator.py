"""A card never imports the simulator."""

import pytest
from compiling import run_python

from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator import runtime

SCRIPT = """
    import importlib, pkgutil, sys
    from torch_npu_inductor import installation
    installation.cann_runtime_loads = lambda: True
    import torch, torch_npu, torch_npu_inductor as package
    package.enable()
    assert not installation.is_simulated()
    for folder in pkgutil.iter_modules(package.__path__):
        if folder.name not in ("simulator", "compat", "__main__"):
            importlib.import_module(f"{package.__name__}.{folder.name}")
    print([name for name in sys.modules if name.startswith("torch_npu_inductor.simulator")])"""


@pytest.mark.simulator
@pytest.mark.thorough
def test_nothing_imports_it_where_cann_is():
    stand_in = builder.build(runtime._recipe(), runtime.cache_folder()).parent
    done = run_python(SCRIPT, NPU_INDUCTOR_SIMULATOR="off", LD_LIBRARY_PATH=str(stand_in))
    assert done.stdout.splitlines()[-1] == "[]"
