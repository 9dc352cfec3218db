"""`load_kernel`, and `new --vector`, `check` and `trace` on a script."""

import ctypes
import json
import re

import pytest
import torch
from typer.testing import CliRunner

from torch_npu_inductor import Error, load_kernel
from torch_npu_inductor.cli import app
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.simulator import ascendc
from torch_npu_inductor.workbench import BadArgument, BadKernel

SOURCE = """\
#include "kernel_operator.h"
#include "tiling.h"  // 切分. A comment may name __global__ void other(int), or <<<1>>>().
using namespace AscendC;

template <class T>
__global__ __aicore__ void fill(const __gm__ T* x, GM_ADDR y, Tiling tiling, half step, int8_t tiny,
                                bool shows) {
  GlobalTensor<T> from, to;
  from.SetGlobalBuffer(const_cast<__gm__ T*>(x));
  to.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(y));
  LocalMemAllocator<> memory;
  LocalTensor<T> tile = memory.Alloc<T>(tiling.length);
  DataCopy(tile, from, tiling.length);
  PipeBarrier<PIPE_ALL>();
  Adds(tile, tile, T(step) * T(GetBlockIdx()), tiling.length);
  Adds(tile, tile, T(tiny + tiling.shift), tiling.length);
  PipeBarrier<PIPE_ALL>();
  DataCopy(to[tiling.length * GetBlockIdx()], tile, tiling.length);
  SyncAll();
  if (shows && GetBlockIdx() == 0) printf("step %.2f\\n", step), DumpTensor(tile, 7, 2);
}

void launch(float* x, uint8_t* y, void* stream) {
  fill<float><<<2, nullptr, stream>>>(x, y, Tiling{}, half(1), int8_t{0}, false);
}
"""
MIXED = """
__global__ __mix__(1, 1) void count(__gm__ int32_t* out) {
  if ASCEND_IS_AIC {
    AscendC::CrossCoreSetFlag<2, PIPE_FIX>(0);
  } else {
    AscendC::CrossCoreWaitFlag(0);
    AscendC::WriteGmByPassDCache<int32_t>(out + AscendC::GetBlockIdx(), AscendC::GetTaskRatio());
  }
}
"""


class Tiling(ctypes.Structure):
    _fields_ = (("length", ctypes.c_int32), ("shift", ctypes.c_int64))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp('a "quoted" name')
    (folder / "tiling.h").write_text("struct Tiling { int32_t length; int64_t shift; };\n")
    (folder / "fill.asc").write_text(SOURCE)
    return folder / "fill.asc"


@pytest.fixture(scope="module")
def fill(path):
    return load_kernel(path, "fill<float>")


def arguments(device="npu", **changes):
    x, y = torch.arange(8.0, device=device), torch.zeros(3, 8, device=device)
    given = {"x": x, "y": y, "tiling": Tiling(8, 100), "step": 0.5, "tiny": -3, "shows": False}
    return list((given | changes).values())


EXPECTED = torch.arange(8.0) + 97 + torch.tensor([[0], [0.5], [1]])


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_tensors_numbers_and_structures_arrive(fill, device):
    given = arguments(device)
    fill[3](*given)
    assert torch.equal(given[1].cpu(), EXPECTED)
    assert torch.npu.current_device() == 0


