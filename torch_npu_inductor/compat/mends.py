"""Where the Inductor backend of torch_npu 2.14.0 lags behind torch 2.14, and fails without us."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_npu_inductor.installation import release

Function = Callable[..., Any]


class Mend(NamedTuple):
    """`wrap` gives what takes the place of the function `name`, which has these `parameters`."""

    module: str
    name: str
    parameters: tuple[str, ...]
    wrap: Callable[[Function], Function]
    why: str

    def owner(self) -> Any:
        class_name = self.name.rpartition(".")[0]
        module = sys.modules[self.module]
        return getattr(module, class_name) if class_name else module

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]


def _taking_strict_sum(make_reduction: Function) -> Function:
    def make(
        reduction_type: str, override_return_dtype: Any = None, *, strict_sum: bool = False
    ) -> Any:
        # Inductor sets it only for tensors on CUDA, beside which torch_npu does not load.
        return make_reduction(reduction_type, override_return_dtype)

    return make


_MENDS = (
    # Each load of torch_npu's backend copies the second over the first.
    *(
        Mend(
            module,
            "make_reduction",
            ("reduction_type", "override_return_dtype"),
            _taking_strict_sum,
            why="torch_npu's lacks the `strict_sum` that torch passes, so no sum compiles",
        )
        for module in ("torch._inductor.lowering", "torch_npu._inductor.lowering")
    ),
    Mend(
        "torch_npu._inductor.codegen.npu_combined_scheduling",
        "NPUCombinedScheduling.can_fuse_reduction_epilogue",
        ("self", "node1", "node2"),
        lambda _: lambda self, node1, node2: False,
        why="it is CUDA's, and fails on whatever follows a Triton template, such as flex attention",
    ),
)


def are_needed() -> bool:
    return release("torch-npu") == "2.14"


def mends() -> list[Mend]:
    """Of the modules that are loaded."""
    return [mend for mend in _MENDS if mend.module in sys.modules and are_needed()]
