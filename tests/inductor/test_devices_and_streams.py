import pytest
import torch
from compiling import ONLY_CATLASS, assert_matches, compile_and_check, count_of, launches, seeded

from torch_npu_inductor.simulator import control


def layer(x, w, bias):
    return torch.addmm(bias, x, w).relu() @ w.T


def operands(seed=0, m=40):
    return seeded(m, 64, seed=seed), seeded(64, 48), seeded(48)


@pytest.mark.two_devices
def test_inputs_on_device_1_are_tuned_and_run_there():
    torch.npu.set_device(0)
    launches_on_0, bytes_on_0 = launches("npu:0"), control.counters(0).allocated_bytes
    run = compile_and_check(layer, *operands(m=41), device="npu:1")
    run.assert_ran_catlass(matmuls=2)
    assert {result.source for result in run.results} == {"measured"}
    assert torch.npu.current_device() == 0
    assert launches("npu:0") == launches_on_0
    assert control.counters(0).allocated_bytes <= bytes_on_0


def test_tuning_changes_neither_the_random_state_nor_the_tensors():
    inputs = [tensor.to("npu") for tensor in operands(m=42)]
    torch._dynamo.reset()
    states = torch.get_rng_state(), torch.npu.get_rng_state()
    before = launches()
    # Dynamo restores the generators after compiling, so watch them from inside the tuning.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.random, "set_rng_state", lambda _: None)
        torch.compile(layer, options=ONLY_CATLASS)(*inputs)
    assert count_of("catlass", launches() - before) > 2
    assert torch.equal(torch.get_rng_state(), states[0])
    assert torch.equal(torch.npu.get_rng_state(), states[1])
    assert all(map(torch.equal, (tensor.cpu() for tensor in inputs), operands(m=42)))


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_a_captured_graph_replays_on_new_inputs_while_device_0_is_current(device):
    torch.npu.set_device(0)
    run = compile_and_check(layer, *operands(), device=device)
    run.assert_ran_catlass(matmuls=2)
    static = [tensor.to(device) for tensor in operands()]
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.Stream(device)):
        out = run.function(*static)
    assert torch.npu.current_device() == 0
    for seed in 1, 2:
        static[0].copy_(operands(seed)[0])
        before = launches(device)
        graph.replay()
        assert count_of("catlass", launches(device) - before) == 2
        assert_matches(out, layer(*operands(seed)))
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("device", ["npu:0", "npu:1"])
def test_max_autotune_captures_and_replays_by_itself(device):
    torch.npu.set_device(0)
    torch._dynamo.reset()
    calls = []
    replay = torch.npu.NPUGraph.replay
    with (
        torch._inductor.config.patch(max_autotune_gemm_backends="CATLASS"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(torch.npu.NPUGraph, "replay", lambda self: calls.append(replay(self)))
        compiled = torch.compile(layer, mode="max-autotune")
        for seed in range(4):
            before = launches(device)
            out = compiled(*(tensor.to(device) for tensor in operands(seed)))
            assert_matches(out, layer(*operands(seed)))
    assert count_of("catlass", launches(device) - before) == 2
    assert len(calls) >= 2
    assert torch.npu.current_device() == 0


def test_the_kernel_waits_for_an_operand_in_the_task_queue():
    a, b = seeded(40, 64), seeded(64, 48)
    run = compile_and_check(torch.mm, a, b)
    run.assert_ran_catlass()
    source, late, weight = a.to("npu"), torch.zeros_like(a).to("npu"), b.to("npu")
    with control.faults(queue_lag=True):
        late.copy_(source, non_blocking=True)
        out = run.function(late, weight)
    assert_matches(out, a @ b)


@pytest.mark.parametrize("waits", [True, False])
def test_the_kernel_takes_its_turn_on_a_side_stream(waits):
    a, b = seeded(40, 64), seeded(64, 48)
    run = compile_and_check(torch.mm, a, b)
    source, late, weight = a.to("npu"), torch.zeros_like(a).to("npu"), b.to("npu")
    producer, consumer, before = torch.npu.Stream(), torch.npu.Stream(), launches()
    with torch.npu.stream(producer):
        late.copy_(source, non_blocking=True)
    with torch.npu.stream(consumer):
        if waits:
            consumer.wait_stream(producer)
        out = run.function(late, weight).cpu()
    assert count_of("catlass", launches() - before) == 1
    assert_matches(out, a @ b if waits else torch.zeros_like(out))
