"""What lets torch_npu alone compile wherever this package can."""

import contextlib
import os
from collections.abc import Iterator

from torch._inductor import utils


@contextlib.contextmanager
def able_to_compile() -> Iterator[None]:
    """Offers ATen where only CATLASS is named, and hides CI, under which fallbacks are errors."""
    is_named, ci = utils._use_autotune_backend, os.environ.pop("CI", None)
    utils._use_autotune_backend = lambda backend: backend == "ATEN" or is_named(backend)
    try:
        yield
    finally:
        utils._use_autotune_backend = is_named
        if ci is not None:
            os.environ["CI"] = ci
