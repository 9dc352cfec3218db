"""`npu-inductor merge`: joins tuning files."""

import json
from pathlib import Path
from typing import Annotated

import typer

from torch_npu_inductor.cli import options
from torch_npu_inductor.tuning.store import Entry
from torch_npu_inductor.tuning.store.coverage import EVERYTHING
from torch_npu_inductor.tuning.store.file_format import BadTuningFile, section_of
from torch_npu_inductor.tuning.store.tuning_file import TuningFile


def merge(
    files: Annotated[list[Path], typer.Argument(help="The tuning files to read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to add them to.")],
    as_json: options.AsJson = False,
) -> None:
    """Join tuning files. Of two entries for one problem and platform, the faster stays."""
    if missing := [path for path in files if not path.exists()]:
        raise BadTuningFile(f"There is no {missing[0]}. Check its name; nothing was merged.")
    entries, covers = list[Entry](), EVERYTHING
    for path in files:
        more, covered = TuningFile(path).whole()
        entries += more
        covers &= covered
    merged = TuningFile(output)
    merged.require_writable()
    merged.merge(entries, covers)
    entries = merged.entries()
    tuned = [entry for entry in entries if entry.measurements]
    untuned = {entry.problem for entry in entries} - {entry.problem for entry in tuned}
    platforms = len({section_of(entry.valid_for) for entry in tuned})
    if as_json:
        print(json.dumps({"tuned": len(tuned), "platforms": platforms, "untuned": len(untuned)}))
    else:
        print(f"{output}: {len(tuned)} tuned, for {platforms} platform(s); {len(untuned)} untuned.")
