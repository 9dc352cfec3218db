"""The cache of measurements: one small file for each, so that writers never collide."""

import warnings
from pathlib import Path

import msgspec

from torch_npu_inductor.files import warn_unwritable, write_atomically
from torch_npu_inductor.tuning.measurements import Measurements
from torch_npu_inductor.tuning.store import Entry, Platform, key_of
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem


class DiskCache:
    """A `Store` in `folder`. Without one it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(self, problem: AnyProblem, platform: Platform) -> Entry | None:
        if self._folder is None:
            return None
        path = self._folder / f"{key_of(problem, platform)}.json"
        try:
            measurements = msgspec.json.decode(path.read_bytes(), type=Measurements)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            warnings.warn(f"{path} is damaged, so its matmul is tuned again.", stacklevel=2)
            return None
        return Entry(problem, platform, measurements)

    def put(self, entry: Entry) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{key_of(entry.problem, entry.valid_for)}.json"
        try:
            write_atomically(path, msgspec.json.encode(entry.measurements))
        except OSError as error:
            warn_unwritable(self._folder, error, "tuning results")
