"""The manual's links lead somewhere, and its commands and variables exist."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from torch_npu_inductor.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r"\]\((?!https://)([^)]+)\)", without_code):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


@each_page
def test_commands_options_scripts_and_targets_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?:^|`)npu-inductor ([a-z]+)([^`\n#]*)", text, re.M):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in shlex.split(rest) if word.startswith("-")} <= known
    for script in re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", text):
        assert (ROOT / script).is_file()
    for target in re.findall(r"(?:^|`)make ([\w.-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_source_knows_every_variable_of_the_manual():
    def variables(paths):
        return {name for p in paths for name in re.findall(r"NPU_INDUCTOR_[A-Z_]+", p.read_text())}

    assert set() < variables(PAGES) <= variables(ROOT.glob("torch_npu_inductor/**/*.py"))
