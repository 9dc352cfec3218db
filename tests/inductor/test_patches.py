import functools

import pytest
import torch
from compiling import compile_and_check, run_python, seeded
from torch._inductor import autotune_process, config, lowering
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import run_and_get_code

import torch_npu_inductor
from torch_npu_inductor import NPUDeviceBenchmarkMixin, installation, patches, settings
from torch_npu_inductor.patches.patch import PatchMismatch, _read

REQUESTS = [
    getattr(autotune_process, f"{kind}GPUBenchmarkRequest")
    for kind in ("ExternKernel", "Subgraph", "Triton")
]


def assert_requests_use_our_mixin():
    for request in REQUESTS:
        assert request.do_bench is NPUDeviceBenchmarkMixin.do_bench
        assert not issubclass(request, autotune_process.GPUDeviceBenchmarkMixin)
    table = getattr(autotune_process, "_visible_device_env_var_maps", {})
    assert table.get("npu", autotune_process.CUDA_VISIBLE_DEVICES) == "ASCEND_RT_VISIBLE_DEVICES"


def test_disable_undoes_every_patch_however_often_enable_was_called():
    torch_npu_inductor.disable()
    declared = patches.declared()  # A library's patch is listed only until it is applied.

    def targets():
        return [_read(patch.owner(), patch.name) for patch in declared]

    before = targets()
    for _ in range(2):
        torch_npu_inductor.enable()
    assert_requests_use_our_mixin()
    assert all(old is not new for old, new in zip(before, targets(), strict=True))
    for _ in range(2):
        torch_npu_inductor.disable()
    assert all(old is new for old, new in zip(before, targets(), strict=True))


@pytest.mark.long
def test_patches_hold_after_torch_npu_reloads_its_backend():
    script = """
        import torch, torch_npu_inductor
        from torch._inductor import autotune_process
        from compiling import compile_and_check, seeded

        request = autotune_process.ExternKernelGPUBenchmarkRequest
        torch_npu_inductor.enable(max_candidates=1)
        import torch_npu._inductor as backend
        for _ in range(2):
            assert issubclass(request, torch_npu_inductor.NPUDeviceBenchmarkMixin)
            compile_and_check(torch.mm, seeded(24, 32), seeded(32, 16)).assert_ran_catlass()
            # torch_npu trips over its own entry on a second load.
            for overload in torch.ops.aten.erfc.op_overloads():
                torch._inductor.decomposition.decompositions.pop(overload, None)
            backend._load_backend()

        torch_npu_inductor.disable()
        assert issubclass(request, backend.autotune_process.NPUDeviceBenchmarkMixin)
        assert autotune_process.CUDA_VISIBLE_DEVICES == "ASCEND_RT_VISIBLE_DEVICES"
    """
    run_python(script)


def test_enable_and_disable_reach_a_function_that_is_compiled_already():
    a, b = seeded(24, 32), seeded(32, 16)
    options = {"max_autotune": True}
    torch_npu_inductor.disable()
    run = compile_and_check(torch.mm, a, b, options=options)
    assert run.results == []

    torch_npu_inductor.enable(max_candidates=1)
    _, (code,) = run_and_get_code(run.function, a.to("npu"), b.to("npu"))
    assert "npu_inductor" in code
    assert [c.backend for c in torch_npu_inductor.report()[-1].candidates] == ["aten", "catlass"]

    torch_npu_inductor.disable()
    _, (code,) = run_and_get_code(run.function, a.to("npu"), b.to("npu"))
    assert "npu_inductor" not in code


@pytest.mark.thorough
@pytest.mark.skipif(
    installation.release("torch-npu") == "2.14", reason="its backend fails on a CPU's mm without us"
)
def test_cpu_graphs_have_the_same_code_with_and_without_enable():
    def model(x, w, bias):
        return torch.addmm(bias, x, w).relu(), x[:1] @ w, torch.bmm(x[None], w[None])

    def code():
        torch._dynamo.reset()
        options = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN"}
        inputs = (seeded(*shape, dtype=torch.float32) for shape in ((8, 32), (32, 32), (32,)))
        with config.patch(fx_graph_cache=False):
            _, (text,) = run_and_get_code(torch.compile(model, options=options), *inputs)
        return text.split("\n", 1)[1]  # The first line counts this process's graphs.

    reported = len(torch_npu_inductor.report())
    enabled = code()
    torch_npu_inductor.disable()
    assert enabled == code()
    assert "extern_kernels.addmm" in enabled
    assert len(torch_npu_inductor.report()) == reported


