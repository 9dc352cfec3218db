"""Matmul problems, Ascend chips and the kernel templates that fit one to the other."""

from catlass_templates.chips import Architecture, Chip, chip_named
from catlass_templates.fingerprints import fingerprint
from catlass_templates.gemm.config import MatmulConfig
from catlass_templates.problem import DType, Problem, Strides
from catlass_templates.registry import Candidates, candidates, register, templates, unregister
from catlass_templates.template import KernelConfig, KernelSource, Template

__all__ = [
    "Architecture",
    "Candidates",
    "Chip",
    "DType",
    "KernelConfig",
    "KernelSource",
    "MatmulConfig",
    "Problem",
    "Strides",
    "Template",
    "candidates",
    "chip_named",
    "fingerprint",
    "register",
    "templates",
    "unregister",
]
