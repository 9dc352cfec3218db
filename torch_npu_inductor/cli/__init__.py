"""The npu-inductor command. Commands import torch only once they know which chip to simulate."""

import sys
from typing import Annotated

import typer

from torch_npu_inductor import __version__, installation
from torch_npu_inductor.cli.authoring.check import check
from torch_npu_inductor.cli.authoring.new import new
from torch_npu_inductor.cli.authoring.trace import trace
from torch_npu_inductor.cli.explain import explain
from torch_npu_inductor.cli.health.doctor import doctor
from torch_npu_inductor.cli.health.selftest import selftest
from torch_npu_inductor.cli.merge import merge
from torch_npu_inductor.cli.refresh import refresh
from torch_npu_inductor.cli.tune import tune
from torch_npu_inductor.errors import Error, own_error

_NOT_DEPENDED_ON = "torch", "torch_npu"

app = typer.Typer(
    help="Tune, write and check CATLASS matmul kernels for Ascend NPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(doctor)
app.command()(tune)
app.command()(explain)
app.command()(merge)
app.command()(refresh)
app.command()(new)
app.command()(check)
app.command()(trace)
app.command()(selftest)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"npu-inductor {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


# typer imports its converters at the first parse, which is too late for a caller that has dropped
# its privileges since importing this.
typer.main.get_command(app).make_context("npu-inductor", ["merge"])


def main() -> None:
    try:
        app(prog_name="npu-inductor")
    except (Error, RuntimeError, ModuleNotFoundError) as error:
        lacks_torch = isinstance(error, ModuleNotFoundError) and error.name in _NOT_DEPENDED_ON
        if (ours := installation.stack_problem() if lacks_torch else own_error(error)) is None:
            raise
        print(f"error: {ours}", file=sys.stderr)
        sys.exit(2)
