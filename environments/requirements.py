"""Prints what the project needs beside torch and torch_npu, with the packages of its tests.

torch_npu asks for one build of torch by name, and conda-forge's is not named so. That keeps pip
from working these out.
"""

from pathlib import Path

import tomllib

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
needed = [line for line in project["dependencies"] if not line.startswith("triton")]
print(*needed, "expecttest", "hypothesis", "pytest", "pyyaml", sep="\n")
