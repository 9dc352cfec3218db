"""Writes a graph's matmuls into its generated code.

A hit in Inductor's graph cache skips lowering, so the code itself must carry each kernel's source
and what `report()` needs.
"""

from collections.abc import Mapping
from typing import Any

from catlass_templates.graph.fusion import Computation
from torch_npu_inductor import results
from torch_npu_inductor.inductor import arguments, compiled, graph_cache, log, switches
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.tuning.choices import CatlassChoice
from torch_npu_inductor.tuning.store.coverage import WayIn
from torch_npu_inductor.tuning.tuner import Tuner

_ATTRIBUTE = "npu_inductor_matmuls"
_IMPORTS = (
    "from catlass_templates import KernelSource",
    "from catlass_templates.epilogue_tree import Node",
    "from catlass_templates.graph.fusion import Fusion, Input, Norm, Prologue, Store",
    "from catlass_templates.problem import DType, Extra, Format, Problem, Role, Strides",
    f"import {compiled.__name__} as npu_inductor",
)


class GraphMatmuls:
    def __init__(self, has_python_wrapper: bool, way_in: WayIn) -> None:
        self.way_in = way_in
        self.has_done_its_share = False
        self.tuner = Tuner.as_switched(switches.tuning_settings())
        self.results: list[TuningResult] = []
        self.seconds = 0.0  # Spent on measuring.
        self._has_python_wrapper = has_python_wrapper
        self._shared: dict[str, str] = {}
        self._lines: list[str] = []

    @classmethod
    def of(cls, graph: Any) -> "GraphMatmuls":
        """Those of the module that `graph` is written into; a subgraph shares its parent's."""
        while hasattr(graph, "parent"):
            graph = graph.parent
        if not hasattr(graph, _ATTRIBUTE):
            has_python_wrapper = not (graph.cpp_wrapper or graph.fx_wrapper)
            setattr(graph, _ATTRIBUTE, cls(has_python_wrapper, switches.way_in(graph.graph)))
        return getattr(graph, _ATTRIBUTE)

    def add(self, result: TuningResult) -> None:
        """Declares a matmul that no kernel of ours runs."""
        if self._has_python_wrapper:
            self._lines.append(f"npu_inductor.declare({self._declared(result)})")
        else:
            results.record(result)

    def add_call(
        self,
        result: TuningResult,
        problem: Computation,
        kernels: Mapping[int, CatlassChoice | None],
        device: str,
    ) -> str:
        """Declares a matmul that we launch, and returns the name by which the code calls it."""
        name = f"catlass_{result.op}_{len(self._lines)}"
        chip = next(filter(None, kernels.values())).chip.name
        routes = "".join(
            f"({m}, {kernel and self._share('kernel', f'npu_inductor.{kernel.binary!r}')}), "
            for m, kernel in kernels.items()
        )
        plan = self._share("plan", f"npu_inductor.Plan({problem!r}, {chip!r}, ({routes}))")
        declared = self._declared(result)
        self._lines.append(f"{name} = npu_inductor.matmul({plan}, {declared}, {device!r})")
        return name

    def code(self) -> list[str]:
        shared = (f"{name} = {text}" for text, name in self._shared.items())
        return [*graph_cache.notes(self.tuner), *_IMPORTS, *shared, *self._lines]

    def _declared(self, result: TuningResult) -> str:
        self.results.append(result)
        declared = result.as_cached()  # Whoever loads the code from a cache has measured nothing.
        if declared != result:
            compiled.expect(declared, result)
        return self._share("result", repr(declared.to_dict()))

    def _share(self, kind: str, text: str) -> str:
        """A variable for an expression. A model's layers repeat the same few long ones."""
        return self._shared.setdefault(text, f"matmul_{kind}_{len(self._shared)}")


def write_declarations(graph: Any) -> None:
    """Puts what our lines need, and the graph's matmuls, at the top of its new wrapper."""
    if "npu" in graph.device_types:
        graph.wrapper_code.header.writeline(arguments.IMPORT)
    if matmuls := getattr(graph, _ATTRIBUTE, None):
        graph.wrapper_code.header.writelines(matmuls.code())
        log.write_summary(matmuls.results, matmuls.seconds)
