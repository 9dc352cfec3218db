"""`autotune`, and a user's kernel as an operator. They share a worker, builds and Inductor."""

import ctypes
import json
import re
import struct

import pytest
import torch
from kernel_harness import in_fractals
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from typer.testing import CliRunner

from torch_npu_inductor import autotune, load_kernel, report, settings
from torch_npu_inductor.cli import app
from torch_npu_inductor.device.formats import in_plain_format
from torch_npu_inductor.runtime.build_failures import KernelWarning
from torch_npu_inductor.tuning.tuner import NotTuned
from torch_npu_inductor.workbench import BadArgument, BadKernel, NoConfig, NoDerivative
from torch_npu_inductor.workbench.tuned import checks, copies, winners

N, NO_SHIFT = 512, bytes(4)
SLOW, FAST = {"blocks": 1, "FLAW": "kNone"}, {"blocks": 8, "FLAW": "kNone"}
WRONG = {"blocks": 8, "FLAW": "kHalf"}
pytestmark = pytest.mark.filterwarnings("ignore:.*is rejected for")


@pytest.fixture(autouse=True)
def from_the_start():
    """Settings are changed without `enable()`, since `disable()` would stop the worker."""
    torch._dynamo.reset()
    with config.patch(autotune_local_cache=False):
        yield
    settings.use(None)


def reference(x, y, n, scale, shift):
    y[:n] += scale * x[:n] + struct.unpack("f", shift)[0]


def tuned(kernels, *configs, key="n", **options):
    return autotune(kernels, "add<{FLAW}>", configs, key, **{"reference": reference} | options)


def operands(n=N):
    return torch.arange(1.0, n + 1, device="npu"), torch.ones(n, device="npu")


def added_once(kernel, n=N):
    """The call's entry in the report, if it made one."""
    (x, y), before = operands(n), len(report())
    kernel(x, y, n, 2.0, NO_SHIFT)
    assert torch.equal(y.cpu(), 1 + 2 * x.cpu())
    return next(iter(report()[before:]), None)


def rejections(result):
    return {each.kernel: each.rejected for each in result.candidates if each.rejected}


@pytest.mark.parametrize("check", [reference, None], ids=["reference", "first config"])
def test_the_fastest_right_config_wins_and_adds_once(kernels, check):
    kernel = tuned(kernels, SLOW, WRONG, FAST, reference=check)
    with pytest.warns(KernelWarning, match=r"add<kHalf>\[8\] is rejected"):
        result = added_once(kernel)
    assert (result.kernel, result.backend, result.source) == (
        "add<kNone>[8]",
        "ascendc",
        "measured",
    )
    assert f"in {N // 2} of {N} elements" in rejections(result)["add<kHalf>[8]"]
    assert added_once(kernel) is None


def test_the_wrong_config_is_the_fastest(kernels):
    assert tuned(kernels, FAST, WRONG, scratch="y")(*operands(), N, 2.0, NO_SHIFT) is None
    assert report()[-1].kernel == "add<kHalf>[8]"


@pytest.mark.simulator
def test_configs_that_do_not_fit_race_crash_or_hang_are_rejected_by_name(kernels):
    flawed = [{"blocks": 1, "FLAW": flaw} for flaw in ("kTooLarge", "kRace", "kCrash", "kHang")]
    with config.patch(max_autotune_subproc_result_timeout_seconds=4):
        result = added_once(tuned(kernels, *flawed, SLOW))
    expected = "the tile does not fit", r"race: .*kernels.cpp:22", "SIGSEGV", "not finish in 4 s"
    for each, reason in zip(flawed, expected, strict=True):
        assert re.search(reason, rejections(result)[f"add<{each['FLAW']}>[1]"])
    assert result.kernel == "add<kNone>[1]"


def test_nothing_runs_if_every_config_is_wrong(kernels):
    x, y = operands()
    with pytest.raises(NoConfig, match=r"add<kHalf>\[8\]: wrong result: y differs"):
        tuned(kernels, WRONG)(x, y, N, 2.0, NO_SHIFT)
    with pytest.raises(BadKernel, match="wrote to none of its arguments"):
        tuned(kernels, FAST, reference=lambda x, y, *_: y + x)(x, y, N, 1.0, NO_SHIFT)
    assert y._version == 0 and y.cpu().eq(1).all()


def test_a_gap_is_found_though_the_output_held_the_answer(kernels):
    x = torch.tensor([torch.nan, *range(15)], device="npu")
    autotune(kernels, "copy", [{"blocks": 1}, {"blocks": 2}], [], outputs="y")(x, x.clone())
    assert report()[-1].kernel == "copy[2]"
    assert "left 8 of the 16 elements of y unwritten" in rejections(report()[-1])["copy[1]"]


def test_an_output_that_is_also_the_input_is_not_poisoned(kernels):
    seen, x = [], operands(16)[0]
    check = {"outputs": "y", "reference": lambda x, y: seen.append((x.data_ptr(), y.data_ptr(), y))}
    autotune(kernels, "copy", [{"blocks": 2}], [], **check)(x, x)
    [(read, written, values)] = seen
    assert read == written != x.data_ptr() and torch.equal(values.cpu(), x.cpu())


