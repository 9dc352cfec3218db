"""Runs Ascend C kernels on the simulator: its switches, and what its checks and clock found."""

import contextlib
import ctypes
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from catlass_templates import Chip
from torch_npu_inductor.errors import BadSetting
from torch_npu_inductor.native import builder
from torch_npu_inductor.simulator import control, runtime
from torch_npu_inductor.simulator.ascendc_build import kernel_recipe, library_recipe
from torch_npu_inductor.simulator.clock.timeline import SourceLine, Span, Timeline

__all__ = ["Finding", "KernelRun", "kernel_recipe", "load", "simulate"]

CHECKS_VARIABLE = "NPU_INDUCTOR_SIM_CHECKS"


@dataclass(frozen=True)
class Finding:
    """A fault in a kernel. One that no single instruction causes has no core, pipe or source."""

    kind: str
    """One of race, deadlock, flag, queue, bounds, uninitialised, limit and unsupported."""
    message: str
    core: str
    pipe: str
    instruction: str
    source: SourceLine | None
    """The innermost line outside CATLASS's headers."""
    earlier: SourceLine | None
    """The line of the instruction that this one conflicts with."""
    stack: tuple[SourceLine, ...]
    """Every line that leads to the instruction, innermost first."""
    memory: str
    """The buffer or operand that holds bytes `start` to `end`, if the fault has a place."""
    start: int
    end: int
    report: str

    def __str__(self) -> str:
        return self.report


@dataclass(frozen=True)
class KernelRun:
    """One execution of a kernel. One with findings is not timed, and has no timeline."""

    name: str
    duration_ns: float
    """Simulated, with the launch cost and without injected noise."""
    instructions: int
    findings: list[Finding]
    timeline: Timeline | None


class _Settings(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_bool) for name in ("checks", "timing_only", "timeline", "auto_sync")),
        *((name, ctypes.c_bool) for name in ("record", "collect", "other_chip")),
        ("chip", runtime.NativeChip),
        ("rate_error", ctypes.c_double),
        ("seed", ctypes.c_uint64),
    )


class _Library:
    def __init__(self) -> None:
        self.settings = _Settings(checks=_checks_from_environment())
        self.listeners: list[list[KernelRun]] = []
        runtime.load()
        path = builder.build(library_recipe(), runtime.cache_folder())
        self.native = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.native.ascendSimTakeRuns.restype = ctypes.c_char_p
        self.native.ascendSimConfigure(ctypes.byref(self.settings))

    def switch_to(self, settings: _Settings) -> None:
        """Finishes the queued kernels under the present settings first."""
        control.counters()
        self.settings = settings
        self.native.ascendSimConfigure(ctypes.byref(settings))
        lines = self.native.ascendSimTakeRuns().splitlines()
        runs = [_parse_run(json.loads(line.decode(errors="replace"))) for line in lines]
        for listener in self.listeners:
            listener.extend(runs)


@functools.cache
def _library() -> _Library:
    return _Library()


def load() -> None:
    """Builds, once, and loads the library that kernels call."""
    _library()


@contextlib.contextmanager
def simulate(
    *,
    checks: bool | None = None,
    timing_only: bool | None = None,
    chip: Chip | None = None,
    collect: bool | None = None,
    timeline: bool | None = None,
    auto_sync: bool | None = None,
    rate_error: float | None = None,
    seed: int | None = None,
) -> Iterator[list[KernelRun]]:
    """Sets how the kernels launched in the block run. The list holds their runs once it ends.

    `checks` adds the search for races and uninitialised data. `timing_only` skips that and the
    arithmetic. `chip` stands in for the simulated SoC. With `collect`, a finding does not put the
    device in error. `timeline` keeps every instruction's times. `auto_sync` trusts the device
    compiler to order vector instructions. `rate_error` puts each of the clock's rates off by up
    to that share, as `seed` decides. None leaves a setting as it is.
    """
    if rate_error is not None and not 0 <= rate_error < 1:
        raise BadSetting(f"rate_error is {rate_error}. Give a share from 0 up to 1, such as 0.25.")
    library = _library()
    before = library.settings
    settings = _Settings.from_buffer_copy(before)
    switches = {
        "checks": checks,
        "timing_only": timing_only,
        "collect": collect,
        "timeline": timeline,
        "auto_sync": auto_sync,
        "rate_error": rate_error,
        "seed": seed,
        "record": True,
    }
    for name, value in switches.items():
        if value is not None:
            setattr(settings, name, value)
    if chip is not None:
        settings.other_chip, settings.chip = True, runtime.describe(chip)
    runs: list[KernelRun] = []
    library.switch_to(settings)
    library.listeners.append(runs)
    try:
        yield runs
    finally:
        try:
            library.switch_to(before)
        finally:
            library.listeners.pop()


def _checks_from_environment() -> bool:
    text = os.environ.get(CHECKS_VARIABLE, "").strip().lower()
    if text not in ("", "0", "off", "1", "on"):
        raise BadSetting(f"{CHECKS_VARIABLE} is {text!r}. Set it to 1 or 0.")
    return text in ("1", "on")


def _parse_finding(fields: dict[str, Any]) -> Finding:
    for name in ("source", "earlier"):
        fields[name] = fields[name] and SourceLine(*fields[name])
    fields["stack"] = tuple(SourceLine(*line) for line in fields["stack"])
    return Finding(**fields)


def _parse_timeline(fields: dict[str, Any], duration_ns: float) -> Timeline:
    table = [(pipe, name, SourceLine(*line)) for pipe, name, line in fields["instructions"]]
    spans = []
    for core, times in fields["picoseconds"]:
        for index, start, end in times:
            pipe, name, source = table[index]
            spans.append(Span(core, pipe, name, start / 1e3, end / 1e3, source))
    return Timeline(duration_ns, spans)


def _parse_run(fields: dict[str, Any]) -> KernelRun:
    duration_ns = fields["picoseconds"] / 1e3
    findings = [_parse_finding(finding) for finding in fields["findings"]]
    timeline = fields["timeline"] and _parse_timeline(fields["timeline"], duration_ns)
    return KernelRun(fields["name"], duration_ns, fields["instructions"], findings, timeline)
