"""The time and memory that it takes to open a tuning file of 100,000 entries."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from catlass_templates import MatmulConfig, Problem
from torch_npu_inductor.tuning.measurements import ChoiceFields, Measurements
from torch_npu_inductor.tuning.store import Entry
from torch_npu_inductor.tuning.store.file_format import FORMAT
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

ENTRIES = 100_000
OPENING = """
import sys, time
from pathlib import Path
from catlass_templates import Problem
from torch_npu_inductor.tuning.store.tuning_file import TuningFile

start = time.process_time()
assert TuningFile(Path(sys.argv[1])).get(Problem.dense(777, 4096, 1024), {}).measurements
seconds, status = time.process_time() - start, Path("/proc/self/status").read_text()
print(seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024)
"""


def write(path: Path) -> None:
    """Each entry has the times of ATen and of six kernels, as the default search leaves it."""
    configs = [MatmulConfig(128, 16 * width, 256, 64, stagger=True) for width in range(10, 16)]
    times_us = {config.name: 123.45 + place for place, config in enumerate(configs)}
    choices = {
        configs[0].name: ChoiceFields("catlass", "matmul", configs[0].to_dict(), "0" * 32),
        "aten.mm": ChoiceFields("aten"),
    }
    found = Measurements(configs[0].name, {**times_us, "aten.mm": 131.07}, choices=choices)
    platform = {"chip": "Ascend910B1", "device": "card"}
    problems = (Problem.dense(m, 4096, 1024) for m in range(1, ENTRIES + 1))
    TuningFile(path).merge(Entry(problem, platform, found) for problem in problems)


def as_format(version: int, path: Path) -> None:
    document = json.loads(path.read_text())
    document["torch_npu_inductor_tuning_format"] = version
    document.pop("covers", None)
    if version == 1:
        for entry in document["tuned"][0]["entries"]:
            del entry["outcome"]["choices"]
    path.write_text(json.dumps(document))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.json")
        write(path)
        for version in range(FORMAT, 0, -1):
            if version < FORMAT:
                as_format(version, path)
            told = subprocess.check_output([sys.executable, "-c", OPENING, path], text=True)
            seconds, peak = map(float, told.split())
            print(
                f"Format {version}, {path.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s of CPU "
                f"(target 1.5), {peak / 1e6:.0f} MB for the whole process (target 150)"
            )


if __name__ == "__main__":
    main()
