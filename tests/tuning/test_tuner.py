import dataclasses
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from compiling import count_of, launches, run_python

import catlass_templates
from catlass_templates import DType, KernelConfig, Problem, Template
from torch_npu_inductor.ops.mm import Matmul
from torch_npu_inductor.runtime.build_failures import KernelWarning
from torch_npu_inductor.settings import Settings
from torch_npu_inductor.simulator import control
from torch_npu_inductor.tuning import switches
from torch_npu_inductor.tuning.choices import VendorChoice
from torch_npu_inductor.tuning.measure import workers
from torch_npu_inductor.tuning.measure.benchmark import Isolation
from torch_npu_inductor.tuning.offer import Offer
from torch_npu_inductor.tuning.store.disk_cache import DiskCache
from torch_npu_inductor.tuning.tuner import Tuner

PROBLEM = Problem.dense(200, 136, 264)
CHIP = catlass_templates.chip_named("Ascend910B1")


def tune(problem=PROBLEM, device="npu:0", isolation=None, candidates=3, aten=False, **settings):
    tuner = Tuner(Settings(candidates, **settings), DiskCache(None), isolation)
    decision = tuner.tune(problem, torch.device(device), Offer(aten=aten))
    return SimpleNamespace(result=decision.result, lasting=tuner.is_repeatable)


def by_name(decision):
    return {candidate.kernel: candidate for candidate in decision.result.candidates}


@dataclasses.dataclass(frozen=True)
class Altered(KernelConfig, Template):
    """The best built-in kernel under another name, with `prefix` put before its source."""

    name: str = "altered"
    prefix: str = ""
    template: Template = catlass_templates.templates()[0]

    def configs(self, problem, chip):
        return [self]

    def why_not(self, problem, chip):
        return None

    def source(self, problem, chip):
        best = next(c for c in self.template.configs(problem, chip) if not c.why_not(problem, chip))
        source = best.source(problem, chip)
        return dataclasses.replace(source, name=self.name, text=self.prefix + source.text)


@pytest.fixture
def register():
    names = []

    def add(*args):
        catlass_templates.register(Altered(*args))
        names.append(args[0])

    yield add
    for name in names:
        catlass_templates.unregister(name)


@pytest.fixture(scope="module", autouse=True)
def no_workers_left():
    yield
    workers.stop_workers()


def test_launch_counts_are_those_that_the_device_saw():
    before = launches()
    decision = tune()
    assert decision.result.backend == "catlass"
    catlass = [c for c in decision.result.candidates if c.backend == "catlass"]
    assert len(catlass) == 3
    assert sum(c.launches for c in catlass) == count_of("catlass", launches() - before)
    assert all(3 <= c.launches <= 4 for c in decision.result.candidates)


def test_a_kernel_that_does_not_compile_is_rejected_with_the_compiler_s_words(register):
    register("unbuildable", "#error not today\n")
    with pytest.warns(KernelWarning, match="unbuildable"):
        decision = tune()
    assert "not today" in by_name(decision)["unbuildable"].rejected
    assert decision.result.backend == "catlass"
    assert not decision.lasting


def test_aten_is_used_when_every_kernel_is_rejected(register, monkeypatch):
    monkeypatch.setattr("torch_npu_inductor.ops.reference.Reference.fault", lambda *_: "off by one")
    with pytest.warns(KernelWarning, match="wrong result: off by one"):
        result = tune().result
    assert result.backend == "aten"
    assert "every other candidate was rejected" in result.reason
    assert len(result.candidates) < 16  # It gave up long before the end of the space.


@pytest.mark.simulator
def test_kernels_are_verified_on_real_values_inside_timing_only(monkeypatch):
    def tuned_in_timing_only():
        with control.timing_only():
            result = tune(candidates=1).result
            assert control.is_timing_only()
        return result

    assert tuned_in_timing_only().backend == "catlass"
    product = Matmul.product
    monkeypatch.setattr(Matmul, "product", lambda *given: product(*given).neg_())
    with pytest.warns(KernelWarning, match="wrong result"):
        assert tuned_in_timing_only().backend == "aten"


