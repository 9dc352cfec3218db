"""The headers that every kernel is built on."""

import functools
import os
from pathlib import Path

from torch_npu_inductor import installation
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.native import builder

CATLASS_VARIABLE = "TORCHINDUCTOR_NPU_CATLASS_DIR"
_CATLASS_PACKAGE = "ascend-catlass-dsl"
_LANDMARKS = ("catlass/gemm/tile/tile_copy.hpp", "tla/tensor.hpp")


def catlass_include() -> Path:
    """CATLASS's headers: the checkout's that the environment names, else the package's."""
    return _find_catlass(os.environ.get(CATLASS_VARIABLE, ""))


def digest() -> str:
    """A hash of CATLASS's headers and ours, as they were when this process first asked."""
    return _digest(catlass_include())


@functools.cache
def _find_catlass(checkout: str) -> Path:
    if checkout:
        include = Path(checkout).expanduser().resolve() / "include"
        fix = f"Set {CATLASS_VARIABLE} to the top of a CATLASS checkout, or unset it."
    else:
        include = installation.package_path(_CATLASS_PACKAGE, "catlass/include")
        fix = f"Run `pip install --force-reinstall {_CATLASS_PACKAGE}`."
    for landmark in _LANDMARKS:
        if not (include / landmark).is_file():
            raise SetupError(f"CATLASS's header {include / landmark} is missing. {fix}")
    return include


@functools.cache
def _digest(catlass: Path) -> str:
    return builder.digest_sources([catlass, installation.CSRC / "kernels"])
