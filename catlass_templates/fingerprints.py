"""A hash of the templates on offer, for the keys of caches that hold their winners."""

import functools
import hashlib
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from catlass_templates.chips import chip_named
from catlass_templates.problem import FLOAT_DTYPES, Problem
from catlass_templates.registry import BUILT_IN, is_exclusive, templates
from catlass_templates.template import KernelSource, Template

_HEADER_SUFFIXES = (".h", ".hpp", ".cpp", ".inc")
# Not only after #include: a macro may hold a header's name.
_FILE_NAME = re.compile(rb'"([^"\n\0]{1,4095})"|include\s*<([^>\n\0]{1,4095})>')
_SAMPLE_CHIPS = ("Ascend910B1", "Ascend950PR_9599")


def fingerprint() -> str:
    """Changes when a template is added or removed, or its code, settings or headers change."""
    digest = hashlib.sha256(_own_code())
    for template in templates()[len(BUILT_IN) :]:
        for part in _parts(template):
            digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]


def included_files(sources: Iterable[KernelSource], more: Iterable[Path] = ()) -> list[Path]:
    """The files that the sources may take from their `include_dirs`, found with no compiler.

    `more` are counted among them, with all that they include.
    """
    sources, found = list(sources), set(more)
    folders = [Path(folder) for folder in {f for source in sources for f in source.include_dirs}]
    pending = [(_encoded(source.text), folders) for source in sources]
    pending += [(path.read_bytes(), [path.parent, *folders]) for path in found]
    while pending:
        text, places = pending.pop()
        for name in {quoted or bracketed for quoted, bracketed in _FILE_NAME.findall(text)}:
            for place in [Path("/")] if name.startswith(b"/") else places:
                path = place / os.fsdecode(name)
                # Unlike Path's, this takes any string that is no file's name.
                if not os.path.isfile(path):  # noqa: PTH113
                    continue
                # What a linked file includes is looked for beside the link.
                path = path.parent.resolve() / path.name
                if path not in found:
                    found.add(path)
                    pending.append((path.read_bytes(), [path.parent, *folders]))
    return sorted(found)


def _encoded(text: str) -> bytes:
    """A path in the text keeps its bytes, even if they are not UTF-8."""
    return text.encode(errors="surrogateescape")


@functools.cache
def _own_code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


def _parts(template: Template) -> Iterator[bytes]:
    # An object's default repr holds its address, which differs in every process.
    settings = f"{template.name} {is_exclusive(template)} {vars(template)}"
    yield _encoded(re.sub(r" at 0x\w+", "", settings))
    sources = set(_sample_sources(template))
    yield "".join(sorted(map(repr, sources))).encode()
    folders = {Path(folder) for source in sources for folder in source.include_dirs}
    files = {path for folder in folders for path in folder.rglob("*")}
    module = Path(inspect.unwrap(type(template).configs).__code__.co_filename)
    if module.is_file():
        yield module.read_bytes()
        files.update(module.parent.iterdir())
    # Sources for other problems than the samples may include other headers.
    headers = (path for path in files if path.suffix in _HEADER_SUFFIXES and path.is_file())
    for path in included_files(sources, headers):
        yield os.fsencode(path.name) + path.read_bytes()


def _sample_sources(template: Template) -> Iterator[KernelSource]:
    """Only its sources tell where a template keeps its headers."""
    for name, dtype, layout, op in itertools.product(
        _SAMPLE_CHIPS, FLOAT_DTYPES, ("NN", "NT", "TN", "TT"), ("mm", "addmm", "bmm")
    ):
        problem, chip = Problem.dense(256, 256, 256, dtype, layout, op), chip_named(name)
        for config in template.configs(problem, chip) if template.takes(problem) else ():
            if config.why_not(problem, chip) is None:
                yield config.source(problem, chip)
                break
