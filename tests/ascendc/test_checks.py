"""Each check is silent on a right kernel, and fires at the right line once that is broken."""

# The table of faults reads best with one to a line.
# ruff: noqa: E501

import re
from typing import NamedTuple

import pytest
import torch
from small_kernels import A2, ASCEND_950, Library, integers, on_both_architectures, text_at

CUBE = """
    Nd2NzParams tile(1, 32, 32, 0, 32, 32, 1, 0);
    DataCopy(L1(), Gm<half>(x), tile);
    DataCopy(L1(2048), Gm<half>(y), tile);
    SYNC(MTE2_MTE1);
    LoadData2DParams load(0, 4, 1, 0, 0, false, 0);
    LoadData(L0A(), L1(), load);
    LoadData(L0B(), L1(2048), load);
    SYNC(MTE1_M);
    FixpipeParamsV220 drain(32, 32, 32, 32, false);
    drain.unitFlag = 3;
    for (int pass = 0; pass < 2; ++pass) {
      MmadParams product(32, 32, 32, 2, false, true);
      Mmad(L0C(), L0A(), L0B(), product);  // First half.
      PipeBarrier<PIPE_M>();
      product.unitFlag = 3, product.cmatrixInitVal = false;
      Mmad(L0C(), L0A(), L0B(), product);  // Second half.
      Fixpipe(Gm(out)[pass * 1024], L0C(), drain);
    }"""
VECTOR = """
    SET(MTE3_MTE2, 0);
    for (int pass = 0; pass < 2; ++pass) {
      WAIT(MTE3_MTE2, 0);
      DataCopy(Ub(), Gm(x)[pass * 256], 256);
      SYNC(MTE2_V);
      Abs(Ub(1024), Ub(), 256);
      PipeBarrier<PIPE_V>();
      Adds(Ub(1024), Ub(1024), 1.0f, 256);
      SYNC(V_MTE3);
      DataCopy(Gm(out)[pass * 256], Ub(1024), 256);
      SET(MTE3_MTE2, 0);  // Free.
    }
    WAIT(MTE3_MTE2, 0);  // Drain."""
# Each cube core makes a tile; each of its vector cores takes half; then they swap across blocks.
MIXED_CUBE = """
    SetSyncBaseAddr(1);
    Fill(L1(), {1, 16, 0, half(1)});
    SYNC(MTE2_MTE1);
    LoadData(L0A(), L1(), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
    LoadData(L0B(), L1(), LoadData2DParams(0, 1, 1, 0, 0, false, 0));
    SYNC(MTE1_M);
    Mmad(L0C(), L0A(), L0B(), MmadParams(16, 16, GetBlockIdx() + 1, 0, false, true));
    SYNC(M_FIX);
    Fixpipe(Gm(work)[256 * GetBlockIdx()], L0C(), FixpipeParamsV220(16, 16, 16, 16, false));
    CrossCoreSetFlag<2, PIPE_FIX>(0);"""
MIXED_VECTOR = """
    SetSyncBaseAddr(1);
    CrossCoreWaitFlag<2>(0);
    DataCopy(Ub(), Gm(work)[128 * GetBlockIdx()], 128);  // Own.
    SYNC(MTE2_MTE3);
    DataCopy(Gm(work)[1024 + 128 * GetBlockIdx()], Ub(), 128);
    CrossCoreSetFlag<0, PIPE_MTE3>(1);
    CrossCoreWaitFlag<0>(1);
    DataCopy(Ub(512), Gm(work)[1024 + 128 * (7 - GetBlockIdx())], 128);  // Other's.
    SYNC(MTE2_MTE3);
    DataCopy(Gm(out)[128 * GetBlockIdx()], Ub(512), 128);"""
BARRIER = "CrossCoreSetFlag<0, PIPE_MTE3>(1);\n    CrossCoreWaitFlag<0>(1);"


class Fault(NamedTuple):
    cores: str
    old: str
    new: str
    kind: str
    line: str  # Part of the line that is blamed.
    report: str  # A pattern for the report.
    chips: tuple = (A2, ASCEND_950)


