"""Fits the launch rule and the vendor's operators to published profiler times.

It prints the error on the rows that were set aside. docs/internals/clock.md describes the tables.
"""

import argparse
import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import vendor_times

from torch_npu_inductor.simulator.clock import attention_model, fitted, matmul_model, vector_model
from torch_npu_inductor.simulator.clock.fitting import fit_constants, summary
from torch_npu_inductor.simulator.clock.launch import Launch

TARGETS = {"float": 0.12, "replayed": None, "int8": 0.20, "grouped": None, "vector": 0.25}
TARGETS |= {"paired": None, "attention": 0.25}
TABLES = ("LAUNCH", "MEMORY", "MATMUL", "VECTOR", "OPERATORS", "ATTENTION")
# Where each search starts, so that no fit depends on the last.
START = {
    "LAUNCH": {"cube_core_ns": 100, "vector_core_ns": 20, "mixed_ns": 2000},
    "MEMORY": {"conflict_slowdown": 1.3, "overlap": 3},
    "MATMUL": {"mixed_step_ns": 100, "waiting": 0.5, "scaling_passes": 5},
    "VECTOR": {"latency_ns": 700, "core_gb_s": 80, "overlap": 3},
}
ATTENTION = {"setup_ns": 3000, "task_ns": 1000, "cube_efficiency": 0.7, "wide_slowdown": 1.5}
ATTENTION |= {"passes": 12, "mask_passes": 3, "overlap": 3}
OVERHEAD = {"setup_ns": 1500, "core_ns": 50, "row_ns": 50, "passes": 10}
# This SoC's profiles are alone in being slow below 8 rows.
SOCS = {"Ascend910B4-1": {"few_rows_slowdown": 1.5}}
# docs/internals/clock.md gives the source of each. MATMUL's are the kernels' clock's.
GIVEN = {
    2201: {
        "MEMORY": {"transfer_mhz": 1850, "miss_ns": 2.1, "l2_gb_s": 192}
        | {"hbm_efficiency": 0.868, "most_fill_gb_s": 1390},
        "MATMUL": {"core_gb_s": 263, "step_ns": 259, "request_share": 1},
    },
    3510: {
        "MEMORY": {"transfer_mhz": 1650, "miss_ns": 0, "l2_gb_s": 165, "conflict_slowdown": 1}
        | {"hbm_efficiency": 0.98, "most_fill_gb_s": 4000},
        "MATMUL": {"core_gb_s": 175, "step_ns": 0, "request_share": 0.5, "waiting": 0},
    },
}
# A source weighs as the root of its rows, up to this many, so that none outvotes the others.
MOST_VOTES = 36
PULL_TO_START = 0.03


class Times:
    """The model's times for many rows, worked out a chip and a model at a time."""

    def __init__(self, rows):
        self.measured_ns = np.array([row.time_us * 1e3 for row in rows])
        groups = collections.defaultdict(list)
        for index, row in enumerate(rows):
            kind = None if isinstance(row.work, matmul_model.Matmul) else row.kind
            groups[row.chip, kind].append(index)
        self._groups = []
        for (chip, kind), indices in groups.items():
            works = [rows[index].work for index in indices]
            missed = np.array([rows[index].missed_bytes for index in indices])
            work = type(works[0])(*np.array(works, float).T)
            self._groups.append((chip, kind, indices, work, missed))

    def errors(self, constants):
        """The logarithm of each simulated time over the measured one."""
        launch, rates = Launch(**constants["LAUNCH"]), vector_model.Rates(**constants["VECTOR"])
        times = np.empty_like(self.measured_ns)
        for chip, kind, indices, work, missed in self._groups:
            own = constants["SOCS"].get(chip.name, {})
            fit = matmul_model.Coefficients(**constants["MEMORY"] | constants["MATMUL"] | own)
            if kind is None:
                times[indices] = matmul_model.time_ns(work, missed, chip, fit, launch)
                continue
            if kind == "attention":
                its_rates = attention_model.Rates(**constants["ATTENTION"])
                hbm_ns = fit.misses_ns(missed, chip)
                times[indices] = attention_model.time_ns(work, hbm_ns, chip, its_rates, launch)
                continue
            overhead = vector_model.Overhead(**constants["OPERATORS"].get(kind, {}))
            times[indices] = vector_model.time_ns(work, overhead, missed, chip, rates, launch, fit)
        return np.log(times / self.measured_ns)