def test_it_runs_on_the_current_stream_and_in_a_graph(fill):
    given, graph = arguments(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        fill[3](*given)
    assert not given[1].any()
    given[0] += 1
    graph.replay()
    assert torch.equal(given[1].cpu(), EXPECTED + 1)


def test_a_kernel_prints(fill, capfd):
    fill[3](*arguments(shows=True))
    torch.npu.synchronize()
    assert capfd.readouterr().out == "step 0.50\nDumpTensor 7: block 0, float in UB: 97 98\n"


def findings_of(kernel, blocks):
    with ascendc.simulate(checks=True, collect=True) as runs:
        kernel[blocks](*arguments())
    return runs[0].findings


def test_a_tensor_is_the_bound_and_the_finding_names_the_users_line(fill, path):
    finding = findings_of(fill, 4)[0]
    assert (finding.kind, finding.memory, finding.source) == ("bounds", "y", (str(path), 18))


def test_sync_all_takes_every_vector_core(fill):
    given = arguments(y=torch.zeros(48, 8, device="npu"))
    fill[48](*given)
    assert given[1][:, 0].tolist() == [97 + block / 2 for block in range(48)]


def test_without_auto_sync_the_barriers_are_the_kernels_to_place(path):
    (finding,) = findings_of(load_kernel(path, "fill<float>", auto_sync=False), 3)
    assert (finding.kind, finding.source.line) == ("race", 16)


def test_a_mixed_kernel_has_the_cores_that_it_declares(tmp_path):
    (tmp_path / "count.cpp").write_text(MIXED)
    with pytest.raises(BadKernel, match="Pass cores='mixed'"):
        load_kernel(tmp_path / "count.cpp", "count")
    out = torch.zeros(6, dtype=torch.int32, device="npu")
    load_kernel(tmp_path / "count.cpp", "count", "mixed")[3](out)
    assert out.tolist() == [1, 1, 1, 0, 0, 0]


BAD_CALLS = {
    "takes 6 arguments, but was given 5": lambda: arguments()[:5],
    "x as: tensor of float32. It was given a tensor on cpu": lambda: arguments(x=torch.ones(8)),
    "a tensor of torch.float16": lambda: arguments(x=torch.ones(8).half().npu()),
    "on npu:0 and npu:1": lambda: arguments(x=torch.ones(8, device="npu:1")),
    "y as: tensor. It was given a value of type int": lambda: arguments(y=4096),
    "from -128 to 127": lambda: arguments(tiny=128),
    "tiny as: int8. It was given a value of type float": lambda: arguments(tiny=1.0),
    "step as: float16. It was given 100000.0": lambda: arguments(step=1e5),
    "a value of type Tensor": lambda: arguments(step=torch.ones(()).npu()),
    "structure of 16 bytes. It was given 12 bytes": lambda: arguments(tiling=bytes(12)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_wrong_arguments_launch_nothing(fill, message):
    given = BAD_CALLS[message]()
    with ascendc.simulate() as runs, pytest.raises(Error, match=re.escape(message)):
        fill[3](*given)
    assert runs == []


@pytest.mark.parametrize("blocks", [0, 65536, 2.0, (2,)])
def test_blocks_are_one_positive_integer(fill, blocks):
    with pytest.raises(BadArgument, match="from 1 to 65535"):
        fill[blocks]


@pytest.mark.parametrize(
    ("name", "message"),
    [("other", "Its kernels are: fill"), ("fill", "is a template"), ("fill<>(); //", "such as")],
)
def test_a_wrong_name_is_refused_before_any_build(path, name, message):
    with pytest.raises(BadKernel, match=message):
        load_kernel(path, name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_file_saved_on_windows_is_the_same_kernel(path, fill, encoding):
    try:
        path.write_bytes(SOURCE.replace("\n", "\r\n").encode(encoding))
        given = arguments()
        load_kernel(path, "fill<float>")[3](*given)
    finally:
        path.write_text(SOURCE)
    assert torch.equal(given[1].cpu(), EXPECTED)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('\n#include "lib/matmul_intf.h"\n', "has no header lib/matmul_intf.h"),
        ("AscendC::Matmul<float> product;", "has no AscendC::Matmul."),
        ("AscendC::Reg::RegTensor<float> value;", "has no AscendC::Reg."),
        ("using namespace AscendC; Adde(t, t, t, 8);", "nothing declares Adde"),
        ("t.GetShapeInfo();", "has no AscendC::LocalTensor<float>::GetShapeInfo."),
        ("AscendC::Exp(t, t, t, 8);", "has no Exp"),
    ],
)
def test_what_the_simulator_lacks_is_one_line_of_ours(tmp_path, line, message):
    text = f"__global__ void lacks() {{\n  AscendC::LocalTensor<float> t;\n  {line}\n}}\n"
    (tmp_path / "lacks.cpp").write_text(text)
    with pytest.raises(CompileError) as raised:
        load_kernel(tmp_path / "lacks.cpp", "lacks")
    assert re.search(rf"lacks.cpp:[34]: error: .*{re.escape(message)}", str(raised.value))
    assert "did you mean" not in raised.value.output


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


# As the first release's manual launched it.
UNTUNED = """
import torch
from torch_npu_inductor import load_kernel
x, weight, y = (torch.ones(shape).half().npu() for shape in ((256, 64), 64, (256, 64)))
load_kernel("norm/kernel.cpp", "rms_norm")[48](x, weight, y.zero_(), 256, 64, 1e-6)
assert y.cpu().eq(1).all()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "check norm/run.py" in command("new", "--vector", "norm").stdout
    return tmp_path / "norm/run.py"


def test_a_new_rms_norm_agrees_with_torch_and_has_a_timeline(script):
    checked = command("check", script)
    assert (checked.exit_code, checked.stdout.count("agrees with torch")) == (0, 2)
    assert re.search(r"of rms_norm<\d>, .* of rms_norm_backward<\d>; no findings", checked.stdout)
    script.write_text(UNTUNED)
    traced = json.loads(command("trace", script, "--json").stdout)
    assert {load["pipe"] for load in traced["pipes"]} >= {"vector MTE2", "vector V", "vector MTE3"}
    assert "kernel.cpp:" in script.parent.with_name("trace.json").read_text()


def test_check_names_the_line_though_the_script_then_fails(script):
    kernel = script.with_name("kernel.cpp")
    kernel.write_text(kernel.read_text().replace("out_.FreeTensor(result);", ""))
    script.write_text(UNTUNED)
    checked = command("check", script, "--json")
    result = json.loads(checked.stdout)
    finding = result["findings"][0]
    assert (checked.exit_code, finding["kind"], finding["file"]) == (1, "queue", str(kernel))
    assert "out_.template AllocTensor" in kernel.read_text().splitlines()[finding["line"] - 1]
    assert "AssertionError" in result["error"]


FOR_NO_CARD = """\
#include "kernel_operator.h"
#include <algorithm>
inline float Twice(float x) { return x + x; }
__global__ __aicore__ void sloppy(__gm__ float* y, uint32_t n, float x) {
  const float allowed = half(0.5) + sqrt(x) + [](float x) __aicore__ { return x; }(2u);
  if (x < 0) printf("%f", x);
  float sum = x * 0.1;
  sum += n;
  *y = sum + allowed;
}
__aicore__ void Others(__gm__ float* y) {
  *y = Twice(*y);
  float* plain = y;
}
void launch(float* y, void* stream) { sloppy<<<1, 64, stream>>>(y, 1u, 1.0f); }
"""
WITH_A_WRONG_CONFIG = """
import torch
from torch_npu_inductor import autotune, load_kernel
x = torch.ones(16).npu()
load_kernel("sloppy.cpp", "sloppy")
autotune({path!r}, "copy", [dict(blocks=1), dict(blocks=2)], [], outputs="y")(x, x.clone())
"""


def test_check_names_what_a_card_would_not_compile_and_rejected_configs(script, kernels):
    (source := script.parent.with_name("sloppy.cpp")).write_text(FOR_NO_CARD)
    script.write_text(WITH_A_WRONG_CONFIG.format(path=str(kernels)))
    checked = command("check", script, "--json")
    *refused, config = json.loads(checked.stdout)["findings"]
    assert {(each["kind"], each["file"]) for each in refused} == {("compiler", str(source))}
    expected = {7: "a double", 8: "float and unsigned", 12: "call to host function", 13: "__gm__"}
    assert {each["line"] for each in refused} == set(expected)
    assert all(expected[each["line"]] in each["report"] for each in refused)
    assert (checked.exit_code, config["kind"], config["kernel"]) == (1, "config", "copy[1]")


def test_a_script_that_launches_nothing_does_not_pass(tmp_path):
    (tmp_path / "idle.py").write_text("")
    with pytest.raises(Error, match="launched no Ascend C kernel"):
        command("check", tmp_path / "idle.py")