# fmt: off
FAULTS = {
    "no flag before a load": Fault("cube", "SYNC(MTE2_MTE1);", "", "race", "LoadData(L0A", "cube 0, pipe MTE1.*flag from MTE2 to MTE1.*0 to 2048 of L1.*earlier: DataCopy"),
    "no flag before Mmad": Fault("cube", "SYNC(MTE1_M);", "", "race", "First half", "of L0A"),
    "small sums without a barrier": Fault("cube", "PipeBarrier<PIPE_M>();", "", "race", "Second half", "PipeBarrier<PIPE_M>"),
    "overlapping copies": Fault("cube", "DataCopy(L1(2048)", "DataCopy(L1(2016)", "race", "Gm<half>(y)", "PipeBarrier<PIPE_MTE2>.*2016 to 2048"),
    "unit flags do not order stores": Fault("cube", "pass * 1024", "pass * 1000", "race", "Fixpipe(", "PipeBarrier<PIPE_FIX>.* of out"),
    "fixpipe without unit flags": Fault("cube", "drain.unitFlag = 3;", "", "race", "Fixpipe(", "of L0C"),
    "sums never handed over": Fault("cube", "product.unitFlag = 3,", "", "deadlock", "Fixpipe(", "unit flag"),
    "fractals never freed": Fault("cube", "drain.unitFlag = 3;", "drain.unitFlag = 2;", "deadlock", "First half", "unit flag"),
    "unit flag left set": Fault("cube", "Fixpipe(Gm", "if (!pass) Fixpipe(Gm", "flag", "Second half", "still set"),
    "unit flag 1": Fault("cube", "drain.unitFlag = 3;", "drain.unitFlag = 1;", "limit", "Fixpipe(", "0, 2 or 3"),
    "sums never zeroed": Fault("cube", "2, false, true", "2, false, false", "uninitialised", "Fixpipe(", "0 to 128 of out"),
    "a fractal never loaded": Fault("cube", "load(0, 4,", "load(0, 3,", "uninitialised", "Fixpipe(", "64 to 128 of out"),
    "past the end of L1": Fault("cube", "DataCopy(L1(),", "DataCopy(L1(523264),", "bounds", "Gm<half>(x)", "end of L1, at byte 524288"),
    "past the end of L0A": Fault("cube", "LoadData(L0A()", "LoadData(L0A(64000)", "bounds", "LoadData(L0A", "64000 to 66048 of L0A"),
    "past the smaller L0C": Fault("cube", "L0C()", "L0C(131072)", "bounds", "First half", "end of L0C", (A2,)),
    "past an input": Fault("cube", "Gm<half>(y)", "Gm<half>(y)[1]", "bounds", "Gm<half>(y)", "2 to 2050 of y"),
    "into an input": Fault("cube", "Gm(out)[pass * 1024], L0C(), drain", "Gm(x), L0C(), (drain.mSize = 1, drain)", "bounds", "Fixpipe(", "x, which is an input"),
    "L0 out of line": Fault("cube", "LoadData(L0B()", "LoadData(L0B(256)", "limit", "LoadData(L0B", "multiple of 512"),
    "L0C out of line": Fault("cube", "L0C()", "L0C(512)", "limit", "First half", "multiple of 1024"),
    "a stride that would wrap": Fault("cube", "DataCopy(L1(),", "tile.srcDValue = 65568; DataCopy(L1(),", "limit", "Gm<half>(x)", "srcDValue is 65568", (A2,)),
    "a count that would wrap": Fault("cube", "LoadData(L0A", "load.repeatTimes = 256; LoadData(L0A", "limit", "LoadData(L0A", "repeatTimes is 256"),
    "too many rows": Fault("cube", "tile(1, 32,", "tile(1, 16385,", "limit", "Gm<half>(x)", "nValue is 16385"),
    "too deep a product": Fault("cube", "product(32, 32, 32", "product(32, 32, 4096", "limit", "First half", "k is 4096"),
    "rows that overlap": Fault("cube", "drain(32, 32, 32, 32", "drain(32, 32, 32, 31", "limit", "Fixpipe(", "overlaps itself"),
    "a cast that is not named": Fault("cube", "Gm(out)", "Gm<half>(out)", "limit", "Fixpipe(", "float into half"),
    "channels split in rows": Fault("cube", "drain.unitFlag", "drain.isChannelSplit = true; drain.unitFlag", "limit", "Fixpipe(", "NZ layout"),
    "a quantising mode": Fault("cube", "drain.unitFlag", "drain.quantPre = QF322FP8_PRE; drain.unitFlag", "unsupported", "Fixpipe(", "quantising"),
    "a vector instruction on the cube": Fault("cube", "SYNC(MTE1_M);", "Abs(Ub(), Ub(), 8);", "unsupported", "Abs(", "no V pipe"),
    "an event of the other core": Fault("cube", "SYNC(MTE1_M);", "SYNC(MTE2_V);", "flag", "MTE2_V", "no event MTE2_V"),
    "a cross-core flag alone": Fault("cube", "SYNC(MTE1_M);", "CrossCoreSetFlag<0, PIPE_M>(0);", "flag", "CrossCore", "mixed kernel"),
    "bfloat16 into the bias table": Fault("cube", "SYNC(MTE1_M);", "DataCopy(Table(), L1<bfloat16_t>(), {1, 2, 0, 0});", "unsupported", "Table()", "bfloat16_t", (A2,)),
    "a buffer reused too soon": Fault("vector", "MTE3_MTE2", "MTE2_MTE3", "race", "DataCopy(Ub()", "vector 0, pipe MTE2.*of UB"),
    "no vector barrier": Fault("vector", "PipeBarrier<PIPE_V>();", "", "race", "Adds(", "PipeBarrier<PIPE_V>", (A2,)),
    "a scalar read too soon": Fault("vector", "SYNC(MTE2_V);", "SYNC(MTE2_V); Ub().GetValue(0);", "race", "GetValue", "pipe S"),
    "a wait that nothing sets": Fault("vector", "SET(MTE3_MTE2, 0);  // Free.", "", "deadlock", "WAIT(", "MTE3_MTE2 id 0"),
    "an endless loop": Fault("vector", "SYNC(MTE2_V);", "for (;;) DataCopy(Ub(), Gm(x), 0);", "deadlock", "for (;;)", "endless", (A2,)),
    "a flag set twice": Fault("vector", "WAIT(MTE3_MTE2, 0);\n      Data", "Data", "flag", "Free.", "set again"),
    "a flag left set": Fault("vector", "WAIT(MTE3_MTE2, 0);  // Drain.", "", "flag", "Free.", "still set"),
    "event id 8": Fault("vector", "SYNC(V_MTE3);", "SET(V_MTE3, 8);", "flag", "V_MTE3", "0 to 7"),
    "one element short": Fault("vector", "Ub(), 256);", "Ub(), 255);", "uninitialised", "Gm(out)", "1020 to 1024 of out"),
    "past its own tensor": Fault("vector", "Abs(Ub(1024)", "Abs(LocalTensor<float>(TPosition::VECCALC, 1024, 248)", "bounds", "Abs(", "its tensor"),
    "past the smaller UB": Fault("vector", "Ub(1024)", "Ub(196608)", "bounds", "Abs(", "end of UB", (A2,)),
    "a tensor without memory": Fault("vector", "Abs(Ub(1024)", "Abs(LocalTensor<float>()", "unsupported", "Abs(", "no memory"),
    "past the output": Fault("vector", "Gm(out)[pass * 256]", "Gm(out)[pass * 257]", "bounds", "Gm(out)", "1028 to 2052 of out"),
    "UB out of line": Fault("vector", "Ub(), 256);", "Ub(4), 248);", "limit", "Abs(", "multiple of 32"),
    "a partial overlap": Fault("vector", "Abs(Ub(1024)", "Abs(Ub(32)", "limit", "Abs(", "overlaps a source"),
    "bfloat16 arithmetic": Fault("vector", "Adds(Ub(1024), Ub(1024), 1.0f", "Adds(Ub<bfloat16_t>(), Ub<bfloat16_t>(), bfloat16_t(1)", "unsupported", "Adds(", "bfloat16_t", (A2,)),
    "an empty instruction": Fault("vector", "1.0f, 256", "1.0f, 0", "limit", "Adds(", "count is 0", (ASCEND_950,)),
    "a failed assertion": Fault("vector", "SYNC(MTE2_V);", "assert(pass == 1);", "limit", "assert", "pass == 1 is false"),
    "a signal on the wrong pipe": Fault("mixed", "<2, PIPE_FIX>", "<2, PIPE_M>", "race", "Own.", "cross-core flag.*of work.*Fixpipe on cube 0"),
    "a signal never sent": Fault("mixed", "CrossCoreSetFlag<2, PIPE_FIX>(0);", "", "deadlock", "CrossCoreWaitFlag<2>", "flag 0"),
    "a barrier that one core skips": Fault("mixed", "CrossCoreSetFlag<0,", "if (GetBlockIdx() != 5) CrossCoreSetFlag<0,", "deadlock", "CrossCoreWaitFlag<0>", "flag 1"),
    "a barrier over too few cores": Fault("mixed", "Flag<0", "Flag<1", "race", "", "cross-core flag.*of work"),
    "a barrier on the wrong pipe": Fault("mixed", "<0, PIPE_MTE3>", "<0, PIPE_MTE2>", "race", "Other's.", "cross-core flag"),
    "a signal never taken": Fault("mixed", "PIPE_FIX>(0);", "PIPE_FIX>(0); CrossCoreSetFlag<2, PIPE_FIX>(3);", "flag", "(3)", "flag 3 is still set"),
    "a counter past 15": Fault("mixed", "CrossCoreSetFlag<2,", "for (int i = 0; i < 16; ++i) CrossCoreSetFlag<2,", "flag", "i < 16", "only to 15"),
    "flag id 16": Fault("mixed", "PIPE_FIX>(0)", "PIPE_FIX>(16)", "flag", "(16)", "0 to 15"),
    "no sync address": Fault("mixed", "SetSyncBaseAddr(1);", "", "flag", "CrossCoreSetFlag<2", "SetSyncBaseAddr", (A2,)),
    "workspace never written": Fault("mixed", "FixpipeParamsV220(16, 16,", "FixpipeParamsV220(16, 15,", "uninitialised", "Gm(out)", "of out"),
    "past the workspace": Fault("mixed", "1024 + 128 * GetBlockIdx()", "1032 + 128 * GetBlockIdx()", "bounds", "1032", "of work"),
}
# fmt: on