def given_constants(folder, arch, fits):
    """Those that are not searched for. The empty kernel gives two of the launch's."""
    empty = vendor_times.table(folder, "empty_kernel.csv")
    blocks, times_us = ([float(row[name]) for row in empty] for name in ("blocks", "time_us"))
    core_us, fixed_us = np.polyfit(blocks, times_us, 1)
    given = {(table, n): x for table, values in GIVEN[arch].items() for n, x in values.items()}
    given["LAUNCH", "fixed_ns"] = fixed_us * 1e3
    if arch == 2201:
        return given | {("LAUNCH", "vector_core_ns"): core_us * 1e3}
    # No profile of its float matmuls is published.
    return given | {("MEMORY", "overlap"): fits[2201]["MEMORY"]["overlap"]}


def fit(rows, given):
    """The constants of one architecture, from its rows that are not set aside."""
    rows = [row for row in rows if not row.set_aside and row.family != "attention"]
    start = {(table, name): value for table in START for name, value in START[table].items()}
    for row in rows:
        if row.family == "vector" and row.kind != "elementwise":
            names = [name for name in OVERHEAD if row.work.rows or name != "row_ns"]
            start |= {("OPERATORS", row.kind, name): OVERHEAD[name] for name in names}
        start |= {("SOCS", row.chip.name, n): v for n, v in SOCS.get(row.chip.name, {}).items()}
    start = {path: value for path, value in start.items() if path not in given}
    counts = collections.Counter((row.table, row.kind) for row in rows)
    sizes = np.array([counts[row.table, row.kind] for row in rows])
    times = Times(rows)

    def nested(values, digits=17):
        constants = {table: {} for table in (*TABLES, "SOCS")}
        for (*tables, name), value in (given | dict(zip(start, values, strict=True))).items():
            place = constants
            for table in tables:
                place = place.setdefault(table, {})
            place[name] = float(f"{value:.{digits}g}")
        # The vendor's matmul gets no fixed cost of its own, which our kernels would not pay.
        constants["MATMUL"]["latency_ns"] = constants["VECTOR"]["latency_ns"]
        return constants

    weights = np.minimum(sizes, MOST_VOTES) ** 0.5 / sizes
    named = {" ".join(path): value for path, value in start.items()}
    values = fit_constants(lambda x: times.errors(nested(x)), named, weights, PULL_TO_START)
    return nested(values, 3)


def fit_attention(rows, constants):
    """It comes second, so that attention's rows move no constant that the others share."""
    rows = [row for row in rows if not row.set_aside and row.family == "attention"]
    times = Times(rows)

    def errors(values):
        return times.errors(constants | {"ATTENTION": dict(zip(ATTENTION, values, strict=True))})

    values = fit_constants(errors, ATTENTION, MOST_VOTES**0.5 / len(rows), PULL_TO_START)
    return {name: float(f"{value:.3g}") for name, value in zip(ATTENTION, values, strict=True)}


def report(rows, constants):
    errors = np.expm1(Times(rows).errors(constants))
    aside = np.array([row.set_aside for row in rows])
    for family, target in TARGETS.items():
        chosen = np.array([row.family == family for row in rows])
        if not chosen.any():
            continue
        goal = f" (target {target:.0%})" if target else ""
        print(f"  {family}, set aside: {summary(errors[chosen & aside])}{goal}")
        print(f"    fitted: {summary(errors[chosen & ~aside])}")
        for table in sorted({row.table for row in rows if row.family == family}):
            there = chosen & np.array([row.table == table for row in rows])
            print(f"    set aside, {table}: {summary(errors[there & aside])}")


def write(fits):
    lines = [f'"""{fitted.__doc__}"""\n']
    for table in TABLES:
        kind = "dict[str, dict[str, float]]" if table == "OPERATORS" else "dict[str, float]"
        by_arch = {arch: constants[table] for arch, constants in fits.items()}
        lines.append(f"{table}: dict[int, {kind}] = {by_arch}")
    socs = {name: own for constants in fits.values() for name, own in constants["SOCS"].items()}
    lines.append(f"SOCS: dict[str, dict[str, float]] = {socs}")
    Path(fitted.__file__).write_text("\n".join(lines))
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", fitted.__file__], check=True)
    print(f"Wrote {fitted.__file__}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables of published times")
    parser.add_argument(
        "--write", nargs="?", const="all", choices=("all", "attention"), help="fit these again"
    )
    options = parser.parse_args()
    everything, fits = vendor_times.read(options.folder), {}
    for arch in fitted.LAUNCH:
        rows = [row for row in everything if row.chip.arch.number == arch]
        fits[arch] = {table: getattr(fitted, table)[arch] for table in TABLES}
        fits[arch]["SOCS"] = fitted.SOCS
        if options.write == "all":
            fits[arch] = fit(rows, given_constants(options.folder, arch, fits))
        if options.write:
            fits[arch]["ATTENTION"] = fit_attention(rows, fits[arch])
        print(f"{rows[0].chip.arch.name}, simulated against measured:")
        report(rows, fits[arch])
    if options.write:
        write(fits)


if __name__ == "__main__":
    main()
