"""Writes a graph's matmuls into its generated code.

A hit in Inductor's graph cache skips lowering, so the code itself must carry each kernel's source
and what `report()` needs.
"""

from collections.abc import Mapping
from typing import Any

from catlass_templates import Problem
from torch_npu_inductor import results
from torch_npu_inductor.inductor import compiled, switches
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.toolchain.deployment import portable_key
from torch_npu_inductor.tuning.entrants import CatlassEntrant
from torch_npu_inductor.tuning.sharing import SharedOutcomes
from torch_npu_inductor.tuning.tuner import Tuner
from torch_npu_inductor.tuning.winners import WinnerCache

PROVISIONAL = "# Not cached: its tuning met a passing trouble, or changed the tuning file."
_ATTRIBUTE = "npu_inductor_matmuls"
_IMPORTS = (
    "from catlass_templates import KernelSource",
    "from catlass_templates.epilogue_tree import Node",
    "from catlass_templates.problem import DType, Extra, Format, Problem, Role, Strides",
    f"from {compiled.__package__} import compiled as npu_inductor",
)


class GraphMatmuls:
    def __init__(self, has_python_wrapper: bool) -> None:
        self.has_done_its_share = False
        self.tuner = Tuner(
            switches.tuning_settings(),
            WinnerCache(switches.winners_folder()),
            switches.isolation(),
            shared=SharedOutcomes.of_this_job() if switches.shares_tuning() else None,
        )
        self._has_python_wrapper = has_python_wrapper
        self._sources: dict[CatlassEntrant, str] = {}
        self._shared: dict[str, str] = {}
        self._lines: list[str] = []

    @classmethod
    def of(cls, graph: Any) -> "GraphMatmuls":
        """Those of the module that `graph` is written into; a subgraph shares its parent's."""
        while hasattr(graph, "parent"):
            graph = graph.parent
        if not hasattr(graph, _ATTRIBUTE):
            setattr(graph, _ATTRIBUTE, cls(not (graph.cpp_wrapper or graph.fx_wrapper)))
        return getattr(graph, _ATTRIBUTE)

    def add(self, result: TuningResult) -> None:
        """Declares a matmul that no kernel of ours runs."""
        if self._has_python_wrapper:
            self._lines.append(f"npu_inductor.declare({self._share('result', _fields(result))})")
        else:
            results.record(result)

    def add_call(
        self, result: TuningResult, problem: Problem, kernels: Mapping[int, CatlassEntrant | None]
    ) -> str:
        """Declares a matmul that we launch, and returns the name by which the code calls it."""
        name = f"catlass_{result.op}_{len(self._lines)}"
        routes = ", ".join(
            f"{m}: {kernel and self._variable(kernel)}" for m, kernel in kernels.items()
        )
        shape, fields = (
            self._share("problem", repr(problem)),
            self._share("result", _fields(result)),
        )
        arguments = f"{shape}, {{{routes}}}, {fields}"
        self._lines.append(f"{name} = npu_inductor.CatlassMatmul({arguments})")
        return name

    def code(self) -> list[str]:
        if not self._lines:
            return []
        loads = (
            f"{name} = npu_inductor.load({each.source!r}, {each.chip.name!r}, "
            f"{portable_key(each.source, each.chip)!r})"
            for each, name in self._sources.items()
        )
        notes = [] if self.tuner.is_repeatable else [PROVISIONAL]
        shared = (f"{name} = {text}" for text, name in self._shared.items())
        return [*notes, *_IMPORTS, *loads, *shared, *self._lines]

    def _share(self, kind: str, text: str) -> str:
        """A variable for an expression. A model's layers repeat the same few long ones."""
        return self._shared.setdefault(text, f"matmul_{kind}_{len(self._shared)}")

    def _variable(self, kernel: CatlassEntrant) -> str:
        return self._sources.setdefault(kernel, f"catlass_kernel_{len(self._sources)}")


def _fields(result: TuningResult) -> str:
    declared = result.as_cached()  # Whoever loads the code from a cache has measured nothing.
    if declared != result:
        compiled.expect(declared, result)
    return repr(declared.to_dict())


def write_declarations(graph: Any) -> None:
    """Puts the graph's matmuls, if it has any, at the top of its new wrapper."""
    if matmuls := getattr(graph, _ATTRIBUTE, None):
        graph.wrapper_code.header.writelines(matmuls.code())
