"""Bridges Ascend C and the host's compiler: the launch syntax, and errors about what we lack."""

import re
from collections.abc import Mapping

from torch_npu_inductor.native.kernel_text import Cores, code_of

LACKS = "the simulator's Ascend C has no"
_ADVICE = "If that is spelled right, it needs a card; docs/write/ascendc.md says what is simulated."
_ERROR = re.compile(r"^(?P<place>.*?:\d+)(?::\d+)?: (?:fatal )?error: (?P<text>.*)", re.MULTILINE)
_SUGGESTION = re.compile(r"; did you mean .*|^.*note: suggested alternative.*\n", re.MULTILINE)
_HEADERS = (
    r"(?:(?:lib|adv_api|basic_api|c_api|simt_api|tensor_api|aicpu_api|tiling|utils)/|kernel_)"
)
_OURS = r"(?:class |struct |const )*(?:AscendC|AscendSim)"
# What g++ says, and then what clang++ says.
_MISSING = [
    (re.compile(pattern), what)
    for pattern, what in (
        (rf"^({_HEADERS}\S+): No such file", "header {0}"),
        (rf"^'({_HEADERS}\S+)' file not found", "header {0}"),
        (rf"^'(\w+)' is not a member of '({_OURS}[^']*)'", "{1}::{0}"),
        (rf"^'(\w+)' in namespace '({_OURS}[^']*)' does not name", "{1}::{0}"),
        (rf"^'({_OURS}[^']*)' has not been declared", "{0}"),
        (
            rf"^'[^']*' {{aka '({_OURS}[^']*)'}} has no (?:non-static data )?member named '(\w+)'",
            "{0}::{1}",
        ),
        (rf"^'({_OURS}[^']*)' has no (?:non-static data )?member named '(\w+)'", "{0}::{1}"),
        (rf"^could not convert '(\{{.*\}})' from .* to '({_OURS}[^']*)'", "{1}{0}"),
        (rf"^no \w+ named '(\w+)' in (?:namespace )?'({_OURS}[^']*)'", "{1}::{0}"),
    )
]
_UNDECLARED = re.compile(
    r"^'(\w+)' (?:was not declared|does not name a|has not been declared)"
    r"|^there are no arguments to '(\w+)'"
    r"|^(?:use of undeclared identifier|unknown type name|no template named) '(\w+)'"
)
_NO_OVERLOAD = re.compile(r"^no matching (?:member )?function for call to '(.*)'")


def with_host_launches(text: str, cores: Mapping[str, Cores | None], default: Cores) -> str:
    """Turns each `kernel<<<...>>>` into a call that the host compiles. No line moves."""
    code, pieces, done = code_of(text), list[str](), 0
    for launch in re.finditer(r"<<<([^;]*?)>>>(?=\s*\()", code):
        start, name = _callee(code, launch.start())
        cubes, vectors = cores.get(name) or default
        call = f"[](auto... arguments_) {{ {text[start : launch.start()]}(arguments_...); }}"
        settings = text[launch.start(1) : launch.end(1)]
        pieces += text[done:start], f'AscendSim::Direct("{name}", {cubes}, {vectors}, '
        pieces += f"{call}, {settings})"
        done = launch.end()
    return "".join(pieces) + text[done:]


def explained(output: str) -> str:
    """A compiler's output, led by a line of ours if it stopped at something that we lack."""
    first = _ERROR.search(output)
    message = first and _message(
        re.sub("[\u2018\u2019]", "'", first["text"]), output[first.end() :]
    )
    if not first or not message:
        return output
    return f"{first['place']}: error: {message}\n\n{_SUGGESTION.sub('', output)}"


def _message(error: str, rest: str) -> str | None:
    for pattern, what in _MISSING:
        if found := pattern.match(error):
            name = re.sub(r"\b(class|struct|const) ", "", what.format(*found.groups()))
            return f"{LACKS} {name}. {_ADVICE}"
    if found := _UNDECLARED.match(error):
        name = next(filter(None, found.groups()))
        return (
            f"nothing declares {name}, and {LACKS} such name. If it is Ascend C's, it needs a card."
        )
    found, notes = _NO_OVERLOAD.match(error), rest.partition("error:")[0]
    if found and re.search(r"/ascend_sim/.*note: candidate", notes):
        call = found[1].replace("AscendC::", "")
        return f"{LACKS} {call}. Check the arguments; other forms need a card."
    return None


def _callee(code: str, end: int) -> tuple[int, str]:
    """Where the kernel that is named before `end` starts, and its plain name."""
    depth = 0
    while end > 0 and (depth or code[end - 1] in "> \t\r\n"):
        end -= 1
        depth += (code[end] == ">") - (code[end] == "<")
    start = end
    while start > 0 and (code[start - 1].isalnum() or code[start - 1] in "_:"):
        start -= 1
    return start, code[start:end].rpartition(":")[2]