@pytest.mark.thorough
def test_importing_and_enabling_initialise_no_device_so_a_fork_can_use_one():
    script = """
        import os, torch_npu_inductor.simulator.control
        torch_npu_inductor.enable()
        import torch
        assert not torch.npu.is_initialized()
        if os.fork() == 0:
            os._exit(int(torch.ones(7, device="npu").sum()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script).stdout.strip() == "7"


@pytest.mark.thorough
def test_the_environment_variable_enables_an_unchanged_script():
    script = """
        from torch_npu_inductor.device import DeviceManager  # Which is the first to need torch.
        import torch
        from compiling import compile_and_check, seeded
        run = compile_and_check(torch.mm, seeded(24, 32), seeded(32, 16), options=None)
        run.assert_ran_catlass()
    """
    run_python(
        script,
        NPU_INDUCTOR_ENABLE=1,
        TORCHINDUCTOR_MAX_AUTOTUNE=1,
        TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS="Catlass",
    )


@pytest.mark.thorough
def test_what_torch_npu_leaves_undecomposed_compiles_where_the_variable_ci_is_set():
    # In a new process, because Inductor checks an operator only the first time that it falls back.
    script = """
        import torch, torch_npu_inductor
        from compiling import compile_and_check, seeded
        from torch.nn import functional

        def block(x, w):
            hidden = functional.layer_norm(functional.gelu(x @ w), [16])
            return hidden, functional.nll_loss(hidden, hidden.argmax(-1))

        torch_npu_inductor.enable(max_candidates=1, fuse_epilogues=False)
        run = compile_and_check(block, seeded(24, 32).float(), seeded(32, 16).float())
        run.assert_ran_catlass()
        assert "aten.gelu.default(" in run.code
    """
    run_python(script, CI="true", TORCHINDUCTOR_FX_GRAPH_CACHE=0)


def test_a_changed_target_is_named_and_nothing_stays_patched(monkeypatch):
    torch_npu_inductor.disable()
    monkeypatch.setattr(autotune_process, "python_subprocess_env", None)
    with pytest.raises(PatchMismatch, match=r"python_subprocess_env.*Reinstall"):
        torch_npu_inductor.enable()
    assert torch.ops.aten.mm.default not in lowering.user_lowerings


@pytest.mark.parametrize(
    "torch_version, npu_version, fix",
    [
        ("2.9.1", "2.9.1", r"2\.13 or 2\.14, but 2\.9 is installed.*eager=True"),
        ("2.15.0+cpu", "2.15.0.post1", r"but 2\.15 is installed.*eager=True"),
        ("2.14.0+cpu", "2.13.0", r"pip install 'torch-npu==2\.14\.\*'"),
        ("2.13.0+cpu", None, r"torch-npu is not installed.*'torch-npu==2\.13\.\*'"),
        (None, "2.14.0", r"pip install torch==2\.14\.0\+cpu"),
    ],
)
def test_another_release_of_torch_is_refused_with_the_fix(
    monkeypatch, torch_version, npu_version, fix
):
    torch_npu_inductor.disable()
    versions = {"torch": torch_version, "torch-npu": npu_version}
    monkeypatch.setattr(installation, "installed_version", versions.get)
    with pytest.raises(torch_npu_inductor.Error, match=fix):
        torch_npu_inductor.enable()


@pytest.mark.parametrize(
    "bad, message",
    [
        ({"max_candidate": 3}, "no setting 'max_candidate'.*max_candidates"),
        ({"max_candidates": 0}, "1 or more"),
        ({"warm_l2": "no"}, "True or False"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(bad, message):
    before = settings.current()
    with pytest.raises(torch_npu_inductor.Error, match=message):
        torch_npu_inductor.enable(**bad)
    assert settings.current() == before


def test_only_cuda_s_mask_gets_a_warning(monkeypatch):
    torch_npu_inductor.disable()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.warns(UserWarning, match="no effect on Ascend"):
        torch_npu_inductor.enable()


def mm_request(device):
    from torch._inductor.kernel.mm import aten_mm

    meta = autotune_process.TensorMeta(torch.device(device), torch.float16, (64, 64), (64, 1), 0)
    return autotune_process.ExternKernelGPUBenchmarkRequest(
        "mm", [meta, meta], meta, (), aten_mm.call_name()
    )


@pytest.mark.two_devices
def test_inductor_s_requests_and_benchmarker_agree_with_do_bench():
    a, out = seeded(64, 64).to("npu:1"), torch.empty(64, 64, dtype=torch.float16, device="npu:1")
    b = a.clone()

    def launch():
        torch.mm(a, b, out=out)

    milliseconds = NPUDeviceBenchmarkMixin().do_bench(launch, a, b, out=out)
    assert 0.001 < milliseconds < 0.02
    assert mm_request("npu:1").benchmark(a, b, out=out) == pytest.approx(milliseconds, rel=0.01)
    assert torch.npu.current_device() == 0
    with torch.npu.device(1):
        assert benchmarker.benchmark(launch, device="npu") == pytest.approx(milliseconds, rel=0.01)


def test_do_bench_refuses_operands_on_two_devices():
    tensors = torch.ones(1, device="npu:0"), torch.ones(1, device="npu:1")
    with pytest.raises(torch_npu_inductor.Error, match="npu:0 and npu:1"):
        NPUDeviceBenchmarkMixin().do_bench(lambda: None, tensors[0], out=tensors[1])


@pytest.mark.two_devices
@pytest.mark.thorough
def test_inductor_s_own_worker_is_masked_patched_and_has_our_settings():
    torch_npu_inductor.enable(warm_l2=True)
    process = autotune_process.TuningProcess(device=1)
    try:
        facts = """(
            __import__("os").environ["ASCEND_RT_VISIBLE_DEVICES"],
            __import__("torch_npu_inductor").settings.current().warm_l2,
            __import__("torch._inductor.kernel.mm").npu.device_count(),
        )"""
        process.put(functools.partial(eval, facts))
        assert process.get(300) == ("1", True, 1)
        process.put(mm_request("npu:1").benchmark)
        assert 0.001 < process.get(300) < 0.02
    finally:
        process.shutdown()


@pytest.mark.parametrize("mask, devices", [("0,1,", [0, 1]), ("2,3", [2, 3]), (None, [0, 1])])
def test_inductor_s_device_list_follows_cann_s_rules(monkeypatch, mask, devices):
    torch.npu.init()
    if mask is not None:
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", mask)
    with config.patch(autotune_multi_device=True):
        assert autotune_process.TuningProcessPool.get_device_list() == devices
