"""The processes that `torchrun` has started for one `tune`. A lone process is rank 0 of 1."""

import contextlib
import datetime
import functools
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from catlass_templates.graph.fusion import Computation, Fusion
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

if TYPE_CHECKING:
    from torch_npu_inductor.device import DeviceManager

Value = TypeVar("Value")
# A rank that is done waits for the slowest. One that has died is noticed at once.
_PATIENCE = datetime.timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @classmethod
    @contextlib.contextmanager
    def of_this_process(cls) -> Iterator["Ranks"]:
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
            yield cls()
            return
        from torch import distributed

        distributed.init_process_group("gloo", timeout=_PATIENCE)
        try:
            yield cls(distributed.get_rank(), distributed.get_world_size())
        finally:
            distributed.destroy_process_group()

    @property
    def label(self) -> str:
        return f", rank {self.index} of {self.count}" if self.count > 1 else ""

    @property
    def is_first_on_its_host(self) -> bool:
        return self.count == 1 or os.environ["LOCAL_RANK"] == "0"

    def own_device(self, manager: "DeviceManager") -> "DeviceManager":
        """Each rank has a device to itself: two on one would time each other's kernels."""
        from torch_npu_inductor.device import DeviceManager

        return DeviceManager(int(os.environ["LOCAL_RANK"])) if self.count > 1 else manager

    def share(self, problems: Sequence[Computation], in_order: bool = False) -> list[Computation]:
        """This rank's part of the distinct problems. Dealing them by size evens the work out."""
        distinct = list(dict.fromkeys(problems))
        if self.count > 1 and not in_order:
            distinct.sort(key=_multiply_adds, reverse=True)
        return distinct[self.index :: self.count]

    def gather(self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def pool_entries(self, file: TuningFile | None) -> None:
        """Gives every rank's file all entries, in case the hosts share no file system."""
        if file and self.count > 1:
            entries, covers = zip(*self.gather(file.whole()), strict=True)
            file.merge(itertools.chain(*entries), functools.reduce(operator.and_, covers))


def _multiply_adds(problem: Computation) -> int:
    return sum(x.batch * x.m * x.n * x.k for x in Fusion.of(problem).matmuls)
