"""Makes a stored winner again, and verifies it once unless its binary is the one that passed."""

import dataclasses

import torch

from catlass_templates import Problem
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.errors import SetupError
from torch_npu_inductor.runtime.build_failures import Unverified
from torch_npu_inductor.tuning import identity
from torch_npu_inductor.tuning.choices import CatlassChoice
from torch_npu_inductor.tuning.measure.bench import Rejected
from torch_npu_inductor.tuning.measure.benchmark import Isolation, verify
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.offer import Choices
from torch_npu_inductor.tuning.store import Entry, Store


def trusted_winner(
    choices: Choices,
    name: str,
    fields: ChoiceFields,
    is_stale: bool,
    cache: Store,
    isolation: Isolation | None,
) -> tuple[CatlassChoice, bool]:
    """The kernel, and whether its binary is new. Raises `Unverified`, or what building raises."""
    kernel = choices.rebuilt(name, fields)
    if kernel is None:
        raise Unverified(f"{name!r}, is not on offer")
    try:
        kernel.build()
    except SetupError:
        if is_stale or not (fields.binary and toolchain.kept_binary(fields.binary)):
            raise
        kernel.key = fields.binary  # A deployment that has the binaries needs no compiler.
    if is_stale or kernel.key != fields.binary:
        verify_once(choices.problem, kernel, choices.manager, cache, isolation)
    return kernel, fields.binary not in (None, kernel.key)


def verify_once(
    problem: Problem,
    kernel: CatlassChoice,
    manager: DeviceManager,
    cache: Store,
    isolation: Isolation | None,
) -> None:
    """Raises `Unverified` unless the built `kernel` computes `problem`. `cache` notes a pass."""
    here = {**identity.platform_of(manager), "verified": repr(kernel.binary)}
    if cache.get(problem, here):
        return
    if manager.is_capturing():  # This process may not wait for the device, but another may.
        isolation = isolation or Isolation()
    isolation = isolation and dataclasses.replace(isolation, all_devices=False)
    try:
        verify(problem, kernel, manager, isolation)
    except Rejected as rejection:
        reason = f"{kernel.name!r}, no longer passes: {rejection.reason}"
        raise Unverified(reason, rejection.lasting) from None
    except torch.OutOfMemoryError:
        reason = f"{kernel.name!r}, could not be verified: the device ran out of memory"
        raise Unverified(reason, is_lasting=False) from None
    cache.put(Entry(problem, here, Measurements(kernel.name)))
