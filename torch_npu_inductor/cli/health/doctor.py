"""`npu-inductor doctor`: checks the installation, and gives the fix for each fault."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import typer
from rich.table import Table
from rich.text import Text

from torch_npu_inductor import installation
from torch_npu_inductor.cli.options import AsJson
from torch_npu_inductor.cli.tables import wide_console
from torch_npu_inductor.errors import Error, SetupError, own_error
from torch_npu_inductor.native import library_cache, private_folders

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
# In a process of its own, since a release whose C++ differs from what we expect may crash.
_EAGER_TRIAL = """
import os, torch, torch_npu_inductor
os.environ["TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS"] = "CATLASS"
torch_npu_inductor.enable(eager=True, mode="tune", tuning_file=None, max_candidates=1)
a = torch.arange(1024.0).view(32, 32).half() % 3
product = torch.mm(a.npu(), a.npu()).cpu()
[result] = torch_npu_inductor.report()
assert result.backend == "catlass", result.reason
assert product.equal(a @ a), "the product is wrong"
"""


@dataclass(frozen=True)
class Check:
    """What was found. For a fault, `detail` gives the cause and the fix."""

    name: str
    status: Literal["ok", "warning", "error"]
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check versions, device, mask, compiler, headers, caches and patches. An error exits 1."""
    checks = list(findings())
    if as_json:
        print(json.dumps([dataclasses.asdict(check) for check in checks], indent=2))
    else:
        print_findings(checks)
    if any(check.status == "error" for check in checks):
        raise typer.Exit(1)


def print_findings(checks: list[Check]) -> None:
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for check in checks:
        table.add_row(Text(check.status, _COLOURS[check.status]), check.name, check.detail)
    wide_console().print(table)


def findings() -> Iterator[Check]:
    yield Check("python", "ok", platform.python_version())
    own_version = installation.installed_version("torch-npu-inductor")
    yield Check("torch-npu-inductor", "ok", own_version or "run from a checkout")
    yield from map(_version, ("torch", "torch-npu", "triton", "ascend-catlass-dsl"))
    if installation.stack_problem():
        return
    device = _attempt("device", _device)
    yield device
    if device.status == "error":
        return  # The rest needs torch, which does not import without a device.
    yield _attempt("chip", _chip)
    yield _mask()
    yield _attempt("compiler", _compiler)
    yield _attempt("headers", _headers)
    yield _caches()
    if installation.release("torch") not in installation.TESTED_RELEASES:
        yield _attempt("eager mode", _eager_mode)
    if problem := installation.compile_problem():
        yield Check("torch.compile", "warning", problem)
    else:
        yield _attempt("patches", _patches)


def _attempt(name: str, describe: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", describe())
    except Error as error:
        return Check(name, "error", str(error))


def _version(name: str) -> Check:
    version = installation.installed_version(name)
    at_fault = "torch" if installation.gpu_build_problem() else "torch-npu"
    at_fault = at_fault if installation.release("torch") else "torch"
    if name == at_fault and (problem := installation.stack_problem()):
        return Check(name, "error", problem)
    if version is None and name == "triton" and installation.compile_problem():
        return Check(name, "ok", "not installed, and eager mode does not need it")
    if version is None:
        return Check(name, "error", f"It is not installed. Run `pip install {name}`.")
    return Check(name, "ok", version)


def _device() -> str:
    simulated = installation.is_simulated()
    try:
        import torch_npu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        if ours := own_error(error):
            raise ours from None
        raise SetupError(
            f"torch_npu does not import: {error.__cause__ or error} "
            "Source CANN's set_env.sh, or set NPU_INDUCTOR_SIMULATOR=on to use the simulator."
        ) from error
    if simulated:
        return "simulator; every time is simulated"
    return f"card, with CANN in {installation.cann_home()}"


def _chip() -> str:
    from torch_npu_inductor.device import DeviceManager

    chip = DeviceManager("npu").chip
    return f"{chip.name} ({chip.arch.name}), {chip.cube_cores} cube cores at {chip.mhz} MHz"


def _mask() -> Check:
    import torch

    from torch_npu_inductor.device import masks

    count = torch.accelerator.device_count()
    if problems := masks.environment_problems(count):
        return Check("mask", "warning", " ".join(problems))
    text = os.environ.get(masks.MASK_VARIABLE)
    setting = " is unset" if text is None else f"={text!r}"
    return Check("mask", "ok", f"{masks.MASK_VARIABLE}{setting}; {count} visible")


def _compiler() -> str:
    from torch_npu_inductor import toolchain
    from torch_npu_inductor.native import builder

    compiler = str(toolchain.compiler())
    return f"{compiler}: {builder.compiler_version(compiler).splitlines()[0]}"


def _headers() -> str:
    from torch_npu_inductor import toolchain

    return str(toolchain.catlass_include())


def _caches() -> Check:
    from torch_npu_inductor.toolchain import building

    caches, problems = (building.cache(), installation.cache_folder()), []
    for cache in caches:
        try:
            private_folders.check(cache)
        except private_folders.NotPrivate as error:
            problems.append(library_cache.advice(cache, error))
        except OSError:
            continue  # It has not been made yet.
    detail = " ".join(problems) or " and ".join(map(str, caches))
    return Check("caches", "warning" if problems else "ok", detail)


def _eager_mode() -> str:
    untested = f"torch {installation.release('torch')} is not tested"
    trial = subprocess.run([sys.executable, "-c", _EAGER_TRIAL], capture_output=True, text=True)
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2] if trial.returncode > 0 else "it crashed"
        raise SetupError(
            f"{untested}, and a trial matmul failed: {cause}. "
            f"Use torch and torch-npu {' or '.join(installation.TESTED_RELEASES)}."
        )
    return f"{untested}, but a trial matmul ran on a tuned kernel and was right"


def _patches() -> str:
    import torch_npu_inductor
    from torch_npu_inductor import patches
    from torch_npu_inductor.compat.inductor import load_npu_backend
    from torch_npu_inductor.device import DeviceManager

    DeviceManager("npu")  # torch_npu's backend cannot load without a device.
    torch_npu_inductor.enable()
    load_npu_backend()  # That applies and checks the patches again.
    return f"all {len(patches.declared())} fit torch_npu's Inductor backend"
