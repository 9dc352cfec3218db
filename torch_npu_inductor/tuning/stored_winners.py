"""Makes a stored winner again, and verifies it once unless its binary is the one that passed."""

import dataclasses
from collections.abc import Callable

import torch

from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.runtime.build_failures import Unverified
from torch_npu_inductor.tuning import identity
from torch_npu_inductor.tuning.choices import BuiltChoice
from torch_npu_inductor.tuning.measure.bench import Rejected, Trial
from torch_npu_inductor.tuning.measure.benchmark import Isolation, verify
from torch_npu_inductor.tuning.measure.turn import turn_on
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.store import Entry, Store
from torch_npu_inductor.tuning.store.kernel_call import AnyProblem
from torch_npu_inductor.tuning.tunable import Tunable


def trusted_winner(
    tunable: Tunable,
    name: str,
    fields: ChoiceFields,
    is_stale: bool,
    cache: Store,
    isolation: Isolation | None,
) -> tuple[BuiltChoice, bool]:
    """The kernel, and whether its binary is new. Raises `Unverified`, or what building raises."""
    kernel = tunable.rebuilt(name, fields)
    if kernel is None:
        raise Unverified(f"{name!r}, is not on offer")
    is_another = kernel.name != name  # A successor, or its form with rows alike.
    is_stale |= is_another
    try:
        kernel.build()
    except Rejected as rejection:
        raise Unverified(f"{name!r}, no longer passes: {rejection.reason}") from None
    except SetupError:
        if is_stale or not (fields.binary and toolchain.kept_binary(fields.binary)):
            raise
        kernel.key = fields.binary  # A deployment that has the binaries needs no compiler.
    if is_stale or kernel.key != fields.binary:
        try:
            verify_once(tunable.problem, kernel, tunable.manager, cache, isolation, tunable.trial)
        except Unverified as error:
            if error.is_lasting:
                tunable.discredit(name)
            raise
    return kernel, not is_another and fields.binary not in (None, kernel.key)


def verify_once(
    problem: AnyProblem,
    kernel: BuiltChoice,
    manager: DeviceManager,
    cache: Store,
    isolation: Isolation | None,
    trial: Callable[[], Trial] | None = None,
) -> None:
    """Raises `Unverified` unless the built `kernel` computes `problem`. `cache` notes a pass."""
    here = {**identity.platform_of(manager), "verified": repr(kernel.binary)}
    if cache.get(problem, here):
        return
    if manager.is_capturing():  # This process may not wait for the device, but another may.
        isolation = isolation or Isolation()
    isolation = isolation and dataclasses.replace(isolation, all_devices=False)
    failure = None
    with turn_on(manager):
        try:
            verify(trial() if trial else Trial(problem), kernel, manager, isolation)
        except Rejected as rejection:
            failure = f"no longer passes: {rejection.reason}", rejection.lasting
        except torch.OutOfMemoryError:
            failure = "could not be verified: the device ran out of memory", False
    if failure:
        raise Unverified(f"{kernel.name!r}, {failure[0]}", failure[1])
    cache.put(Entry(problem, here, Measurements(kernel.name)))
