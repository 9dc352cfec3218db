"""What can be read from an Ascend C file without a compiler. It imports no torch."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

Kind = Literal["vector", "cube", "mixed"]
_NOT_CODE = re.compile(
    r"""//(?:\\\r?\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""",
    re.DOTALL,
)
_DECLARATION = re.compile(r"\bvoid\s+(\w+)\s*\(")
_QUALIFIERS_WITHIN = 400
_MIX = re.compile(r"__mix__\s*\(\s*(\d)\s*,\s*(\d)\s*\)")
_TASK_TYPE = re.compile(r"KERNEL_TASK_TYPE_DEFAULT\s*\(\s*KERNEL_TYPE_(\w+)")
_CLOSERS = {"(": ")", "<": ">", "[": "]", "{": "}"}


class Cores(NamedTuple):
    """The cores in one block of a kernel."""

    cubes: int
    vectors: int

    @property
    def kind(self) -> Kind:
        return "mixed" if self.cubes and self.vectors else "cube" if self.cubes else "vector"


CORES = {"vector": Cores(0, 1), "cube": Cores(1, 0), "mixed": Cores(1, 2)}
QUALIFIERS = {"vector": "__vector__", "cube": "__cube__", "mixed": "__mix__(1, 2)"}
_TASK_TYPES = {
    "AIV_ONLY": Cores(0, 1),
    "MIX_AIV_1_0": Cores(0, 1),
    "AIC_ONLY": Cores(1, 0),
    "MIX_AIC_1_0": Cores(1, 0),
    "MIX_AIC_1_1": Cores(1, 1),
    "MIX_AIC_1_2": Cores(1, 2),
}


class Declaration(NamedTuple):
    """A `__global__` function. `cores` is None if its text does not say."""

    name: str
    cores: Cores | None
    parameters: list[str]
    is_template: bool
    has_defaults: bool = False  # For all of a template's parameters.


def code_of(text: str) -> str:
    """The text with blanks for its comments and strings, so that positions stay the same."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def kernels_in(text: str) -> dict[str, Declaration]:
    code, kernels = code_of(text), {}
    for found, qualifiers in _declarations(code):
        end = _closing(code, found.end() - 1)
        has_body = code[end + 1 : end + _QUALIFIERS_WITHIN].lstrip().startswith("{")
        body = code[end : _closing(code, code.index("{", end))] if has_body else ""
        parameters = [_last_name(each) for each in _split(code[found.end() : end])]
        cores, template = _cores(qualifiers, body), re.search(r"\btemplate\s*<", qualifiers)
        listed = template and qualifiers[template.end() : _closing(qualifiers, template.end() - 1)]
        has_defaults = all("=" in each for each in _split(listed or "")) and bool(listed)
        kernels[found[1]] = Declaration(found[1], cores, parameters, bool(template), has_defaults)
    return kernels


def with_qualifier(text: str, name: str, kind: str) -> str:
    """Says in each declaration of a kernel which cores it runs on."""
    starts = [found.start() for found, _ in _declarations(code_of(text)) if found[1] == name]
    pieces = [text[start:end] for start, end in pairwise([0, *starts, len(text)])]
    return f"{QUALIFIERS[kind]} ".join(pieces)


def _declarations(code: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each kernel's `void name(`, and what stands before that."""
    for found in _DECLARATION.finditer(code):
        before = code[max(0, found.start() - _QUALIFIERS_WITHIN) : found.start()]
        qualifiers = re.split(r"[;{}]", re.sub(r"^\s*#.*", "", before, flags=re.MULTILINE))[-1]
        if re.search(r"\b(__global__|CATLASS_GLOBAL)\b", qualifiers):
            yield found, qualifiers


def _cores(qualifiers: str, body: str) -> Cores | None:
    if mix := _MIX.search(qualifiers):
        return Cores(int(mix[1]), int(mix[2]))
    if named := re.search(r"__(vector|cube)__", qualifiers):
        return CORES[named[1]]
    task = _TASK_TYPE.search(body)
    return _TASK_TYPES.get(task[1]) if task else None


def _closing(code: str, start: int) -> int:
    """Where the bracket at `start` closes, or the end of the code."""
    opener, depth = code[start], 0
    for found in re.compile(f"[\\{opener}\\{_CLOSERS[opener]}]").finditer(code, start):
        depth += 1 if found[0] == opener else -1
        if depth == 0:
            return found.start()
    return len(code)


def _split(parameters: str) -> Iterator[str]:
    depth, start = 0, 0
    for index, letter in enumerate(parameters):
        depth += (letter in _CLOSERS) - (letter in _CLOSERS.values())
        if letter == "," and depth == 0:
            yield parameters[start:index]
            start = index + 1
    if parameters.strip() not in ("", "void"):
        yield parameters[start:]


def _last_name(parameter: str) -> str:
    """Empty for a parameter that has only a type."""
    words = re.findall(r"\w+|\S", parameter.partition("=")[0])
    return words[-1] if len(words) > 1 and words[-1].isidentifier() else ""
