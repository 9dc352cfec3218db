"""Judges the simulator by kernels that others wrote: the samples of asc-devkit or of CATLASS.

    python benchmarks/judge_simulator.py CHECKOUT [--arch 3510] [--only PATTERN]

Each sample is built and run as its README says, with every check on, and its own comparison says
whether the values are right. That runs the checkout's code. asc-devkit's samples need cmake and
ml_dtypes, and CATLASS's need clang++ 16 or later.
"""

import argparse
import re
import signal
import tempfile
from collections import Counter
from pathlib import Path

import sample_build
import samples
from samples import Sample

from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.simulator.ascendc_syntax import LACKS

RIGHT, REFUSED, ACCUSED, WRONG = "right", "refused by name", "accused", "wrong"
TIMED, NOT_RUN = "timed", "not run"
_FAILED = re.compile(r"\bfail(ed)?\b|\[ERROR\]", re.IGNORECASE)


def judge(sample: Sample, work: Path, timing_only: bool) -> tuple[str, str]:
    """The verdict, and its reason."""
    try:
        # CATLASS's examples compute their references in C++, which is slow unless optimised.
        library = sample_build.build(sample, work, "-O1" if sample.shared else "-O0")
    except CompileError as error:
        line = str(error).splitlines()[0].partition("did not compile: ")[2]
        return (REFUSED if LACKS in line else WRONG), line
    folder = work / "sample" / "build"
    for name in ("input", "output"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    if sample.make_data and not timing_only:
        status, output = sample_build.python(folder, *sample.make_data)
        if status != 0:
            return NOT_RUN, f"its data script fails: {_last_line(output)}"
    status, output, findings, times_us = sample_build.run(sample, library, folder, timing_only)
    if absent := re.search(r"undefined symbol: (acl\w+)", output):
        return REFUSED, f"the simulator's runtime has no {absent[1]}"
    if status == -signal.SIGFPE:
        return NOT_RUN, "its scalar code divides by zero, which ends a process on this host"
    for kind, report in findings:
        return (REFUSED if kind == "unsupported" else ACCUSED), report
    if not times_us:
        return WRONG, f"it ended with status {status}, and no kernel ran: {_last_line(output)}"
    times = f"{sum(times_us):.1f} simulated µs"
    if timing_only:
        return TIMED, times
    if status == 0 and sample.verify:
        status, verdict = sample_build.python(folder, *sample.verify)
        output += verdict
    if status != 0 or _FAILED.search(output):
        return WRONG, _last_line(output)
    compares = sample.verify or re.search(r"pass|success", output, re.IGNORECASE)
    return RIGHT, times if compares else f"{times}; it compares no values"


def _last_line(output: str) -> str:
    lines = output.strip().splitlines() or [""]
    return next((line for line in lines if _FAILED.search(line)), lines[-1])[:300]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--arch", type=int, choices=sample_build.CHIPS, default=2201)
    parser.add_argument("--only", default="", help="a regular expression for the samples' names")
    parser.add_argument("--scenario", type=int, help="in place of the one that a README shows")
    parser.add_argument("--beyond-basic", action="store_true", help="also the high-level API's")
    parser.add_argument("--timing-only", action="store_true", help="compute and check no values")
    given = parser.parse_args()
    counts: Counter[str] = Counter()
    checkout = given.checkout.resolve()
    for sample in samples.find(
        checkout, given.only, given.arch, given.scenario, given.beyond_basic
    ):
        with tempfile.TemporaryDirectory() as work:
            verdict, reason = judge(sample, Path(work), given.timing_only)
        counts[verdict] += 1
        reason = reason.replace(f"{work}/sample/", "").replace(f"{checkout}/", "")
        print(f"{verdict:<16}{sample.name}: {reason}", flush=True)
    shown = dict.fromkeys([RIGHT, REFUSED, ACCUSED, WRONG, *counts])
    print(f"\n{counts.total()} samples: " + ", ".join(f"{counts[each]} {each}" for each in shown))


if __name__ == "__main__":
    main()