BODIES = {
    "cube": {"cube": CUBE},
    "vector": {"vector": VECTOR},
    "mixed": {"cube": MIXED_CUBE, "vector": MIXED_VECTOR},
}
libraries = {cores: Library(cores) for cores in BODIES}


def variant(cores, old="", new=""):
    assert any(old in body for body in BODIES[cores].values())
    bodies = {side: body.replace(old, new) if old else body for side, body in BODIES[cores].items()}
    return libraries[cores].add(**bodies)


def run(kernel, chip=A2, blocks=None, **options):
    cores = kernel.library.cores
    if cores == "cube":
        x = integers(32, 32, dtype=torch.float16)
        return kernel(x, x + 1, torch.empty(2, 32, 32), chip=chip, **options)
    if cores == "vector":
        return kernel(
            integers(512), None, torch.empty(512), chip=chip, blocks=blocks or 1, **options
        )
    tensors = {"out": torch.empty(4, 256), "work": torch.empty(2048)}
    return kernel(**tensors, chip=chip, blocks=blocks or 4, **options)


right = {cores: variant(cores) for cores in BODIES}
broken = {name: variant(*fault[:3]) for name, fault in FAULTS.items()}
SWAPPED = torch.tensor([4.0, 3, 2, 1])[:, None].expand(4, 256)


