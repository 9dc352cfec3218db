"""Launching: streams, errors, switches, threads, forks and both compilers."""

import ctypes
import os
import shutil

import pytest
import torch
from compiling import run_python
from small_kernels import A2, ASCEND_950, Library, integers, text_at

from torch_npu_inductor.simulator import ascendc, control

library = Library("vector")
COPY = """
    DataCopy(Ub(), Gm(x)[GetBlockIdx() * 8192], 8192);
    if (!arg[0]) SYNC(MTE2_MTE3);
    DataCopy(Gm(out)[GetBlockIdx() * 8192], Ub(), 8192);"""
copy = library.add(COPY)


def tensors(blocks=1):
    return integers(blocks * 8192).npu(), None, torch.zeros(blocks * 8192).npu(), None


def test_a_finding_puts_the_device_in_error_with_its_report():
    operands = tensors()
    try:
        with ascendc.simulate(checks=True):
            copy.launch(A2.arch, operands, args=[1])
        with pytest.raises(RuntimeError, match=r"race: DataCopy on vector 0.*kernel\.cpp:\d+"):
            torch.npu.synchronize()
    finally:
        control.clear_error()


def test_a_collected_finding_leaves_nothing_behind():
    x = integers(8192)
    copy(x, out=torch.empty(8192), args=[1]).finding("race")
    assert torch.equal(copy(x, out=torch.empty(8192)).result, x)


def test_settings_nest_and_end_with_their_block():
    operands = tensors()
    with ascendc.simulate(checks=True, collect=True) as outer:
        with ascendc.simulate(checks=False) as inner:
            copy.launch(A2.arch, operands, args=[1])
        copy.launch(A2.arch, operands, args=[1])
    assert [len(run.findings) for run in outer] == [0, 1]
    assert inner == outer[:1]


def test_timing_only_writes_nothing_and_still_checks_bounds():
    x = integers(8192)
    assert not copy(x, out=torch.zeros(8192), timing_only=True).result.any()
    copy(x[1:], out=torch.zeros(8192), timing_only=True).finding("bounds")


def test_events_read_the_kernels_time():
    operands = tensors(48)
    before = control.counters()
    with ascendc.simulate() as runs:
        copy.launch(A2.arch, operands, blocks=48)
    spent = control.counters() - before
    assert spent.launches == {"small": 1}
    assert spent.busy_us == pytest.approx(runs[0].duration_ns / 1e3, abs=0.002)
    assert torch.equal(operands[2].cpu(), operands[0].cpu())


def test_a_captured_launch_runs_at_each_replay():
    operands = x, _, out, _ = tensors()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        copy.launch(A2.arch, operands)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert out.cpu().unique().tolist() == [value]


def test_without_operands_allocations_are_the_bounds():
    x = integers(8192)
    assert torch.equal(copy(x, out=torch.empty(8192), named=False).result, x)
    assert "allocations" in copy(None, out=x, named=False).finding("bounds").message


def test_host_memory_is_never_touched():
    host = torch.zeros(8192)
    with ascendc.simulate(checks=False, collect=True) as runs:
        copy.launch(A2.arch, (torch.ones(8192).npu(), None, host, None))
    assert "not within an allocation" in runs[0].findings[0].message
    assert not host.any()


def test_a_kernel_for_the_other_architecture_is_refused():
    with ascendc.simulate(chip=A2, collect=True) as runs:
        copy.launch(ASCEND_950.arch, tensors())
    assert "built for architecture 3510" in runs[0].findings[0].message


@pytest.mark.parametrize("blocks", [0, 65536])
def test_a_block_count_out_of_range_is_an_error(blocks):
    assert copy.launch(A2.arch, tensors(), blocks=blocks) == 107000


def test_no_thread_outlives_a_launch():
    def threads():
        return set(os.listdir("/proc/self/task"))  # noqa: PTH208

    operands = tensors(96)
    torch.npu.synchronize()
    before = threads()
    copy.launch(A2.arch, operands, blocks=96)
    torch.npu.synchronize()
    assert threads() <= before


def test_a_closed_kernel_is_unloaded():
    own = Library("mixed")
    kernel = own.add(vector=COPY)
    kernel(integers(16384), out=torch.empty(16384))
    native = own.built(A2.arch)
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(native._handle))
    with pytest.raises(OSError):
        ctypes.CDLL(native._name, os.RTLD_NOLOAD)


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
def test_clang_builds_mixed_kernels_with_source_lines(monkeypatch):
    ascendc.load()
    monkeypatch.setenv("CXX", "clang++")
    kernel, x = Library("mixed").add(vector=COPY), integers(16384)
    assert torch.equal(kernel(x, out=torch.empty(16384)).result, x)
    finding = kernel(x, out=torch.empty(16384), args=[1]).finding("race")
    assert text_at(finding.source).startswith("DataCopy(Gm(out)")


@pytest.mark.thorough
def test_the_environment_switches_the_checks():
    script = """
        import os, pytest, torch
        from small_kernels import Library
        from torch_npu_inductor import Error
        from torch_npu_inductor.simulator import ascendc

        with pytest.raises(Error, match="Set it to 1 or 0"):
            ascendc.load()
        os.environ["NPU_INDUCTOR_SIM_CHECKS"] = "1"
        unknown = Library("vector").add("DataCopy(Gm(out), Ub(), 8);")
        unknown(out=torch.empty(8), checks=None).finding("uninitialised")
    """
    run_python(script, NPU_INDUCTOR_SIM_CHECKS="maybe")