def test_what_was_never_verified_is_never_stored(tmp_path):
    settings = Settings(1, tuning_file=tmp_path / "tuning.json")
    tuner = Tuner(settings, DiskCache(tmp_path), verify=False)
    assert tuner.tune(PROBLEM, "npu", Offer(aten=False)).result.backend == "catlass"
    assert not tuner.is_repeatable and not list(tmp_path.iterdir())


def test_of_two_equal_kernels_noise_never_picks_the_later(register):
    register("twin")
    for seed in range(4):
        with control.faults(jitter=0.02, slow_share=0.02, slow_factor=10, seed=seed):
            result = tune(candidates=2).result
        assert [c.kernel for c in result.candidates[1:]] == [result.kernel, "twin"]


@pytest.mark.thorough
def test_hundreds_of_shapes_leak_no_memory_files_or_kernels():
    def held():
        libraries = Path("/proc/self/maps").read_text().count("kernel.so")
        files = len(list(Path("/proc/self/fd").iterdir()))
        return control.counters(0).allocated_bytes, files, libraries

    tune()
    before = held()
    for m in range(1, 201):
        assert tune(Problem.dense(m, 32, 32), candidates=1).result.backend == "catlass"
    assert held() == before


def test_a_device_error_in_this_process_names_the_kernel_and_the_way_out():
    script = """
        import torch
        from catlass_templates import Problem
        from torch_npu_inductor.settings import Settings
        from torch_npu_inductor.simulator import control
        from torch_npu_inductor.tuning.tuner import Tuner
        from torch_npu_inductor.tuning.store.disk_cache import DiskCache
        with control.faults(error="catlass"):
            Tuner(Settings(1), DiskCache(None)).tune(Problem.dense(32, 32, 32), "npu:0")
    """
    stderr = run_python(script, check=False).stderr
    assert "DeviceFault: catlass" in stderr
    assert "TORCHINDUCTOR_AUTOTUNE_IN_SUBPROC=1" in stderr


@pytest.mark.two_devices
def test_a_worker_measures_on_the_operands_device_as_this_process_would():
    before = launches("npu:1")
    remote = tune(device="npu:1", isolation=Isolation())
    assert launches("npu:1") == before
    assert list(workers._workers) == [1]
    local = tune(device="npu:1")
    assert remote.result.kernel == local.result.kernel
    for name, candidate in by_name(local).items():
        assert by_name(remote)[name].time_us == pytest.approx(candidate.time_us, rel=0.02)
        assert by_name(remote)[name].launches == candidate.launches


@pytest.mark.two_devices
def test_settings_made_in_code_reach_the_worker():
    problem = Problem.dense(1024, 1536, 1024, DType.FLOAT32)

    def aten_and_catlass_us(problem, **settings):
        decision = tune(problem, "npu:1", Isolation(), candidates=1, **settings)
        assert decision.result.backend == "catlass"
        return decision.result.aten_time_us, decision.result.time_us

    plain = aten_and_catlass_us(problem)
    warm = aten_and_catlass_us(problem, warm_l2=True)
    assert warm[1] < plain[1]
    hf32 = dataclasses.replace(problem, allow_hf32=True)
    assert aten_and_catlass_us(hf32, warm_l2=True)[1] < 0.8 * warm[1]


@pytest.mark.thorough
def test_a_crash_a_hang_and_a_device_error_each_cost_one_candidate(register):
    for name in "crasher", "sleeper", "wrecker":
        register(name)
    with (
        control.faults(crash="crasher", hang="sleeper", error="wrecker"),
        pytest.warns(KernelWarning),
    ):
        decision = tune(isolation=Isolation(seconds=10), candidates=5)
    found = by_name(decision)
    assert "crashed (SIG" in found.pop("crasher").rejected
    assert "did not finish in 10 s" in found.pop("sleeper").rejected
    assert "left the device in error" in found.pop("wrecker").rejected
    assert len(found) >= 3 and all(candidate.time_us > 0 for candidate in found.values())
    assert decision.result.backend == "catlass"
    assert not decision.lasting  # The machine may just have been busy.
    assert torch.ones(3, device="npu").sum().item() == 3


