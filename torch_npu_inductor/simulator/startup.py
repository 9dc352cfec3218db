"""What happens around `import torch_npu`: the simulator loads, or a card's set-up is checked."""

import os
import sys

from torch_npu_inductor import installation
from torch_npu_inductor.compat import without_cann
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.simulator import runtime

# Children inherit this, so a job says it once, not once for each worker.
_ANNOUNCED = "_NPU_INDUCTOR_SIM_ANNOUNCED"


def before_torch_npu() -> None:
    """Makes sure that torch_npu will find a runtime to link against."""
    if problem := installation.gpu_build_problem():
        raise SetupError(problem)
    if installation.is_simulated():
        runtime.load()
        without_cann.skip_package_check()
    elif not installation.cann_runtime_loads():
        raise SetupError(
            f"CANN's libascendcl.so does not load. {_remedy()} "
            "To use the simulator instead, set NPU_INDUCTOR_SIMULATOR=on."
        )


def after_torch_npu() -> None:
    """Puts operators on the simulated device. No device is initialised."""
    if not installation.is_simulated():
        return
    from torch_npu_inductor.compat import dispatcher
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.simulator.aten import atb_operators, registration
    from torch_npu_inductor.simulator.clock import matmul_model
    from torch_npu_inductor.simulator.triton import backend as triton_backend

    matmul_model.coefficients(runtime.chip())  # A bad refit is reported now, not from a task.
    control.apply_environment()
    registration.register_operators()
    atb_operators.install()
    triton_backend.install()
    dispatcher.when_device_starts(_announce)


def _remedy() -> str:
    home, driver = installation.cann_home(), installation.driver_path()
    if home is None or not home.is_dir():
        return "Install the CANN toolkit and source its set_env.sh."
    if driver is None:
        return f"CANN is in {home}, but there is no Ascend driver: install it, or mount it."
    return f"Source the set_env.sh of the CANN in {home}, then run again."


def _announce() -> None:
    if _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        print(
            f"torch-npu-inductor: npu is a simulated {runtime.chip().name}; "
            "all device times are simulated.",
            file=sys.stderr,
        )