@on_both_architectures
def test_right_kernels_have_no_finding(chip):
    assert run(right["cube"], chip).result.abs().sum() > 0
    assert torch.equal(run(right["vector"], chip).result, integers(512).abs() + 1)
    assert torch.equal(run(right["mixed"], chip).result, SWAPPED)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found(name):
    fault = FAULTS[name]
    for chip in fault.chips:
        finding = run(broken[name], chip).finding(fault.kind)
        assert fault.line in text_at(finding.source)
        assert re.search(fault.report, str(finding), re.DOTALL), finding


@pytest.mark.parametrize(
    "name", ["past the smaller L0C", "past the smaller UB", "no vector barrier", "no sync address"]
)
def test_ascend_950_allows_what_its_reference_does(name):
    assert not run(broken[name], ASCEND_950).run.findings


def test_a_finding_is_also_data():
    finding = run(broken["overlapping copies"]).finding("race")
    place = finding.core, finding.pipe, finding.memory, finding.start, finding.end
    assert place == ("cube 0", "MTE2", "L1", 2016, 2048)
    assert text_at(finding.earlier) == "DataCopy(L1(), Gm<half>(x), tile);"


def test_only_races_and_unknown_data_need_the_checks():
    for name, fault in FAULTS.items():
        if name != "an endless loop" and A2 in fault.chips:
            findings = run(broken[name], checks=False).run.findings
            needs_checks = fault.kind in ("race", "uninitialised") or name == "rows that overlap"
            assert (fault.kind in [finding.kind for finding in findings]) != needs_checks, name


def test_auto_sync_trusts_the_compiler_with_vector_barriers():
    assert not run(broken["no vector barrier"], auto_sync=True).run.findings


def test_cores_that_write_the_same_bytes_race():
    finding = run(right["vector"], blocks=2).finding("race")
    assert (finding.core, finding.memory) == ("vector 1", "out")


