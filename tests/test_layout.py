"""Rules for the source that no linter knows."""

import ast
from pathlib import Path

import torch_npu_inductor

PACKAGE = Path(torch_npu_inductor.__file__).parent


def private_names(text):
    """The dotted names from torch or torch_npu that have a private part."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    ours = (name.split(".") for name in names if not name.startswith("torch.ops."))
    return {
        ".".join(parts)
        for parts in ours
        if parts[0] in ("torch", "torch_npu")
        and any(part.startswith("_") and not part.endswith("__") for part in parts)
    }


def test_private_names_of_torch_and_torch_npu_stay_in_compat_and_patches():
    assert private_names("from torch._C import x; torch_npu.npu._y; torch.__version__") == {
        "torch._C.x",
        "torch_npu.npu._y",
    }
    others = (p for p in PACKAGE.rglob("*.py") if p.parent.name not in ("compat", "patches"))
    found = {str(path.relative_to(PACKAGE)): private_names(path.read_text()) for path in others}
    assert {path: names for path, names in found.items() if names} == {}
