"""Keeps the kernels that compiled graphs use where another machine finds them, with no compiler.

The build cache's keys hold paths and the compiler's version, which differ from place to place.
"""

import hashlib
import platform
import re
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactRecorder

from catlass_templates import Chip, KernelSource
from torch_npu_inductor import native_build
from torch_npu_inductor.files import warn_unwritable, write_atomically
from torch_npu_inductor.toolchain import building, headers

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@CacheArtifactFactory.register
class KernelArtifact(CacheArtifact):
    """A kernel's library in `torch.compiler.save_cache_artifacts`."""

    @staticmethod
    def type() -> str:
        return "npu_kernel"

    def populate_cache(self) -> None:
        if re.fullmatch("[0-9a-f]+", self.key):
            _store(self.key, self.content)


def portable_key(source: KernelSource, chip: Chip) -> str:
    own_headers = native_build.digest_sources(map(Path, source.include_dirs))
    code = source.text, source.cores, chip.arch.number, headers.digest(), own_headers
    return hashlib.sha256(repr((code, building.runtime_version())).encode()).hexdigest()[:32]


def library_for(source: KernelSource, chip: Chip, key: str) -> Path:
    """The library kept under `key`, the source's `portable_key`. It is built if it is not there."""
    key = hashlib.sha256(f"{key} {platform.machine()}".encode()).hexdigest()[:32]
    path: Path = _path(key)
    content = _read_intact(path)
    if content is None:
        built = building.build(source, chip)
        # The loader ignores what follows a library's last section.
        content = built.read_bytes()
        content += hashlib.sha256(content).digest()
        path = path if _store(key, content) else built
    CacheArtifactRecorder(KernelArtifact.type(), key).record(content)
    return path


def binary_key(source: KernelSource, chip: Chip) -> str:
    """Builds the source if need be, and names its binary the same in every place."""
    key = portable_key(source, chip)
    library_for(source, chip, key)
    return key


def kept_binary(key: str) -> Path | None:
    """The binary with that key, if it is here. No compiler is called.

    It goes into the next `torch.compiler.save_cache_artifacts()`.
    """
    key = hashlib.sha256(f"{key} {platform.machine()}".encode()).hexdigest()[:32]
    content = _read_intact(_path(key))
    if content is None:
        return None
    CacheArtifactRecorder(KernelArtifact.type(), key).record(content)
    return _path(key)


def _path(key: str) -> Path:
    return Path(cache_dir()) / "npu_inductor" / "kernels" / f"{key}.so"


def _read_intact(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    library, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(library).digest() == checksum else None


def _store(key: str, content: bytes) -> bool:
    try:
        write_atomically(_path(key), content)
    except OSError as error:
        warn_unwritable(_path(key).parent, error, "kernels")
        return False
    return True
