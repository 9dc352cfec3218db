"""The settings that `enable()` takes."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from _torch_npu_inductor_hook import is_switched_on
from torch_npu_inductor.errors import BadSetting

Mode = Literal["tune", "record", "replay", "strict", "predict"]
# How a parent hands its settings to Inductor's workers.
INHERITED = "_NPU_INDUCTOR_SETTINGS"
_VARIABLES = {"mode": "NPU_INDUCTOR_MODE", "tuning_file": "NPU_INDUCTOR_TUNING_FILE"}
# A winner serves m down to about two thirds of its own. At a half, it can be 30% too slow.
_DYNAMIC_M = (16, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


@dataclass(frozen=True)
class Settings:
    """How matmuls are tuned. docs/reference/settings.md describes each field."""

    max_candidates: int | None = None
    time_budget_s: float | None = None
    exhaustive: bool = False
    warm_l2: bool = False
    fuse_epilogues: bool = True
    dynamic_m: Sequence[int] = _DYNAMIC_M
    mode: Mode = "tune"
    tuning_file: str | os.PathLike[str] | None = None
    share_tuning: bool = False
    verbose: bool = False
    eager: bool = False
    batch_invariant: bool = False
    logits_budget_gib: float = 2.0

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, fix: str) -> None:
            if not holds:
                variable = f" ({_VARIABLES[name]})" if name in _VARIABLES else ""
                raise BadSetting(f"{name}{variable} is {getattr(self, name)!r}. {fix}.")

        count, budget, sizes, path = (
            self.max_candidates,
            self.time_budget_s,
            self.dynamic_m,
            self.tuning_file,
        )
        require(
            "max_candidates", count is None or _is_count(count), "Give a whole number, 1 or more"
        )
        is_time = budget is None or (isinstance(budget, int | float) and budget > 0)
        require("time_budget_s", is_time, "Give seconds, above 0")
        memory = self.logits_budget_gib
        is_memory = type(memory) in (int, float) and 0 <= memory <= 1 << 20
        require("logits_budget_gib", is_memory, "Give a number of GiB, such as 0.5")
        for name in (each.name for each in dataclasses.fields(self) if each.type is bool):
            require(name, isinstance(getattr(self, name), bool), "Give True or False")
        are_sizes = isinstance(sizes, Sequence) and all(map(_is_count, sizes))
        require("dynamic_m", are_sizes, "Give a list of sizes, such as [16, 512]")
        require("mode", self.mode in get_args(Mode), f"Use one of {', '.join(get_args(Mode))}")
        require("tuning_file", isinstance(path, str | os.PathLike | None), "Give a path")
        has_file = bool(path) or self.mode in ("tune", "predict")
        require("tuning_file", has_file, f"Give a path: {self.mode} mode needs one")
        object.__setattr__(self, "dynamic_m", tuple(sorted(set(sizes))))
        # Absolute, so that it still names the same file after a chdir.
        absolute = str(Path(path).expanduser().absolute()) if path else None
        object.__setattr__(self, "tuning_file", absolute)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


_chosen: Settings | None = None
_watchers: list[Callable[[], None]] = []


def current() -> Settings:
    """The settings in force in this process."""
    return _chosen or changed()


def changed(**changes: Any) -> Settings:
    """The settings last chosen, or else the environment's, with `changes` made."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(changes.keys() - set(known)):
        raise BadSetting(
            f"There is no setting {unknown[0]!r}. The settings are {', '.join(known)}."
        )
    return Settings(**{**(vars(_chosen) if _chosen else _from_environment()), **changes})


def fuses() -> bool:
    return current().fuse_epilogues and os.environ.get("CATLASS_EPILOGUE_FUSION") != "0"


def is_batch_invariant() -> bool:
    """vLLM's variable takes any integer. It is read each time, as vllm-ascend may set it late."""
    is_set = os.environ.get("VLLM_BATCH_INVARIANT", "").strip().lstrip("+-0").isdigit()
    return is_set or current().batch_invariant


def use(settings: Settings | None) -> None:
    """None goes back to the environment's."""
    global _chosen
    _chosen = settings
    for watcher in _watchers:
        watcher()


def watch(changed: Callable[[], None]) -> None:
    """Has `changed` called at each `enable()` and `disable()`."""
    _watchers.append(changed)


def _from_environment() -> dict[str, Any]:
    found = {name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()}
    found["mode"] = found["mode"].lower()
    given: dict[str, Any] = {name: value for name, value in found.items() if value}
    given["eager"] = is_switched_on("NPU_INDUCTOR_EAGER")
    return {**given, **json.loads(os.environ.get(INHERITED, "{}"))}
