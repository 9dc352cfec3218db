"""Writes a profile as torch_npu does: kernel_details.csv, and a trace for ui.perfetto.dev."""

import csv
import json
from pathlib import Path
from typing import Any

Task = dict[str, Any]
"""A row of kernel_details.csv, by column."""

_COPIES = ("memcpy", "memset")  # A card's table has only the tasks that cores run.


def write_kernel_details(tasks: list[Task], path: Path) -> None:
    rows = [task for task in tasks if task["Name"] not in _COPIES]
    if not rows:  # torch_npu writes no table without rows.
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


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
    path.write_text(json.dumps(events), encoding="utf-8")
