"""What a toolchain can build."""

from dataclasses import dataclass

from catlass_templates import KernelSource
from catlass_templates.fingerprints import included_files
from torch_npu_inductor.native import header_lists
from torch_npu_inductor.native.kernel_text import Kind


@dataclass(frozen=True)
class WholeFile:
    """A user's own file, in the language of .asc files: its kernels say which cores they run on."""

    name: str
    text: str
    cores: Kind
    include_dirs: tuple[str, ...]
    auto_sync: bool
    path: str = ""


Source = KernelSource | WholeFile


def own_headers(source: Source) -> list[tuple[str, str]]:
    """The name and a hash of each file that it may take from its own folders, with no compiler."""
    plain = KernelSource(source.name, source.text, include_dirs=source.include_dirs)
    return header_lists.contents(map(str, included_files([plain])))
