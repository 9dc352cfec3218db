"""What a choice's name says of it."""

import re
from typing import Any

from torch_npu_inductor.tuning.measurements import ChoiceFields

_BUILT_IN = re.compile(
    r"catlass_(?P<m>\d{1,5})x(?P<n>\d{1,5})x(?P<k>\d{1,5})_k(?P<l0_k>\d{1,5})_s(?P<stages>\d)"
    r"_(?P<along>[mn])(?P<group>\d{1,5})(_split(?P<splits>\d{1,5}))?(?P<stream>_stream)?"
    r"(_keepa(?P<a_slots>\d{1,5}))?(_keepb(?P<b_slots>\d{1,5}))?(_batch(?P<matrices>\d{1,5}))?"
    r"(_pack(?P<repack>ab|a|b))?(?P<stagger>_stagger)?"
    r"(?P<on_cube>_oncube)?(_cores(?P<cores>\d{1,5}))?(_lead(?P<lead>\d{1,3}))?"
    r"(?P<bypass>_bypass)?(?P<carry>_carry)?"
    r"(?:_int8|_grouped|_wide|_mx|_fused){0,3}",
    re.ASCII,
)


def fields_of(name: str) -> ChoiceFields:
    """For a choice that a file only names: a loser, or a kernel that a user has pinned."""
    matmul, then, _ = name.partition(", then ")
    if matmul.startswith(("aten.", "npu.")):
        return ChoiceFields("aten", unfused=bool(then))
    if then or name.startswith("triton_"):
        return ChoiceFields("catlass" if then else "triton", unfused=bool(then))
    if not (match := _BUILT_IN.fullmatch(name)):
        return ChoiceFields("catlass")
    parts = {key: text for key, text in match.groupdict().items() if text}
    config: dict[str, Any] = {
        key: int(text) if text.isdigit() else text.startswith("_") or text
        for key, text in parts.items()
    }
    return ChoiceFields("catlass", "matmul", config)


def is_built_in(name: str) -> bool:
    return bool(_BUILT_IN.fullmatch(name))
