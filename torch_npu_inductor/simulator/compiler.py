"""The toolchain for the simulator: the host's C++ compiler, over the simulator's Ascend C."""

import functools
import hashlib
from collections.abc import Sequence

from catlass_templates import Architecture, Chip
from torch_npu_inductor import installation
from torch_npu_inductor.native import builder, kernel_text
from torch_npu_inductor.simulator import ascendc, ascendc_syntax, runtime
from torch_npu_inductor.simulator.clock import fitted, matmul_model
from torch_npu_inductor.toolchain.sources import Source, WholeFile


class HostCompiler:
    may_unload = True

    def is_device(self, chip: Chip) -> bool:
        """Kernels for any chip run here, whichever one torch_npu was told of."""
        return chip.name == runtime.chip().name

    def compiler(self) -> str:
        return builder.host_compiler()

    def identity(self) -> str:
        return f"simulator {_simulator_digest()[:16]}"

    def has_cann(self, release: tuple[int, int]) -> bool:
        """The simulator follows the newest, whichever one is installed."""
        return True

    def runtime_version(self) -> str:
        # A refit of ATen's times changes who wins, though no kernel needs building again.
        fit = matmul_model.coefficients(runtime.chip()), fitted.LAUNCH, fitted.VECTOR
        return hashlib.sha256(f"{_simulator_digest()} {fit}".encode()).hexdigest()[:16]

    def recipes(
        self, source: Source, arch: Architecture, flags: Sequence[str], inputs: Sequence[str]
    ) -> list[builder.Recipe]:
        flags, text = [*flags, _acl_headers()], source.text
        if isinstance(source, WholeFile):
            # Only the file's own host code makes these launches, and nothing calls that.
            text = ascendc_syntax.with_host_launches(text, {}, kernel_text.CORES[source.cores])
            flags += [] if source.auto_sync else ["-DASCEND_SIM_NO_AUTO_SYNC"]
        return [ascendc.kernel_recipe(source.name, text, arch, source.cores, flags, inputs)]

    def prepare_to_load(self) -> None:
        ascendc.load()


@functools.cache
def _acl_headers() -> str:
    return f"-I{installation.acl_headers()}"


@functools.cache
def _simulator_digest() -> str:
    return builder.digest_sources([installation.CSRC / "simulator"])
