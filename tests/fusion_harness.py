"""Builds epilogue trees, and runs them as `kernel_harness` runs plain matmuls."""

import re
from dataclasses import dataclass, replace

import torch
from kernel_harness import Case, Stored, launch_cleanly

from catlass_templates import Strides
from catlass_templates.epilogue_steps import FIRST_CONSTANT, out_dtype
from catlass_templates.epilogue_tree import Node
from catlass_templates.families.fused import FusedConfig
from catlass_templates.problem import Extra
from torch_npu_inductor.ops import epilogues

PICK = FIRST_CONSTANT - 1  # Its top byte only raises a limit on cores beyond any chip's.
DRIVER = re.compile(r"Driver<(\d+), (\d+),(.*)>>;", re.DOTALL)
IF_PICKED = f"""\
#define OUTLINED __attribute__((noinline))
template <uint32_t kIndex, class... Steps>
struct IfPicked : Step {{
  CATLASS_DEVICE static bool On(const Chunk& c) {{
    return c.matmul.parameters[{PICK}] >> 24 == kIndex;
  }}
  OUTLINED static void Load(const Chunk& c) {{ if (On(c)) (Steps::Load(c), ...); }}
  OUTLINED static void LoadSums(const Chunk& c) {{ if (On(c)) (Steps::LoadSums(c), ...); }}
  OUTLINED static void Compute(const Chunk& c) {{ if (On(c)) (Steps::Compute(c), ...); }}
  OUTLINED static void Store(const Chunk& c) {{ if (On(c)) (Steps::Store(c), ...); }}
}};
using Kernel"""


def op(name, *args):
    """A node whose arguments may be numbers."""
    return Node(name, tuple(a if isinstance(a, Node) else Node("constant", value=a) for a in args))


def extra(index):
    return Node("extra", value=index)


def cast(node, dtype):
    return Node("cast", (node,), dtype.value)


def fused(problem, tree, *extras, out_dtype=None):
    """Each of `extras` is a dtype and strides."""
    extras = tuple(Extra(dtype, Strides(*strides)) for dtype, strides in extras)
    return replace(problem, epilogue=tree, extras=extras, out_dtype=out_dtype)


def source_of(matmul, problem, chip, among=()):
    """To save compiles, the binary holds the steps of all trees `among`, and a parameter picks."""
    config = FusedConfig(matmul)
    assert config.why_not(problem, chip) is None
    source = config.source(problem, chip)
    if not among:
        return source
    found = [DRIVER.search(config.source(replace(problem, epilogue=t), chip).text) for t in among]
    areas, staging = (max(int(match[group]) for match in found) for group in (1, 2))
    steps = ", ".join(f"IfPicked<{index}, {match[3]}>" for index, match in enumerate(found))
    text = DRIVER.sub(f"Driver<{areas}, {staging}, {steps}>>;", source.text)
    parameters = list(source.parameters)
    parameters[PICK] |= among.index(problem.epilogue) << 24
    return replace(source, text=text.replace("using Kernel", IF_PICKED), parameters=parameters)


@dataclass
class FusedCase(Case):
    def __post_init__(self):
        super().__post_init__()
        shape, generator = self.out.cpu.shape, torch.Generator().manual_seed(1)

        def stored(dtype, strides, generator):
            dtype = getattr(torch, dtype.value)
            return Stored(shape, strides[-len(shape) :], dtype, self.offset, generator)

        self.extras = [stored(*extra[:2], generator) for extra in self.problem.extras]
        self.out = stored(out_dtype(self.problem), self.problem.out, None)

    @property
    def arguments(self):
        return *super().arguments, tuple(stored.npu for stored in self.extras)

    def product(self):
        return super().expected().to(self.a.cpu.dtype)

    def expected(self):
        return epilogues.evaluate(self.problem.epilogue, [self.product()], self._extras_on_cpu())

    def run(self, source, chip, cores=None):
        return launch_cleanly(source, chip, self.arguments, cores)

    def output(self):
        return self._output_in(self.out.device_storage.cpu())

    def assert_close(self):
        """As `assert_exact`, but within the error that the tuner allows an exact product."""
        product, expected = self.product(), self.expected()
        no_error = torch.zeros_like(expected)
        bound = epilogues.error_bound(
            self.problem.epilogue, [product], [no_error], self._extras_on_cpu()
        )
        storage = self.out.device_storage.cpu()
        got, precision = self._output_in(storage), torch.finfo(storage.dtype)
        bound += precision.eps * (expected.abs() + precision.tiny)
        rounded = expected.to(got.dtype)
        right = ((got - expected).abs() <= bound) | (got == rounded)
        right |= ~bound.isfinite() & (got.isnan() == rounded.isnan())  # Something overflowed.
        assert right.all(), (got[~right], expected[~right])
        got.fill_(torch.nan)
        assert storage.isnan().all()

    def _extras_on_cpu(self):
        return [stored.cpu for stored in self.extras]

    def _output_in(self, storage):
        view = self.out.cpu
        return storage.as_strided(view.shape, view.stride(), view.storage_offset())
