"""Writes a profile as torch_npu does: kernel_details.csv, and a trace for ui.perfetto.dev."""

import json
from pathlib import Path
from typing import Any

from torch_npu_inductor.files.csv_text import as_csv
from torch_npu_inductor.files.outputs import write_output

Task = dict[str, Any]
"""A row of kernel_details.csv, by column."""

_COPIES = ("memcpy", "memset")  # A card's table has only the tasks that cores run.


def write_kernel_details(tasks: list[Task], path: Path) -> None:
    rows = [task for task in tasks if task["Name"] not in _COPIES]
    if rows:  # torch_npu writes no table without rows.
        write_output(path, as_csv(rows, "\r\n"))


def write_trace(tasks: list[Task], path: Path) -> None:
    events: list[dict[str, Any]] = []
    for device, source in sorted({(task["Device_id"], task["Time Source"]) for task in tasks}):
        name = f"Ascend Hardware {device} ({source})"
        events.append({"ph": "M", "name": "process_name", "pid": device, "args": {"name": name}})
    for device, stream in sorted({(task["Device_id"], task["Stream ID"]) for task in tasks}):
        place = {"pid": device, "tid": stream}
        events.append(
            {"ph": "M", "name": "thread_name", **place, "args": {"name": f"Stream {stream}"}}
        )
    for task in tasks:
        place = {"pid": task["Device_id"], "tid": task["Stream ID"]}
        times = {"ts": task["Start Time(us)"], "dur": task["Duration(us)"]}
        events.append({"ph": "X", "name": task["Name"], **place, **times, "args": task})
    write_output(path, json.dumps(events).encode())
