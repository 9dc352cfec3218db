"""Names binaries, and lets another machine find them by name, with no compiler."""

import re
from pathlib import Path

from catlass_templates import Chip, KernelSource
from torch_npu_inductor.compat import artifacts
from torch_npu_inductor.native import library_cache
from torch_npu_inductor.toolchain import building

_KEY = re.compile("[0-9a-f]{32}")


@artifacts.CacheArtifactFactory.register
class KernelArtifact(artifacts.CacheArtifact):
    """A kernel's library in `torch.compiler.save_cache_artifacts`."""

    @staticmethod
    def type() -> str:
        return "npu_kernel"

    def populate_cache(self) -> None:
        if _KEY.fullmatch(self.key):
            library_cache.adopt(self.key, building.LIBRARY, building.cache(), self.content)


def binary_key(source: KernelSource, chip: Chip) -> str:
    """Builds the source if need be, and names its binary the same in every place."""
    return building.build(source, chip).parent.name


def kept_binary(key: str) -> Path | None:
    """The binary with that key, if it is here and for this processor. No compiler is called.

    It goes into the next `torch.compiler.save_cache_artifacts()`.
    """
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        return None
    library = library_cache.find(key, building.LIBRARY, building.cache())
    if library is None or _processor(library) != _processor(Path("/proc/self/exe")):
        return None
    artifacts.CacheArtifactManager.record_artifact(KernelArtifact.type(), key, library.read_bytes())
    return library


def _processor(elf_file: Path) -> bytes:
    with elf_file.open("rb") as file:
        return file.read(20)[18:]
