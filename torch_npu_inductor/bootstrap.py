"""What happens around `import torch_npu`: the simulator loads, or a card's set-up is checked."""

from torch_npu_inductor import installation
from torch_npu_inductor.errors import SetupError


def before_torch_npu() -> None:
    """Makes sure that torch_npu will find a runtime to link against."""
    if problem := installation.gpu_build_problem():
        raise SetupError(problem)
    if installation.is_simulated():
        from torch_npu_inductor.simulator import startup

        startup.before_torch_npu()
    elif not installation.cann_runtime_loads():
        raise SetupError(
            f"CANN's libascendcl.so does not load. {_remedy()} "
            "To use the simulator instead, set NPU_INDUCTOR_SIMULATOR=on."
        )


def after_torch_npu() -> None:
    if installation.is_simulated():
        from torch_npu_inductor.simulator import startup

        startup.after_torch_npu()


def _remedy() -> str:
    home, driver = installation.cann_home(), installation.driver_path()
    if home is None or not home.is_dir():
        return "Install the CANN toolkit and source its set_env.sh."
    if driver is None:
        return f"CANN is in {home}, but there is no Ascend driver: install it, or mount it."
    return f"Source the set_env.sh of the CANN in {home}, then run again."