@pytest.mark.thorough
def test_kernels_are_still_verified_and_measured_when_aten_crashes():
    with control.faults(crash="aten::mm"), pytest.warns(KernelWarning, match="aten.mm"):
        decision = tune(isolation=Isolation(), aten=True)
    assert "crashed" in by_name(decision)["aten.mm"].rejected
    assert decision.result.backend == "catlass"


@pytest.mark.simulator
@pytest.mark.long
def test_under_the_mask_2_3_workers_get_2_and_3():
    script = """
        import pathlib, torch, torch_npu_inductor
        from compiling import compile_and_check, count_of, launches, seeded
        from torch_npu_inductor.tuning.measure import workers

        torch_npu_inductor.enable(max_candidates=3)
        run = compile_and_check(torch.mm, seeded(201, 264), seeded(264, 136), device="npu:1")
        run.assert_ran_catlass()
        assert all(c.time_us > 0 for c in run.results[0].candidates)
        assert count_of("catlass", launches("npu:1")) == 2  # The two calls, and no tuning.
        for _, worker in sorted(workers._workers.items()):
            environment = pathlib.Path(f"/proc/{worker.process.pid}/environ").read_text()
            print(*(v for v in environment.split("\\0") if v.startswith("ASCEND_RT_VISIBLE")))
    """
    done = run_python(
        script,
        NPU_INDUCTOR_SIM_DEVICES=4,
        ASCEND_RT_VISIBLE_DEVICES="2,3",
        TORCHINDUCTOR_AUTOTUNE_IN_SUBPROC=1,
        TORCHINDUCTOR_AUTOTUNE_MULTI_DEVICE=1,
        TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED=5,
    )
    assert done.stdout.split() == ["ASCEND_RT_VISIBLE_DEVICES=2", "ASCEND_RT_VISIBLE_DEVICES=3"]
    assert "SubProcess AUTOTUNE" in done.stderr


@pytest.mark.simulator
@pytest.mark.long
def test_by_default_only_a_users_template_runs_in_a_worker_and_may_crash_or_loop(register):
    by_default = dataclasses.replace(switches.isolation(), seconds=10)
    workers.stop_workers()
    assert tune(isolation=by_default).result.backend == "catlass"
    assert not workers._workers

    register("crasher")
    register("sleeper")
    with control.faults(crash="crasher", hang="sleeper"), pytest.warns(KernelWarning):
        decision = tune(isolation=by_default)
    assert "crashed" in by_name(decision)["crasher"].rejected
    assert "did not finish" in by_name(decision)["sleeper"].rejected
    assert decision.result.backend == "catlass"


@pytest.mark.parametrize("step", ["admit", "sample", "release", "close"])
@pytest.mark.thorough
def test_a_worker_may_die_at_any_step(step, monkeypatch):
    ask, killed = workers.Worker.ask, []

    def kill_first(worker, request, seconds):
        if request.method == step and not killed:
            killed.append(worker.process.kill() or worker.process.wait())
        return ask(worker, request, seconds)

    monkeypatch.setattr(workers.Worker, "ask", kill_first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelWarning)
        decision = tune(isolation=Isolation())
    assert killed and decision.result.backend == "catlass"
    assert decision.lasting == (step in ("release", "close"))


class OutOfHostMemory(VendorChoice):
    backend = "triton"

    def __reduce__(self):
        return bytes, (2**62,)  # The worker meets a MemoryError as it reads the request.


@pytest.mark.thorough
def test_a_python_error_in_a_worker_is_not_stored_as_a_crash(tmp_path):
    settings = Settings(1, tuning_file=tmp_path / "tuning.json")
    tuner = Tuner(settings, DiskCache(tmp_path / "cache"), Isolation())
    with pytest.warns(KernelWarning, match="greedy.*its worker ended with exit status 1"):
        decision = tuner.tune(PROBLEM, "npu:0", Offer(False, others=(OutOfHostMemory("greedy"),)))
    assert decision.result.backend == "catlass"
    assert not list(tmp_path.iterdir())
