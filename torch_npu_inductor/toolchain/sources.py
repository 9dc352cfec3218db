"""What a toolchain can build."""

from dataclasses import dataclass

from catlass_templates import KernelSource
from torch_npu_inductor.kernel_text import Kind


@dataclass(frozen=True)
class WholeFile:
    """A user's own file, in the language of .asc files: its kernels say which cores they run on."""

    name: str
    text: str
    cores: Kind
    include_dirs: tuple[str, ...]
    auto_sync: bool


Source = KernelSource | WholeFile