def test_copies_keep_strides_and_formats_and_show_stray_writes(kernels):
    signature = load_kernel(kernels, "copy", strided=["x", "y"], fractal_nz="x")._signature
    plain = torch.arange(512.0, device="npu").view(16, 32)
    layout, before = copies.downloaded(signature, [in_fractals(plain).T, plain[1:, ::2]], [])
    on_device = copies.Copies(layout, before, plain.device)
    x, y = on_device.arguments
    assert torch.equal(in_plain_format(x).cpu(), plain.T.cpu()) and x is not in_plain_format(x)
    assert torch.equal(y.cpu(), plain[1:, ::2].cpu()) and y.stride() == (32, 2)
    y.zero_()
    assert checks.stray_write(layout, before, on_device.download()) is None
    y.as_strided((1,), (1,), y.storage_offset() + 1).zero_()
    assert checks.stray_write(layout, before, on_device.download()) == "it wrote outside y"
    changed = [region.clone() for region in before]
    layout.places[0].values_in(changed)[3, 3] = -1
    on_device.upload(changed)
    assert "it wrote to x" in checks.stray_write(layout, before, on_device.download())


@pytest.mark.parametrize(
    "expected, got, options, passes",
    [
        ([1.0, 1e-9, -1e30], [1.00001, 1e-5, -1e30], {}, True),
        ([1.0, 2.0, -1e30], [1.01, 2.0, -1e30], {}, False),
        ([1.0], [1.01], {"rtol": 0.01}, True),
        ([1e-7], [2e-7], {}, False),
        ([1e-7], [2e-7], {"atol": 1e-6}, True),
        ([1.0], [torch.nan], {}, False),
        ([torch.inf], [torch.nan], {}, True),
        ([2**60], [2**60 + 1], {"rtol": 0.1}, False),
        ([5], [6], {"atol": 1}, True),
    ],
)
def test_the_tolerance_follows_the_values(expected, got, options, passes):
    difference = checks.Tolerance(**options).difference(torch.tensor(got), torch.tensor(expected))
    assert (difference is None) == passes


def test_shapes_and_the_key_make_a_problem_up_to_a_limit(kernels, monkeypatch):
    monkeypatch.setattr(winners, "MOST_PROBLEMS", 2)
    kernel, before = tuned(kernels, WRONG, SLOW), len(report())
    for scale in 1.0, 3.0:
        kernel(*operands(), N, scale, NO_SHIFT)
    kernel(*operands(), 16, 1.0, NO_SHIFT)
    assert [each.arguments for each in report()[before:]] == ["512, n=512", "512, n=16"]
    past = added_once(kernel, 32)
    assert (past.kernel, past.source) == ("add<kNone>[1]", "untuned")
    assert "keep changing" in past.reason and added_once(kernel, 64) is None


def test_a_tuning_file_serves_every_mode(kernels, tmp_path):
    file, kernel = tmp_path / "tuning.json", tuned(kernels, SLOW, WRONG, FAST)

    def run(mode, kernel=kernel, n=N):
        settings.use(settings.Settings(mode=mode, tuning_file=file))
        result = added_once(kernel, n)
        return result.kernel, result.source

    for mode in "record", "replay", "predict":
        assert run(mode) == ("add<kNone>[1]", "untuned")
    with pytest.raises(NotTuned, match=r"No winner for add<\{FLAW\}>\(float32\[512\].*MODE=tune"):
        run("strict")
    assert run("tune") == ("add<kNone>[8]", "measured")
    assert run("strict") == run("tune") == ("add<kNone>[8]", "cached")
    edited = tuned(kernels, SLOW, FAST)
    assert run("strict", edited) == ("add<kNone>[8]", "cached")
    assert run("tune", edited) == ("add<kNone>[8]", "measured")

    merged = CliRunner().invoke(app, ["merge", str(file), "-o", str(tmp_path / "all"), "--json"])
    assert json.loads(merged.stdout) == {"tuned": 1, "platforms": 1, "untuned": 0}
    assert "only its own program" in str(CliRunner().invoke(app, ["tune", str(file)]).exception)

    file.write_text(
        file.read_text().replace('"kernel": "add<kNone>[8]', '"kernel": "add<kHalf>[8]')
    )
    with pytest.warns(UserWarning, match="no longer passes: wrong result"):
        assert run("replay", tuned(kernels, WRONG, SLOW)) == ("add<kNone>[1]", "untuned")
    file.write_text('{"torch_npu_inductor_tuning_format": 2, "recorded": [], "tuned": []}')
    assert run("strict") == ("add<kNone>[1]", "untuned")


