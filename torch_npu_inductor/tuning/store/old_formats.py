"""What the reader fills in for files of formats 1 and 2. No other module knows of those."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from catlass_templates.problem import DType, Format, Role
from torch_npu_inductor.tuning.measurements import ChoiceFields
from torch_npu_inductor.tuning.store import HARD_KEYS, Platform, kernel_names, old_fusions
from torch_npu_inductor.tuning.store.coverage import EVERYTHING, covering

_OF_FORMAT_1 = "mm addmm bmm baddbmm _grouped_mm npu_quant_matmul npu_grouped_matmul"
_ADDED_IN_FORMAT_2 = """
    mm.dtype addmm.dtype bmm.dtype baddbmm.dtype _int_mm npu_quant_matmul.int32
    npu_grouped_matmul.int32 npu_quant_matmul.mx npu_grouped_matmul.mx
"""
_COVERAGE = {
    1: covering(_OF_FORMAT_1, "compiled"),
    2: covering(_OF_FORMAT_1 + _ADDED_IN_FORMAT_2, "compiled", "eager"),
}
_TEMPLATES = "fused", "quant_grouped", "wide_output", "mx"
_NOT_JSON = re.compile(rb'("value"\s*:\s*)(-?Infinity|NaN)\b')


def as_json(content: bytes) -> bytes:
    """Format 1 wrote an epilogue's infinite constants bare."""
    is_plain = b"Infinity" not in content and b"NaN" not in content
    return content if is_plain else _NOT_JSON.sub(rb'\1"\2"', content)


def with_fusion(line: msgspec.Raw, is_tuned: bool, as_json: Callable[[Any], Any]) -> msgspec.Raw:
    """Both formats spelled a fusion as one problem with more fields. Raises ValueError."""
    entry = msgspec.json.decode(line, type=dict)
    problem = entry.get("problem") if is_tuned else entry
    if not (isinstance(problem, dict) and problem.keys() & old_fusions.FIELDS):
        return line
    if "matmuls" in problem:  # Today's, whose summary has an `epilogue` too.
        return line
    fields = as_json(old_fusions.upgraded(problem))
    return msgspec.Raw(msgspec.json.encode({**entry, "problem": fields} if is_tuned else fields))


def with_template(name: str, choice: ChoiceFields) -> ChoiceFields:
    """The built-in kernels had several templates, whose configs are all today's."""
    is_old = choice.template in _TEMPLATES and kernel_names.is_built_in(name)
    return msgspec.structs.replace(choice, template="matmul") if is_old else choice


class InFractals(msgspec.Struct, gc=False):
    """The entry that a line of format 1 implies. Most are never asked for, so it is made late."""

    line: msgspec.Raw

    def __bytes__(self) -> bytes:
        entry = msgspec.json.decode(self.line)
        problem = entry["problem"]
        problem.get("matmuls", [problem])[0]["b_format"] = Format.FRACTAL_NZ.value
        for choice in entry["outcome"].get("choices", {}).values():
            choice.pop("binary", None)  # It was verified on another weight.
        return msgspec.json.encode(entry)


class Upgrade:
    """Is shown a file's sections and entries in turn, and adds what those of format 1 implied.

    Format 1 did not say whether a weight was in FRACTAL_NZ, so its entries served both. Format 2
    kept them under the key `origin`.
    """

    def __init__(self, version: int, shelf: Callable[[Any], int]) -> None:
        self.covers = _COVERAGE.get(version, EVERYTHING)
        self._version, self._shelf = version, shelf
        self._platform: Platform = {}
        self._is_format_1 = False
        self._for_both: list[tuple[Platform, int, int, msgspec.Raw]] = []
        self._in_fractals: set[int] = set()

    def with_roles(self, problem: Any, line: msgspec.Raw) -> msgspec.Raw:
        """Format 1 told a matmul's group list and scales by their places, and 2 kept its lines."""
        if self._version > 2 or not getattr(problem, "extras", None):
            return line
        if any(extra.role is not Role.INPUT for extra in problem.extras):
            return line
        roles = [Role.GROUP_LIST] * bool(problem.grouped_along)
        roles += [Role.SCALE, Role.TOKEN_SCALE] * (problem.dtype is DType.INT8)
        entry = msgspec.json.decode(line)
        for extra, role in zip(entry.get("problem", entry)["extras"], roles, strict=False):
            extra[2:] = role.value, Format.ND.value
        return msgspec.Raw(msgspec.json.encode(entry))

    def begin(self, valid_for: Platform) -> Platform:
        """The section's platform, as it is stated today."""
        self._is_format_1 = self._version == 1 or "origin" in valid_for
        self._platform = {key: value for key, value in valid_for.items() if key != "origin"}
        if self._is_format_1:
            self.covers = _COVERAGE[1]
        return self._platform

    def note(self, problem: Any, line: msgspec.Raw) -> None:
        whole, problem = problem, getattr(problem, "matmuls", [problem])[0]
        is_fractal = problem.b_format is Format.FRACTAL_NZ
        if not (is_fractal or (self._is_format_1 and _could_be_fractal(problem))):
            return
        shelf = self._shelf(whole)
        dtypes = problem.dtype, problem.out_dtype, problem.bias_dtype, problem.lists_sizes
        key = hash((shelf, dtypes, *map(self._platform.get, HARD_KEYS)))
        if is_fractal:
            self._in_fractals.add(key)
        else:
            self._for_both.append((self._platform, shelf, key, line))

    def implied_entries(self) -> Iterator[tuple[Platform, int, InFractals]]:
        """Each with its shelf. A weight that has since been tuned in FRACTAL_NZ needs none."""
        for platform, shelf, key, line in self._for_both:
            if key not in self._in_fractals:
                yield platform, shelf, InFractals(line)


def _could_be_fractal(problem: Any) -> bool:
    """Only whole matrices of 8 or 16 bits can, or their transposes."""
    is_whole = problem.b[1:] in ((problem.n, 1), (1, problem.k))
    return is_whole and problem.dtype.itemsize <= 2 and problem.grouped_along != "k"
