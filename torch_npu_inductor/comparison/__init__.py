"""One step of a model, with torch_npu alone and with this package."""

from torch_npu_inductor.comparison.kernel_time import KernelTime
from torch_npu_inductor.comparison.result import Comparison, UntunedMatmul
from torch_npu_inductor.comparison.runs import CannotCompare, compare

__all__ = ["CannotCompare", "Comparison", "KernelTime", "UntunedMatmul", "compare"]
