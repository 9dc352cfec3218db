"""Stands where CANN's collector and msprof do, under torch_npu's own `profile` and schedule."""

import ctypes
import json
from pathlib import Path
from typing import Any

from torch_npu_inductor.simulator import control, runtime, tasks
from torch_npu_inductor.simulator.profiler import columns, files

_COLLECTED = "simulated_tasks.json"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_NO_MODEL = 2**32 - 1


class _Profiled(ctypes.Structure):
    """`NpuSimProfiledTask` in npu_sim.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int32) for name in ("device", "stream")),
        *((name, ctypes.c_int64) for name in ("start_ns", "duration_ns", "note")),
        *((name, ctypes.c_uint32) for name in ("cube_cores", "vector_cores")),
    )


_REPORT = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Profiled))


class Recorder:
    """One profile at a time, of every device of this process."""

    def __init__(self) -> None:
        self._rows: list[files.Task] = []
        self._ended_ns: dict[int, int] = {}
        self._step: int | None = None

    def start(self) -> None:
        self._rows, self._ended_ns = [], {}
        self._collect(go_on=True)

    def begin_step(self, number: int | None) -> None:
        if tasks.profiled_calls is not None:
            self._collect(go_on=True)
        self._step = number

    def stop(self, folder: Path) -> None:
        self._collect(go_on=False)
        (folder / _COLLECTED).write_text(json.dumps(self._rows), encoding="utf-8")
        self._rows = []

    def analyse(self, folder: Path, trace: Path | None) -> None:
        """Writes only `trace` if it is given, and else the files of each profile in `folder`."""
        for collected in (*folder.glob(_COLLECTED), *folder.glob(f"*/{_COLLECTED}")):
            rows, output = json.loads(collected.read_text("utf-8")), collected.with_name(_OUTPUT)
            files.write_trace(rows, trace or output / "trace_view.json")
            if not trace:
                files.write_kernel_details(rows, output / "kernel_details.csv")

    def _collect(self, go_on: bool) -> None:
        control.counters()  # It runs all that is queued.
        calls, tasks.profiled_calls = tasks.profiled_calls or [], [] if go_on else None
        found: list[tuple[str, _Profiled]] = []

        def keep(pointer: Any) -> None:
            found.append((pointer[0].name.decode(), _Profiled.from_buffer_copy(pointer[0])))

        runtime.load().npuSimProfile(go_on, _REPORT(keep))
        for name, task in sorted(found, key=lambda pair: pair[1].start_ns):
            call = columns.describe(name, *calls[task.note - 1]) if task.note else None
            self._rows.append(self._row(name, task, call))

    def _row(self, name: str, task: _Profiled, call: columns.Call | None) -> files.Task:
        waited_ns = task.start_ns - self._ended_ns.get(task.device, task.start_ns)
        self._ended_ns[task.device] = task.start_ns + task.duration_ns
        mixed = bool(task.cube_cores and task.vector_cores)
        core = "MIX_AIC" if mixed else "AI_CORE" if task.cube_cores else "AI_VECTOR_CORE"
        return {
            **({} if self._step is None else {"Step Id": self._step}),
            "Device_id": task.device,
            "Model ID": _NO_MODEL,
            "Task ID": len(self._rows),
            "Stream ID": task.stream,
            "Name": name,
            "Type": call.type if call else name,
            "OP State": "dynamic",
            "Accelerator Core": "COMMUNICATION" if name.startswith("c10d::") else core,
            "Start Time(us)": task.start_ns / 1e3,
            "Duration(us)": task.duration_ns / 1e3,
            "Wait Time(us)": waited_ns / 1e3,
            "Block Dim": task.cube_cores or task.vector_cores,
            "Mix Block Dim": task.vector_cores * mixed,
            **_operand_columns("Input", call and call.inputs),
            **_operand_columns("Output", call and call.outputs),
            "Time Source": f"simulated {runtime.chip().name}",
        }


def _operand_columns(side: str, operands: list[columns.Stored] | None) -> dict[str, str]:
    """An Ascend C kernel is launched with addresses, so a profiler has no shapes for it."""
    names = [f"{side} {column}" for column in ("Shapes", "Data Types", "Formats")]
    if not operands:
        return dict.fromkeys(names, "N/A")
    shapes, dtypes, formats = zip(*operands, strict=True)
    sizes = ";".join(",".join(map(str, shape)) for shape in shapes)
    return dict(zip(names, (f'"{sizes}"', ";".join(dtypes), ";".join(formats)), strict=True))
