"""Lets the environment of `make vllm` import whatever this one can, and start with our settings."""

import sys
import sysconfig
from pathlib import Path

theirs = Path(sysconfig.get_path("purelib", "venv", {"base": sys.argv[1]}))
(theirs / "project.pth").write_text(
    f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    f"{Path(__file__).resolve().with_name('vllm')}\n"
    "import vllm_without_a_card\n"
)
