"""What lets the suite run unchanged where `npu` is a card."""

import ctypes
from collections import Counter

import pytest

from torch_npu_inductor import installation

IS_CARD = not installation.is_simulated()

_FOLDERS = ("ascendc", "simulator", "workbench")

launched = Counter()


def skip(*arguments, **options):
    pytest.skip("it needs the simulator, and npu is a card", allow_module_level=True)


def needs_simulator(item):
    return bool(item.get_closest_marker("simulator")) or item.path.parent.name in _FOLDERS


def needs_two_devices(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names_it = any(isinstance(value, str) and value == "npu:1" for value in parameters)
    return names_it or bool(item.get_closest_marker("two_devices"))


def bar_the_simulator(monkeypatch):
    """A test that reaches for the simulator is skipped, and never loads it beside CANN."""
    from torch_npu_inductor.simulator import ascendc, runtime

    monkeypatch.setattr(runtime, "load", skip)
    monkeypatch.setattr(ascendc, "load", skip)
    monkeypatch.setattr(ascendc, "simulate", skip)


def count_launches(setattr=setattr):
    """Kernels loaded from now on add to `launched`: at once, or with each replay if captured."""
    import torch

    from torch_npu_inductor.toolchain.library import Library

    find = Library.entry

    def counting_entry(kernel, name, result=ctypes.c_int64):
        entry, kernel_name = find(kernel, name, result), kernel.name

        @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)  # The task queue's thread calls it too.
        def launch(call):
            status = entry(ctypes.c_void_p(call))
            launched[kernel_name] += status == 0
            return status

        return launch if name == "launch" else entry

    graph = torch.npu.NPUGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def counting_begin(self, *arguments, **options):
        torch.npu.synchronize()
        self.launched_before = launched.copy()
        begin(self, *arguments, **options)

    def counting_end(self):
        end(self)
        self.captured = launched - self.launched_before
        launched.subtract(self.captured)

    def counting_replay(self):
        replay(self)
        launched.update(self.captured)

    setattr(Library, "entry", counting_entry)
    setattr(graph, "capture_begin", counting_begin)
    setattr(graph, "capture_end", counting_end)
    setattr(graph, "replay", counting_replay)


class NoRecord:
    """Stands for the simulator's record of a launch. A test that reads it is skipped there."""

    __iter__ = __len__ = __getitem__ = skip
