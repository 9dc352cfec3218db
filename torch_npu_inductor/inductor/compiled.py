"""What generated code calls as it is loaded."""

from typing import Any

from catlass_templates import chip_named
from torch_npu_inductor import results
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.results import TuningResult
from torch_npu_inductor.runtime import Binary, Launcher, Plan

_just_tuned: dict[TuningResult, list[TuningResult]] = {}


def expect(declared: TuningResult, actual: TuningResult) -> None:
    """The next time generated code declares `declared`, it is this process's own `actual`."""
    _just_tuned.setdefault(declared, []).append(actual)


def declare(fields: dict[str, Any]) -> int:
    """Adds a matmul of the module being loaded to `report()`, and returns its place there."""
    result = TuningResult.from_dict(fields)
    own = _just_tuned.get(result)
    return results.record(own.pop(0) if own else result)


def matmul(plan: Plan, fields: dict[str, Any], device: str) -> Launcher:
    def verify(m: int, binary: Binary) -> None:
        # Loading a cached graph seldom needs these.
        from torch_npu_inductor.compat.inductor import no_dispatch_modes
        from torch_npu_inductor.tuning import size_ranges, stored_winners, switches
        from torch_npu_inductor.tuning.choices import CatlassChoice
        from torch_npu_inductor.tuning.store.disk_cache import DiskCache

        kernel = CatlassChoice(binary.source, chip_named(plan.chip), key=binary.key)
        problem = size_ranges.with_m(plan.problem, m)
        # The source may be a user's template, which only a worker may crash on.
        manager, isolation = DeviceManager(device), switches.isolation()
        with no_dispatch_modes():
            stored_winners.verify_once(problem, kernel, manager, DiskCache(None), isolation)

    return Launcher(plan, declare(fields), verify)
