"""What format 1 means today. Its entries are kept as they are, in sections marked by origin."""

import re
from typing import Any

from catlass_templates import DType, Problem
from catlass_templates.problem import FLOAT_DTYPES
from torch_npu_inductor.tuning.measurements import ChoiceFields

ORIGIN = "format 1"
_FLOAT_OPS = ("mm", "addmm", "bmm", "baddbmm", "npu_grouped_matmul", "_grouped_mm")
_INT8_OPS = ("npu_quant_matmul", "npu_grouped_matmul")
_BUILT_IN = re.compile(
    r"catlass_(?P<m>\d{1,5})x(?P<n>\d{1,5})x(?P<k>\d{1,5})_k(?P<l0_k>\d{1,5})_s(?P<stages>\d)"
    r"_(?P<along>[mn])(?P<group>\d{1,5})(_split(?P<splits>\d{1,5}))?(?P<stream>_stream)?"
    r"(_keepa(?P<a_slots>\d{1,5}))?(_keepb(?P<b_slots>\d{1,5}))?(_batch(?P<matrices>\d{1,5}))?"
    r"(_pack(?P<repack>ab|a|b))?(?P<stagger>_stagger)?"
    r"(?P<on_cube>_oncube)?(_cores(?P<cores>\d{1,5}))?(_lead(?P<lead>\d{1,3}))?"
    r"(?P<family>_fused|_int8|_grouped|_int8_grouped)?",
    re.ASCII,
)
_NOT_JSON = re.compile(rb'("value"\s*:\s*)(-?Infinity|NaN)\b')


def as_json(content: bytes) -> bytes:
    """Format 1 wrote an epilogue's infinite constants bare."""
    is_plain = b"Infinity" not in content and b"NaN" not in content
    return content if is_plain else _NOT_JSON.sub(rb'\1"\2"', content)


def fields_of(name: str) -> ChoiceFields:
    """Format 1 knew a choice by its name alone, as does a user who pins a kernel."""
    matmul, then, _ = name.partition(", then ")
    if matmul.startswith(("aten.", "npu.")):
        return ChoiceFields("aten", unfused=bool(then))
    if then or name.startswith("triton_"):
        return ChoiceFields("catlass" if then else "triton", unfused=bool(then))
    if not (match := _BUILT_IN.fullmatch(name)):
        return ChoiceFields("catlass")
    parts = {key: text for key, text in match.groupdict().items() if text}
    family = parts.pop("family", None)
    config: dict[str, Any] = {
        key: int(text) if text.isdigit() else text.startswith("_") or text
        for key, text in parts.items()
    }
    template = "matmul" if family is None else "fused" if family == "_fused" else "quant_grouped"
    return ChoiceFields("catlass", template, config)


def had_to_hold(problem: Problem) -> bool:
    """Whether every program that ran strictly from format 1, and meets `problem`, has it there.

    Epilogues do not count, since a later release may find longer ones in the same graph.
    """
    if problem.is_fused or problem.b_dtype or problem != problem.in_plain_formats():
        return False
    if problem.dtype is DType.INT8:
        return problem.op in _INT8_OPS and problem.out_dtype in (DType.FLOAT16, DType.BFLOAT16)
    return problem.op in _FLOAT_OPS and problem.dtype in FLOAT_DTYPES and not problem.out_dtype
