"""How every picture is made and saved. Names in it are drawn as they are, never as TeX."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.files.outputs import check_outputs, write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def drawing(path: Path, inches: tuple[float, float], dpi: int) -> Iterator["Figure"]:
    """A figure, which is then written in the format of the path's suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    check_outputs([path])
    content = io.BytesIO()
    # Ticks are made as the figure is saved, so that is inside too.
    with matplotlib.rc_context(
        {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
    ):
        figure = Figure(figsize=inches, dpi=dpi, layout="constrained")
        kind = path.suffix[1:].lower()
        if kind not in figure.canvas.get_supported_filetypes():
            raise BadSetting(
                f"Cannot draw to {path}: no such format. Name a file such as step.png."
            )
        yield figure
        figure.savefig(content, format=kind)
    write_output(path, content.getvalue())
