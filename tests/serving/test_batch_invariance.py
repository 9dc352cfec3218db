"""Our kernels take the place of vllm-ascend's batch-invariant matmuls, and of nothing else."""

from compiling import run_python

PROGRAM = """
    from types import SimpleNamespace
    import torch, torch_npu_inductor
    from vllm_ascend import ascend_config, batch_invariant as theirs

    def never(*arguments):
        raise AssertionError("it hides our kernel")

    # As where triton-ascend is installed.
    theirs.HAS_TRITON = True
    for name in "mm", "matmul", "addmm", "bmm", "linear":
        setattr(theirs, f"{name}_batch_invariant", never)
    theirs.softmax_batch_invariant = lambda x, *others: x
    config = SimpleNamespace(weight_nz_mode=2)
    ascend_config.get_ascend_config = lambda: config
    torch.npu.set_deterministic_level = lambda level: None  # Its level needs a later CANN.
    theirs.init_batch_invariance()

    x = torch.ones(3, 64).half().npu()
    assert torch.nn.functional.linear(x, x).softmax(-1).tolist() == [[64] * 3] * 3
    print(config.weight_nz_mode, torch_npu_inductor.report()[-1].backend)
"""


def test_its_matmuls_give_way_and_fractals_are_kept():
    done = run_python(PROGRAM, VLLM_BATCH_INVARIANT="1", NPU_INDUCTOR_EAGER="1")
    assert done.stdout.splitlines()[-1] == "2 catlass"
