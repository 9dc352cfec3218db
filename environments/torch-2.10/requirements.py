"""Prints what the project and its tests need beside torch, torch_npu and Triton.

torch_npu asks for torch's build "+cpu" by name, and conda-forge's is not named so. That keeps pip
from working these out.
"""

from pathlib import Path

import tomllib

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
needed = [line for line in project["dependencies"] if not line.startswith(("torch", "triton"))]
print(*needed, "expecttest", "hypothesis", "pytest", "pyyaml", sep="\n")
