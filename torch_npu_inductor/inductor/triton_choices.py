"""Enters torch_npu's Triton matmul templates in our races, where the device offers them."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from triton.errors import TritonError

from catlass_templates.graph.fusion import Computation
from catlass_templates.problem import Format
from torch_npu_inductor.compat.inductor import ir, lowering, npu_triton_templates, realize_inputs
from torch_npu_inductor.inductor.benchmarking import move_request
from torch_npu_inductor.inductor.site import Site
from torch_npu_inductor.installation import release
from torch_npu_inductor.ops import Tensors
from torch_npu_inductor.tuning import switches
from torch_npu_inductor.tuning.choices import Choice, Launch
from torch_npu_inductor.tuning.measure.bench import Rejected


@dataclass(unsafe_hash=True)
class TritonChoice(Choice):
    code_key: str
    request: Any = field(compare=False, repr=False)
    backend = "triton"

    def __post_init__(self) -> None:
        self.name = f"triton_{self.code_key[:12]}"

    def build(self) -> None:
        try:
            self.request.precompile()
        except (RuntimeError, TritonError) as error:
            # Routine: torch_npu offers tiles that overflow a buffer and lets the compiler say so.
            raise Rejected(f"it did not compile: {error}", faulty=False) from None

    @contextlib.contextmanager
    def bind(self, problem: Computation, tensors: Tensors) -> Iterator[Launch]:
        request = copy.copy(self.request)
        move_request(request, tensors.out.device)
        try:
            yield request.make_run_fn(*tensors.aten_inputs, out=tensors.out)
        finally:
            request.cleanup_run_fn()


def on_offer(site: Site) -> dict[str, tuple[Choice, ir.ChoiceCaller]]:
    """Each Triton choice by name, with the caller that lowers it."""
    (mm, bmm), problem, layout = npu_triton_templates(), site.problem, site.layout
    # Ranks agree by name on kernels that all of them can make without lowering anything.
    if "TRITON" not in switches.backends() or switches.shares_tuning() or not problem.is_plain:
        return {}
    if not (mm.use_triton_template(layout) and _takes_plain_operands(site)):
        return {}
    a, b, *bias = site.inputs
    sizes = problem.m, problem.n, problem.k
    callers: list[Any] = []
    if problem.op == "mm":
        mm.add_npu_triton_mm_choices(callers, layout, a, b, *sizes)
        mm.add_npu_persistent_mm_choices(callers, layout, a, b, *sizes)
    elif problem.op == "bmm":
        batch = [problem.batch] if release("torch-npu") == "2.13" else []
        bmm.add_npu_triton_bmm_choices(callers, layout, a, b, *sizes, *batch)
    elif problem.op == "addmm" and problem.bias and problem.bias.column == 1:
        # torch_npu's template cannot do a single column, and would copy a bias that has only one.
        expanded = realize_inputs(lowering.expand(ir.TensorBox(bias[0]), layout.size))
        scalars = {"alpha": site.call.alpha, "beta": site.call.beta}
        mm.add_npu_triton_addmm_choices(callers, layout, expanded, a, b, *sizes, **scalars)
    choices = [TritonChoice(caller.bmreq.module_cache_key, caller.bmreq) for caller in callers]
    return {pair[0].name: pair for pair in zip(choices, callers, strict=True)}


def _takes_plain_operands(site: Site) -> bool:
    """Whether its kernels take one pointer for each operand, as our bench passes them.

    A Triton template merges operands that share a buffer, and builds offsets and sizes in.
    """
    is_contiguous = npu_triton_templates()[0].is_contiguous_striding
    layouts = [operand.get_layout() for operand in site.inputs]
    return (
        site.problem.b_format is Format.ND
        and len({operand.get_name() for operand in site.inputs}) == len(layouts)
        and not any(layout.offset or layout.get_free_symbol_uses() for layout in layouts)
        and all(is_contiguous(each.size[-2:], each.stride[-2:]) for each in layouts[:2])
    )