def test_nothing_is_raced_in_a_capture_or_where_bits_must_repeat(kernels):
    kernel, (x, y), graph = tuned(kernels, SLOW, FAST), operands(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        kernel(x, y, N, 2.0, NO_SHIFT)
    graph.replay()
    assert torch.equal(y.cpu(), 1 + 2 * x.cpu()) and "captured" in report()[-1].reason
    assert added_once(kernel).source == "measured"
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in added_once(kernel).reason
    finally:
        torch.use_deterministic_algorithms(False)
    settings.use(settings.Settings(batch_invariant=True))
    assert "batch invariance" in added_once(kernel).reason


@pytest.mark.parametrize(
    "configs, options, message",
    [
        ([], {}, "one or more dicts"),
        ([{"FLAW": "kNone"}], {}, "these keys: blocks, FLAW"),
        ([FAST | {"TILE": 8}], {}, "these keys"),
        ([FAST | {"blocks": 0}], {}, "from 1 to 65535"),
        ([FAST | {"FLAW": 0.5}], {}, "must be an int"),
        ([FAST, FAST | {"FLAW": "0>(); //"}], {}, "Give one such as"),
        ([FAST] * 1025, {}, "over 1024 configs"),
        ([FAST], {"key": "x"}, r"no scalar of .*\['n', 'scale', 'shift'\]"),
        ([FAST], {"outputs": "x"}, "no written tensor"),
        ([FAST], {"reference": 1}, "Give a function"),
        ([FAST], {"atol": -1}, "0 or more"),
    ],
)
def test_bad_options_are_explained(kernels, configs, options, message):
    with pytest.raises((BadKernel, BadArgument), match=message):
        tuned(kernels, *configs, **options)


def test_a_compiled_graph_tunes_and_adds_once_and_is_cached_and_captured(kernels):
    kernel = tuned(kernels, SLOW, WRONG, FAST)

    def step(x, total):
        kernel(x + 1, total[N:], N, 2.0, NO_SHIFT)
        return total * 2

    x, total = operands()[0], torch.zeros(2 * N, device="npu")
    for calls in range(1, 5):
        if calls <= 2:
            torch._dynamo.reset()
            hits = counters["inductor"]["fxgraph_cache_hit"]
            compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
            torch._dynamo.mark_static_address(total)
        result = compiled(x, total)
        expected = torch.cat([torch.zeros(N), 2 * calls * (x.cpu() + 1)])
        assert torch.equal(total.cpu(), expected) and torch.equal(result.cpu(), 2 * expected)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert report()[-1].kernel == "add<kNone>[8]"


def test_one_graph_serves_every_size_and_launches_without_the_dispatcher(kernels):
    kernel, shift = load_kernel(kernels, "add<kNone>"), struct.pack("f", 0.5)

    def step(x, y):
        kernel[x.numel() // 64](x, y, x.numel(), x.numel() // 8, shift)

    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    [code] = run_and_get_code(compiled, *operands())[1]
    assert re.search(r"torch\.ops\.ascend_c\.add_\w+\.launch\(", code)
    for n in 256, 1024:
        x, y = operands(n)
        compiled(x, y)
        assert torch.equal(y.cpu(), 1.5 + x.cpu() * n / 8) and y._version
    assert backend.frame_count <= 2  # run_and_get_code has reset Dynamo.


def test_a_float_that_changes_is_never_taken_from_an_earlier_graph(kernels):
    kernel = load_kernel(kernels, "add<kNone>")
    compiled = torch.compile(lambda x, y, by: kernel[1](x * by, y, 8, by, NO_SHIFT), fullgraph=True)
    for scale in 2.0, 3.0, 4.0:
        x, y = operands(8)
        compiled(x, y, scale)
        assert torch.equal(y.cpu(), 1 + scale * scale * x.cpu())


class Shift(ctypes.Structure):
    _fields_ = (("by", ctypes.c_float),)


def test_a_structure_that_changes_is_read_at_each_call(kernels):
    kernel, shift = load_kernel(kernels, "add<kNone>"), Shift()

    def step(x, y):
        kernel[1](x, y, 8, 0.0, shift)

    for run in step, torch.compile(step, backend="aot_eager"):
        for shift.by in 1, 2, 3:
            run(*(given := operands(8)))
            assert given[1].tolist() == [1 + shift.by] * 8


def test_tracers_see_the_operator_and_its_writes(kernels):
    copy = load_kernel(kernels, "copy")[2]

    class Copy(torch.nn.Module):
        def forward(self, x):
            copy(x, y := torch.empty_like(x))
            return y

    x = operands(16)[0]
    Copy()(x)  # A known signature must not pass them by.
    for traced in make_fx(Copy())(x), torch.export.export(Copy(), (x,)).module():
        [node] = [each for each in traced.graph.nodes if "ascend_c" in str(each.target)]
        assert [each.is_write for each in node.target._schema.arguments] == [False, False, True]
        assert torch.equal(traced(x + 1).cpu(), x.cpu() + 1)


def test_a_compiled_backward_raises_only_if_a_gradient_reaches_a_write(kernels):
    copy = load_kernel(kernels, "copy")[2]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def both(x):
        copy(x, y := torch.empty_like(x))
        return x * 3, y

    x = operands(16)[0].requires_grad_()
    both(x)[0].sum().backward()
    assert x.grad.tolist() == [3] * 16
    with pytest.raises(NoDerivative, match=r"copy wrote to y.*autograd\.Function"):
        both(x)[1].sum().backward()