def test_a_barrier_over_more_blocks_than_cores_is_a_deadlock():
    outcome = right["mixed"](out=torch.empty(8192), work=torch.empty(8192), blocks=25)
    assert "only 24 at once" in outcome.finding("deadlock").message


def test_bytes_of_an_output_that_nothing_writes_are_found():
    finding = right["vector"](integers(512), None, torch.empty(520)).finding("uninitialised")
    assert (finding.source, finding.memory, finding.start, finding.end) == (None, "out", 2048, 2080)


def test_a_write_between_an_outputs_rows_is_found():
    out = torch.empty(2, 256).npu()[:, :255]
    finding = right["vector"](integers(512), None, out).finding("bounds")
    assert "between the rows" in finding.message


# These are other right ways to order the same accesses.
large_sums = variant("cube", CUBE, """
    Fill(L1(), {1, 256, 0, half(1)});
    PipeBarrier<PIPE_ALL>();
    LoadData(L0A(), L1(), LoadData2DParams(0, 5, 1, 0, 0, false, 0));
    LoadData(L0B(), L1(), LoadData2DParams(0, 2, 1, 0, 0, false, 0));
    SYNC(MTE1_M);
    for (bool first : {true, false}) Mmad(L0C(), L0A(), L0B(), MmadParams(80, 32, 16, 0, false, first));
    SYNC(M_FIX);
    Fixpipe(Gm(out), L0C(), FixpipeParamsV220(32, 64, 80, 32, false));""")  # fmt: skip
# As with one L1 stage: the next copy is queued before the flag that it waits for is set.
waits_first = variant("cube", "SYNC(MTE1_M);", """
    WAIT(MTE1_MTE2, 0);
    DataCopy(L1(), Gm<half>(y), tile);
    SET(MTE2_MTE1, 1);
    PipeBarrier<PIPE_MTE1>();
    LoadData(L0A(), L1(), load);
    if (!arg[0]) SET(MTE1_MTE2, 0);
    WAIT(MTE2_MTE1, 1);
    SYNC(MTE1_M);""")  # fmt: skip
vectors_sync = variant("mixed", BARRIER, "SyncAll();")
all_sync = libraries["mixed"].add(
    cube=MIXED_CUBE.replace("CrossCoreSetFlag<2, PIPE_FIX>(0);", "SyncAll<false>();"),
    vector="""
    SetSyncBaseAddr(1);
    SyncAll<false>();
    DataCopy(Ub(), Gm(work)[128 * (7 - GetBlockIdx())], 128);
    SYNC(MTE2_MTE3);
    DataCopy(Gm(out)[128 * GetBlockIdx()], Ub(), 128);""",
)
through_ub = libraries["mixed"].add(
    cube=MIXED_CUBE.partition("Fixpipe(")[0]
    + """
#if __NPU_ARCH__ == 3510
    FixpipeParamsArch3510<> drain(16, 16, 16, 16);
    drain.dualDstCtl = 1;
    Fixpipe(Ub(), L0C(), drain);
    CrossCoreSetFlag<4, PIPE_FIX>(0);
    CrossCoreSetFlag<4, PIPE_FIX>(16);
#endif""",
    vector="""
    arg[0] ? CrossCoreWaitFlag<4, PIPE_V>(0) : CrossCoreWaitFlag<4, PIPE_MTE3>(0);
    DataCopy(Gm(out)[128 * (7 - GetBlockIdx())], Ub(), 128);""",
)


@on_both_architectures
def test_large_sums_need_no_barrier(chip):
    assert torch.equal(run(large_sums, chip).result, torch.full((2, 32, 32), 32.0))


@on_both_architectures
@pytest.mark.parametrize("kernel", [vectors_sync, all_sync], ids=["vectors", "all"])
def test_sync_all_orders_blocks(chip, kernel):
    assert torch.equal(run(kernel, chip).result, SWAPPED)


@on_both_architectures
def test_a_copy_may_wait_for_a_flag_that_is_set_later(chip):
    assert torch.equal(run(waits_first, chip).result, run(right["cube"], chip).result)
    finding = run(waits_first, chip, args=[1]).finding("deadlock")
    assert text_at(finding.source) == "WAIT(MTE1_MTE2, 0);"


def test_on_ascend_950_a_wait_holds_back_only_its_own_pipe():
    assert torch.equal(run(through_ub, ASCEND_950).result, SWAPPED)
    assert run(through_ub, ASCEND_950, args=[1]).finding("race").memory == "UB"
