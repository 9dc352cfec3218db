"""Builds epilogue trees, and runs them as `kernel_harness` runs plain matmuls."""

import re
from dataclasses import dataclass, replace

import torch
from kernel_harness import Case, Stored, launch_cleanly

from catlass_templates import Strides
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.gemm.steps import FIRST_CONSTANT
from catlass_templates.graph.fusion import Fusion, Input, Store
from catlass_templates.graph.operations import OPERATIONS
from torch_npu_inductor.ops import epilogues

UNARY, BINARY = (
    tuple(
        name
        for name, operation in OPERATIONS.items()
        if operation.arity == arity and not operation.reduces and not name.endswith("_backward")
    )
    for arity in (1, 2)
)
PICK = FIRST_CONSTANT - 1  # Its top byte only raises a limit on cores beyond any chip's.
DRIVER = re.compile(r"Driver<(\d+), (\d+),(.*)>>>;", re.DOTALL)
IF_PICKED = f"""\
#define OUTLINED __attribute__((noinline))
template <uint32_t kIndex, class... Steps>
struct IfPicked : Step {{
  static constexpr bool kScales = (Steps::kScales || ...);
  static constexpr bool kSelects = (Steps::kSelects || ...);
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
    inputs = tuple(Input(dtype, Strides(*strides)) for dtype, strides in extras)
    return Fusion((problem,), (Store(tree, out_dtype or problem.dtype, problem.out),), inputs)


def with_tree(fusion, tree):
    return replace(fusion, stores=(replace(fusion.stores[0], node=tree),))


def source_of(config, problem, chip, among=()):
    """To save compiles, the binary holds the steps of all trees `among`, and a parameter picks."""
    assert config.why_not(problem, chip) is None
    source = config.source(problem, chip)
    if not among:
        return source
    found = [DRIVER.search(config.source(with_tree(problem, t), chip).text) for t in among]
    areas, staging = (max(int(match[group]) for match in found) for group in (1, 2))
    steps = ", ".join(f"IfPicked<{index}, {match[3]}>" for index, match in enumerate(found))
    text = DRIVER.sub(f"Driver<{areas}, {staging}, {steps}>>>;", source.text)
    parameters = list(source.parameters)
    parameters[PICK] |= among.index(problem.stores[0].node) << 24
    return replace(source, text=text.replace("using Kernel", IF_PICKED), parameters=parameters)


@dataclass
class FusedCase(Case):
    def __post_init__(self):
        self.fusion, (self.problem,), (self.store,) = (
            self.problem,
            self.problem.matmuls,
            self.problem.stores,
        )
        super().__post_init__()
        shape, generator = self.out.cpu.shape, torch.Generator().manual_seed(1)

        def stored(dtype, strides, generator):
            dtype = getattr(torch, dtype.value)
            return Stored(shape, strides[-len(shape) :], dtype, self.offset, generator)

        self.extras = [stored(x.dtype, x.strides, generator) for x in self.fusion.inputs]
        self.out = stored(self.store.dtype, self.store.strides, None)

    @property
    def arguments(self):
        return *super().arguments, tuple(stored.npu for stored in self.extras)

    def product(self):
        return super().expected().to(self.a.cpu.dtype)

    def expected(self):
        return epilogues.evaluate(self.store.node, self._leaves())

    def run(self, source, chip, cores=None):
        return launch_cleanly(source, chip, self.arguments, cores)

    def output(self):
        return self._output_in(self.out.device_storage.cpu())

    def assert_close(self):
        """As `assert_exact`, but within the error that the tuner allows an exact product."""
        expected = self.expected()
        no_error = {PRODUCT: torch.zeros_like(expected)}
        bound = epilogues.error_bound(self.store.node, self._leaves(), no_error)
        storage = self.out.device_storage.cpu()
        got, precision = self._output_in(storage), torch.finfo(storage.dtype)
        bound += precision.eps * (expected.abs() + precision.tiny)
        rounded = expected.to(got.dtype)
        right = ((got - expected).abs() <= bound) | (got == rounded)
        right |= ~bound.isfinite() & (got.isnan() == rounded.isnan())  # Something overflowed.
        assert right.all(), (got[~right], expected[~right])
        got.fill_(torch.nan)
        assert storage.isnan().all()

    def _leaves(self):
        return epilogues.leaves(self.fusion, [self.product()], [x.cpu for x in self.extras])

    def _output_in(self, storage):
        view = self.out.cpu
        return storage.as_strided(view.shape, view.stride(), view.storage_offset())
