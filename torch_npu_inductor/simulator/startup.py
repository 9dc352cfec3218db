"""Loads the simulator around `import torch_npu`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch_npu_inductor import stand_in
from torch_npu_inductor.compat import without_cann
from torch_npu_inductor.simulator import runtime

# Children inherit this, so a job says it once, not once for each worker.
_ANNOUNCED = "_NPU_INDUCTOR_SIM_ANNOUNCED"


class Simulator:
    """A `StandIn`. It imports late, since it is made before torch is there."""

    def compiler(self) -> Any:
        from torch_npu_inductor.simulator.compiler import HostCompiler

        return HostCompiler()

    def results_unused(self) -> contextlib.AbstractContextManager[object]:
        from torch_npu_inductor.simulator import control

        return control.results_unused()

    def results_needed(self) -> contextlib.AbstractContextManager[object]:
        from torch_npu_inductor.simulator import control

        return control.timing_only(False) if control.is_timing_only() else contextlib.nullcontext()

    @contextlib.contextmanager
    def findings(self) -> Iterator[list[str]]:
        from torch_npu_inductor.simulator import ascendc

        found: list[str] = []
        with ascendc.simulate(checks=True, collect=True) as runs:
            yield found
        found += (str(finding) for run in runs for finding in run.findings)


def before_torch_npu() -> None:
    """Gives torch_npu a runtime to link against."""
    stand_in.current = Simulator()
    runtime.load()
    without_cann.skip_package_check()


def after_torch_npu() -> None:
    """Puts operators on the simulated device. No device is initialised."""
    from torch_npu_inductor.compat import dispatcher, profiler
    from torch_npu_inductor.simulator import control
    from torch_npu_inductor.simulator.aten import registration
    from torch_npu_inductor.simulator.aten.npu import atb_operators
    from torch_npu_inductor.simulator.clock import matmul_model
    from torch_npu_inductor.simulator.profiler.recorder import Recorder
    from torch_npu_inductor.simulator.triton import backend as triton_backend

    matmul_model.coefficients(runtime.chip())  # A bad refit is reported now, not from a task.
    control.apply_environment()
    registration.register_operators()
    atb_operators.install()
    without_cann.name_communicators()
    triton_backend.install()
    profiler.replace_cann(Recorder())
    dispatcher.when_device_starts(_announce)


def _announce() -> None:
    if _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        print(
            f"torch-npu-inductor: npu is a simulated {runtime.chip().name}; "
            "all device times are simulated.",
            file=sys.stderr,
        )
