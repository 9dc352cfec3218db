"""Fits the cost model's constants to times taken on this machine's card, or on the simulator."""

import argparse
from pathlib import Path

import numpy as np
from model_matmuls import FOR_FITTING, sample, with_epilogues
from sweeps import Timer, add_options, for_each_chip

from catlass_templates.cost import fit as cost_model_fit
from catlass_templates.cost.model import rates_of, times_us
from catlass_templates.cost.work import count

FUSED_SHARE = 1 / 9
TYPICAL_ERROR = 0.02  # Errors beyond it count in proportion, not squared.
LEVEL_WEIGHT = 0.3  # An error that all of a problem's configs share changes no ranking.
STEPS = 40


def measure(options):
    """Each problem's contenders, with their times."""
    timer = Timer(options.sweeps)
    problems = sample(FOR_FITTING, options.problems)
    measured = {}
    for problem in problems + with_epilogues(problems[: round(FUSED_SHARE * len(problems))]):
        with timer.sweep(problem) as sweep:
            floors = sweep.floors_us()
            # The model's favourites, and as many from all through the rest, which it may misjudge.
            half = (options.configs or 2 * len(floors)) // 2
            rest = sweep.configs[half:]
            chosen = [*sweep.configs[:half], *rest[:: len(rest) // half + 1]]
            times = sweep.contenders({config: floors[config] for config in chosen})
        best = min(times.values())
        measured[problem] = {c: time for c, time in times.items() if time < 2 * best}
    return timer.chip, timer.unit, measured


def joined(parts, lengths):
    """Several problems' work as one, so that one pass of the model times it all."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(joined(field, lengths) for field in zip(*parts, strict=True)))
    shapes = [(*np.shape(part)[:-1], length) for part, length in zip(parts, lengths, strict=True)]
    return np.concatenate(list(map(np.broadcast_to, parts, shapes)), axis=-1)


def fit(chip, measured):
    """Gauss-Newton on the logarithms of constants and times, from the present constants."""
    lengths = [len(times) for times in measured.values()]
    work = joined([count(list(times), p, chip) for p, times in measured.items()], lengths)
    which = np.repeat(np.arange(len(lengths)), lengths)
    logs = np.log([time for times in measured.values() for time in times.values()])
    # Each problem counts alike, and its fastest configs most.
    weights = np.exp(-6 * (logs - np.minimum.reduceat(logs, np.cumsum([0, *lengths[:-1]]))[which]))
    weights /= np.bincount(which, weights)[which]
    present = cost_model_fit.FITTED[chip.arch.number]
    start = np.log(list(present.values()))

    def errors(values):
        rates = rates_of(chip)._replace(**dict(zip(present, np.exp(values), strict=True)))
        return np.log(times_us(work, chip, rates)) - logs

    def residuals(values):
        error = errors(values)
        error -= (1 - LEVEL_WEIGHT) * np.bincount(which, weights * error)[which]
        softened = error * np.sqrt(weights / np.hypot(1, error / TYPICAL_ERROR))
        # A slight pull keeps a constant that the times say nothing about where it is.
        return np.concatenate([softened, 0.005 * (values - start)])

    values = start
    for _ in range(STEPS):
        now = residuals(values)
        slopes = [(residuals(values + nudge) - now) / 0.01 for nudge in 0.01 * np.eye(len(values))]
        step = np.clip(np.linalg.lstsq(np.transpose(slopes), -now, rcond=None)[0], -0.5, 0.5)
        trials = [values + step * length for length in (0, 0.1, 0.3, 1, 2)]
        values = min(trials, key=lambda trial: np.square(residuals(trial)).sum())
    constants = [float(f"{value:.3g}") for value in np.exp(values)]
    return dict(zip(present, constants, strict=True)), np.abs(np.expm1(errors(values)))


def measure_and_fit(options):
    chip, unit, measured = measure(options)
    constants, errors = fit(chip, measured)
    median, tail = np.percentile(errors, [50, 90])
    print(
        f"{chip.name}: {len(errors)} times of {len(measured)} problems, in {unit}. "
        f"The fit is off by {median:.1%} at the median and {tail:.1%} at the 90th percentile."
    )
    return chip.arch.number, constants, f"{chip.name}, from times in {unit}"


def write(fits):
    constants = cost_model_fit.FITTED | {number: values for number, values, _ in fits}
    origins = cost_model_fit.FITTED_ON | {number: origin for number, _, origin in fits}
    lines = ['"""The cost model\'s fitted constants. benchmarks/fit_cost_model.py writes this."""']
    lines += ["", "FITTED_ON = {", *(f'    {n}: "{text}",' for n, text in origins.items()), "}"]
    lines.append("FITTED: dict[int, dict[str, float]] = {")
    for number, values in constants.items():
        lines.append(f"    {number}: {{")
        lines += [f'        "{name}": {value},' for name, value in values.items()]
        lines.append("    },")
    Path(cost_model_fit.__file__).write_text("\n".join([*lines, "}", ""]))
    print(f"Wrote {cost_model_fit.__file__}")


if __name__ == "__main__":
    parser = add_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--problems", type=int, default=110, help="how many matmuls to time")
    parser.add_argument("--configs", type=int, help="the most configs for each; by default, all")
    write(for_each_chip(measure_and_fit, parser.parse_args()))
