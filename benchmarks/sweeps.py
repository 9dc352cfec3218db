"""Times configs as the tuner does, with a cold L2, and finds the fastest of a whole space."""

import contextlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from catlass_templates import DType, candidates
from catlass_templates.cost.rates import FLOAT32_SLOWDOWN, PUBLISHED
from catlass_templates.graph.fusion import first_matmul
from torch_npu_inductor import toolchain
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.ops import operator_for
from torch_npu_inductor.simulator import ascendc, control
from torch_npu_inductor.tuning.choices import CatlassChoice, VendorChoice
from torch_npu_inductor.tuning.measure.stopwatch import Stopwatch
from torch_npu_inductor.tuning.search import Search

CARD_SAMPLES = 5
SIMULATED_CHIPS = ("Ascend910B1", "Ascend950PR_9589")


def add_options(parser):
    parser.add_argument(
        "--sweeps",
        type=Path,
        metavar="DIR",
        help="keep the times here for the next run; empty it when the kernels or the clock change",
    )
    return parser


def for_each_chip(function, *arguments):
    """Calls it for this machine's card or, in a process each, for both simulated architectures."""
    if not DeviceManager("npu").simulated:
        return [function(*arguments)]
    futures = []
    with contextlib.ExitStack() as stack:
        for name in SIMULATED_CHIPS:
            os.environ["NPU_INDUCTOR_SIM_CHIP"] = name
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            futures.append(pool.submit(function, *arguments))
    return [future.result() for future in futures]


def timing_only(manager):
    return control.timing_only() if manager.simulated else contextlib.nullcontext()


class Timer:
    def __init__(self, folder: Path | None):
        self.manager = DeviceManager("npu")
        self.chip = self.manager.chip
        self.unit = "simulated µs" if self.manager.simulated else "µs"
        self._stopwatch = Stopwatch(self.manager)
        self._file = folder and folder / f"{self.chip.name}.json"
        kept = self._file and self._file.exists()
        self._times = json.loads(self._file.read_text()) if kept else {}
        self._loaded = {}

    def _save(self):
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(self._times))

    @contextlib.contextmanager
    def sweep(self, problem, rate_error=0.0, seed=0):
        """Gives a Sweep. On the simulator, each rate is off by up to `rate_error`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(timing_only(self.manager))
            if rate_error:
                stack.enter_context(ascendc.simulate(rate_error=rate_error, seed=seed))
            times = self._times.setdefault(repr((problem, rate_error, seed)), {})
            tensors = operator_for(problem).operands(problem, self.manager.device).tensors
            yield Sweep(problem, self.chip, times, lambda c: self._time(c, problem, tensors))
        self.manager.empty_cache()
        self._save()

    def vendor_us(self, problem):
        with timing_only(self.manager):
            tensors = operator_for(problem).operands(problem, self.manager.device).tensors
            return self._sample(VendorChoice.of(problem), problem, tensors)

    def _time(self, config, problem, tensors):
        source = config.source(problem, self.chip)
        if source.text not in self._loaded:  # Else each config would load and unload it.
            self._loaded[source.text] = toolchain.Kernel(source, self.chip)
        return self._sample(CatlassChoice(source, self.chip), problem, tensors)

    def _sample(self, choice, problem, tensors):
        with choice.bind(problem, tensors) as launch:
            if self.manager.simulated:  # Its clock gives the same time at every launch.
                return self._stopwatch.sample(launch)
            launch()
            return median(self._stopwatch.sample(launch) for _ in range(CARD_SAMPLES))


class Sweep:
    def __init__(self, problem, chip, times, measure):
        self.problem, self.chip = problem, chip
        self.configs = candidates(problem, chip).fitting
        self._times, self._measure = times, measure

    def time_us(self, config):
        if config.name not in self._times:
            self._times[config.name] = self._measure(config)
        return self._times[config.name]

    def searched(self, limit=None):
        """The times that the search asks for."""
        search, times = Search(self.problem, self.chip, self.configs, limit), {}
        while batch := search.next_batch(times):
            times |= {config.name: self.time_us(config) for config in batch}
        return list(times.values())

    def contenders(self, floors_us=None):
        """Each config's time, but for those whose floor is above a time already measured.

        So the fastest of the whole space is among them. The floors owe nothing to the cost model.
        """
        times = {}
        for config, floor in (floors_us or self.floors_us()).items():
            if not times or floor <= min(times.values()):
                times[config] = self.time_us(config)
                assert times[config] >= floor, f"{config.name} beat its floor on {self.problem}"
        return times

    def floors_us(self):
        return {c: floor_us(c, first_matmul(self.problem), self.chip) for c in self.configs}


def floor_us(tiling, problem, chip):
    """The tiles' arithmetic at the cube's peak, or their loads at L2's, whichever takes longer."""
    m, n, k, size = problem.m, problem.n, problem.k, problem.dtype.itemsize
    batch = 1 if problem.grouped_along else problem.batch
    down, across = -(-m // tiling.m), -(-n // tiling.n)
    cores = chip.cube_cores
    tiles = problem.batch * down * across * tiling.splits
    busy = cores if tiling.stream else min(tiles, cores)
    slowdown = FLOAT32_SLOWDOWN[chip.arch.number] if problem.dtype is DType.FLOAT32 else size / 2
    rates = PUBLISHED[chip.arch.number]
    arithmetic = batch * m * n * k * slowdown / rates["cube"] / busy
    a_reads, b_reads = 1 if tiling.a_slots else across, 1 if tiling.b_slots else down
    loads = batch * (m * a_reads + n * b_reads) * k * size / rates["l2"] / cores
    return max(arithmetic / chip.mhz, loads / rates["transfer_mhz"])
