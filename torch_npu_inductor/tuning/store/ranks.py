"""Lets the ranks of a distributed job divide problems among them and agree on winners.

It goes through the job's store and uses no collective, so ranks whose graphs differ, or that find
theirs in a cache, hold no one up.
"""

import datetime
import uuid
import warnings

import msgspec
from torch import distributed

from torch_npu_inductor.compat.config import default_distributed_store
from torch_npu_inductor.tuning.measurements import Measurements
from torch_npu_inductor.tuning.store import Entry, Platform, key_of
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem

WAIT = datetime.timedelta(minutes=10)


class OtherRanks:
    """A `Store` whose `get` waits for the rank that has claimed the problem."""

    def __init__(self, store: distributed.Store) -> None:
        self._store = distributed.PrefixStore("torch_npu_inductor", store)

    @classmethod
    def of_this_job(cls) -> "OtherRanks | None":
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        return cls(default_distributed_store())

    def claim(self, problem: AnyProblem, platform: Platform) -> bool:
        """True for the first rank to ask, which must then `put`."""
        token, key = uuid.uuid4().hex, f"claim/{key_of(problem, platform)}"
        return self._store.compare_set(key, "", token) == token.encode()

    def put(self, entry: Entry) -> None:
        """An entry without measurements tells each rank to take its own."""
        text = msgspec.json.encode(entry.measurements).decode()
        self._store.set(key_of(entry.problem, entry.valid_for), text)

    def get(self, problem: AnyProblem, platform: Platform) -> Entry | None:
        key = key_of(problem, platform)
        try:
            self._store.wait([key], WAIT)
        except distributed.DistStoreError:
            warnings.warn(f"Another rank has not tuned in {WAIT}, so this one does.", stacklevel=1)
            return None
        found = msgspec.json.decode(self._store.get(key), type=Measurements | None)
        return Entry(problem, platform, found)
