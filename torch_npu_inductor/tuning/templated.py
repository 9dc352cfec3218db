"""What a matmul and a fusion have in common: the templates' kernels race the vendor's."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

import catlass_templates
from catlass_templates import Candidates, KernelConfig, KernelSource, Template
from catlass_templates.errors import UnknownChip
from catlass_templates.graph.fusion import first_matmul
from catlass_templates.registry import BUILT_IN
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.results import Backend, Candidate, Source, TuningResult
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.tuning.choices import CatlassChoice, Choice
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements, Policy, select
from torch_npu_inductor.tuning.offer import Offer, Untuned
from torch_npu_inductor.tuning.search import Search
from torch_npu_inductor.tuning.tunable import LOADED_AT_ONCE, Tunable

_NOT_NAMED = "ATen is not among the backends named"
_NOT_INVARIANT = "its order of summation may depend on the batch"
_MOST_REJECTED = 8


class Templated(Tunable):
    """Its `operator` makes the operands, and the reference for checks.

    `vendor` is what runs where nothing else does, and `configs` are the templates' candidates.
    """

    def __init__(self, problem: Any, manager: DeviceManager, offer: Offer, vendor: Choice) -> None:
        self.problem, self.manager, self.offer, self.vendor = problem, manager, offer, vendor
        self.fallback, self.operator = vendor, operator_for(problem)
        why_not = _NOT_INVARIANT if first_matmul(problem).batch_invariant else _NOT_NAMED
        self._why_vendor_may_not_win = (
            self.operator.why_vendor_may_not_win if offer.aten else why_not
        )
        found, self.why_no_catlass = Candidates([], []), offer.why_no_catlass
        if self.why_no_catlass is None:
            try:
                found = catlass_templates.candidates(problem, manager.chip)
                self.why_no_catlass = found.reason
            except UnknownChip:
                self.why_no_catlass = f"there are no CATLASS kernels for {manager.name}"
        fitting = (config for config in found.fitting if offer.only_config in (None, config.name))
        self.configs = {config.name: config for config in fitting}  # Most promising first.
        self._owners = found.templates
        self._templates = {template.name: template for template in found.templates.values()}
        asked: dict[Backend, bool] = {
            "aten": True,
            "catlass": offer.why_no_catlass is None,
            "triton": offer.triton,
        }
        may_win: dict[Backend, bool] = {
            "aten": self._why_vendor_may_not_win is None,
            "catlass": bool(self.configs),
            "triton": bool(offer.others),
        }
        self.offered = tuple(filter(asked.get, asked))
        self.policy = Policy(frozenset(filter(may_win.get, may_win)), offer.must_fuse)

    @abstractmethod
    def described(self, is_unfused: bool) -> dict[str, Any]:
        """The fields of its `TuningResult` that say what it is."""

    def batches(
        self, settings: Settings, times_us: Mapping[str, float | None]
    ) -> Iterator[Sequence[Choice]]:
        configs = list(self.configs.values())
        if settings.exhaustive or not configs:
            for start in range(0, len(configs), LOADED_AT_ONCE):
                yield [*map(self.catlass, configs[start : start + LOADED_AT_ONCE])]
            return
        search = Search(self.problem, self.manager.chip, configs, settings.max_candidates)
        while True:
            known = {name: us for name, us in times_us.items() if name in self.configs}
            batch = search.next_batch(known)
            # Kernels share their code, so this many failures speak for the rest, which may hang.
            if not batch or list(known.values()).count(None) >= _MOST_REJECTED:
                return
            yield [*map(self.catlass, batch)]

    @property
    def has_users_kernels(self) -> bool:
        return any(template not in BUILT_IN for template in self._templates.values())

    def owner(self, config: KernelConfig) -> Template:
        return self._owners[config.name]

    def catlass(self, config: KernelConfig, template: Template | None = None) -> CatlassChoice:
        chip, template = self.manager.chip, template or self.owner(config)
        made = config.source(self.problem, chip)
        # Plain, so that workers and generated code can have it, and under the config's name.
        fields = {
            field.name: getattr(made, field.name) for field in dataclasses.fields(KernelSource)
        }
        source = KernelSource(**{**fields, "name": config.name})
        return CatlassChoice(source, chip, template.name, config.to_dict())

    def winner(self, measurements: Measurements) -> str:
        """Triton's kernels cannot be made from fields, so they count only if they are on offer."""
        others = {choice.name for choice in self.offer.others}
        choices = measurements.choices.items()
        known = {name: each for name, each in choices if each.backend != "triton" or name in others}
        best = select(msgspec.structs.replace(measurements, choices=known), self.policy)
        return best or self.vendor.name

    def rebuilt(self, name: str, fields: ChoiceFields) -> CatlassChoice | None:
        chip, config = self.manager.chip, self.configs.get(name)
        template = self._owners.get(name)
        if fields.template is not None:
            template = self._templates.get(fields.template)
            config = template.config_from(fields.config, self.problem, chip) if template else None
        fits = config is not None and config.why_not(self.problem, chip) is None
        return self.catlass(self.as_needed(config), template) if config and fits else None

    def as_needed(self, config: KernelConfig) -> KernelConfig:
        """`config`, or its nearest that gives equal rows equal bits. Raises `Untuned`."""
        if not self.offer.needs_rows_alike:
            return config
        alike = config.with_rows_alike()
        if alike is None or alike.why_not(self.problem, self.manager.chip):
            raise Untuned(
                f"deterministic algorithms are on, and {config.name} may give equal rows other bits"
            )
        return alike

    def predicted_us(self, name: str) -> float | None:
        config = self.configs.get(name)
        return config.predicted_us(self.problem, self.manager.chip) if config else None

    def predicted(self) -> tuple[CatlassChoice, float]:
        for name, config in self.configs.items():
            if (time_us := self.predicted_us(name)) is not None:
                return self.catlass(self.as_needed(config), self.owner(config)), time_us
        raise Untuned("predict mode measures nothing, and no kernel for it has a cost model")

    def result(self, measurements: Measurements, winner: str, source: Source) -> TuningResult:
        vendor, times_us = self.vendor.name, measurements.times_us
        rejected = dict(measurements.rejected)
        if winner != vendor and self._why_vendor_may_not_win and vendor in times_us:
            rejected[vendor] = self._why_vendor_may_not_win
        fields = {**measurements.choices, vendor: self.vendor.fields}
        names = dict.fromkeys([*measurements.launches, *times_us, *rejected])
        candidates = tuple(
            Candidate(
                name,
                fields[name].backend if name in fields else "catlass",
                times_us.get(name),
                measurements.launches.get(name, 0),
                rejected.get(name),
                self.predicted_us(name),
                name in fields and fields[name].unfused,
            )
            for name in sorted(names, key=lambda name: name != vendor)
        )
        return TuningResult(
            **self.described(fields[winner].unfused),
            backend=fields[winner].backend,
            kernel=winner,
            simulated=self.manager.simulated,
            time_us=times_us.get(winner),
            source=source,
            reason=_why_vendor(candidates) if winner == vendor else None,
            candidates=() if source == "predicted" else candidates,
        )


def _why_vendor(candidates: Sequence[Candidate]) -> str:
    others = [candidate for candidate in candidates if candidate.backend != "aten"]
    if others and all(other.rejected for other in others):
        return f"every other candidate was rejected; {others[0].kernel}: {others[0].rejected}"
    return "no other candidate was measurably faster"
