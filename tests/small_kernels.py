"""Small Ascend C kernels for the simulator's tests. Each module's are built as one library."""

import ctypes
import functools
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch_npu
from torch._inductor.runtime.cache_dir_utils import cache_dir

from catlass_templates import chip_named
from torch_npu_inductor import installation
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator import ascendc

A2, ASCEND_950 = chip_named("Ascend910B1"), chip_named("Ascend950PR_9599")
on_both_architectures = pytest.mark.parametrize("chip", [A2, ASCEND_950], ids=["a2", "950"])
CATLASS = installation.package_path("ascend-catlass-dsl", "catlass/include")

_PRELUDE = """\
using namespace AscendC;
struct Arguments { uint8_t *x, *y, *out, *work; int64_t arg[8]; };
template <class T = float> GlobalTensor<T> Gm(uint8_t* address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<T*>(address));
  return tensor;
}
#define BUFFER(Name, position, Default) \\
  template <class T = Default> LocalTensor<T> Name(uint32_t bytes = 0) { \\
    return LocalTensor<T>(TPosition::position, bytes, (1 << 20) / sizeof(T)); \\
  }
BUFFER(L1, A1, half) BUFFER(L0A, A2, half) BUFFER(L0B, B2, half) BUFFER(L0C, CO1, float)
BUFFER(Table, C2, float) BUFFER(Ub, VECCALC, float)
#define SET(event, id) SetFlag<HardEvent::event>(id)
#define WAIT(event, id) WaitFlag<HardEvent::event>(id)
#define SYNC(event) SET(event, 0), WAIT(event, 0)
"""
_KERNEL = """\
__global__ __aicore__ void Kernel{number}(Arguments all) {{
  auto& [x, y, out, work, arg] = all;
  if ASCEND_IS_AIC {{
{cube}
  }} else {{
{vector}
  }}
}}
extern "C" int launch{number}(uint32_t blocks, void* stream, Arguments* all, uint64_t* sizes) {{
  using AscendSim::Use;
  if (!sizes) return AscendSim::Launch<Kernel{number}>("small", blocks, stream, {{}}, *all);
  return AscendSim::Launch<Kernel{number}>("small", blocks, stream, {{
      {{"x", all->x, sizes[0], Use::kInput}}, {{"y", all->y, sizes[1], Use::kInput}},
      {{"out", all->out, sizes[2], Use(sizes[4]), sizes[5], sizes[6]}},
      {{"work", all->work, sizes[3], Use::kWorkspace}}}}, *all);
}}
"""


class Library:
    """Kernels with the operands `x`, `y`, `out` and `work`, and the integers `arg`."""

    def __init__(self, cores, header=""):
        self.cores, self.text, self.count = cores, _PRELUDE + header + "\n", 0
        self.built = functools.cache(self._build)

    def add(self, body="", *, cube="", vector=""):
        bodies = {"cube": cube, "vector": vector} | ({self.cores: body} if body else {})
        bodies = {side: textwrap.dedent(text) for side, text in bodies.items()}
        self.text += _KERNEL.format(number=self.count, **bodies)
        self.count += 1
        return SmallKernel(self, self.count - 1)

    def _build(self, arch):
        recipe = ascendc.kernel_recipe("small", self.text, arch, self.cores, [f"-I{CATLASS}"])
        path = builder.build(recipe, Path(cache_dir()) / "small_kernels")
        ascendc.load()
        return ctypes.CDLL(str(path))


@dataclass
class Outcome:
    run: ascendc.KernelRun
    out: torch.Tensor | None

    @property
    def result(self):
        assert not self.run.findings, self.run.findings[0]
        return self.out

    def finding(self, kind):
        """The first finding, which must be of this kind."""
        assert self.run.findings, f"no {kind} was found"
        assert self.run.findings[0].kind == kind, self.run.findings[0]
        return self.run.findings[0]


@dataclass
class SmallKernel:
    library: Library
    number: int

    def launch(self, arch, tensors, args=(), blocks=1, updates=False, named=True):
        """Queues it on `x`, `y`, `out` and `work`, which are on the device or None."""
        out = tensors[2]
        gaps = out is not None and out.dim() == 2 and not out.is_contiguous()
        rows = (out.shape[1] * out.itemsize, out.stride(0) * out.itemsize) if gaps else (0, 0)
        sizes = (ctypes.c_uint64 * 7)(*map(_span, tensors), 2 if updates else 1, *rows)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        entry = self.library.built(arch)[f"launch{self.number}"]
        stream = torch_npu._C._npu_getCurrentRawStream(torch.npu.current_device())
        arguments = (ctypes.c_int64 * 12)(*addresses, *args)
        return entry(blocks, ctypes.c_void_p(stream), arguments, sizes if named else None)

    def __call__(
        self, x=None, y=None, out=None, work=None, *, chip=A2, args=(), blocks=1, updates=False,
        named=True, **settings,
    ):  # fmt: skip
        tensors = [None if tensor is None else tensor.npu() for tensor in (x, y, out, work)]
        with ascendc.simulate(**{"checks": True, "collect": True, "chip": chip} | settings) as runs:
            assert self.launch(chip.arch, tensors, args, blocks, updates, named) == 0
        (run,) = runs
        return Outcome(run, None if out is None else tensors[2].cpu())


def text_at(line):
    return Path(line.file).read_text().splitlines()[line.line - 1].strip()


def integers(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def _span(tensor):
    if tensor is None:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
