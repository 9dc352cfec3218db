"""`Kernel.run`, which repeats a packed launch, computes and refuses as a call does."""

import dataclasses
import struct

import pytest
import torch
from fusion_harness import extra, fused, op
from kernel_harness import in_fractals, loaded

from catlass_templates import DType, MatmulConfig, Problem
from catlass_templates.epilogue_tree import PRODUCT
from torch_npu_inductor.device import DeviceManager, DeviceMismatch
from torch_npu_inductor.toolchain import (
    Kernel,
    KernelRefused,
    LaunchError,
    arguments,
    dispatch,
    library,
)

CONFIG = MatmulConfig(32, 32, 32, 32)
PROBLEM = Problem.dense(40, 40, 40)


def kernel_for(config=CONFIG, problem=PROBLEM):
    chip = DeviceManager("npu").chip
    return loaded(config.source(problem, chip), chip)


def integers(*shape, seed=0, device="npu"):
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return values.half().to(device)


def run_packed(kernel, out, *inputs):
    """Runs it on other tensors first, and then with no way to pack another launch."""

    def other(x):
        if isinstance(x, list):
            return list(map(other, x))
        is_tensor = isinstance(x, torch.Tensor)
        return x.new_empty_strided(x.shape, x.stride()).fill_(1) if is_tensor else x

    kernel.run(*map(other, (out, *inputs)))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(arguments, "operands")
        kernel.run(out, *inputs)


@pytest.mark.parametrize("bias_shape", [(), (24,), (40, 1), (3, 40, 24)])
def test_views_a_bias_and_a_workspace(bias_shape):
    a, b = integers(3, 70, 50)[:, 5:, 2:42].mT, integers(65, 24, seed=1)
    bias, out = integers(*bias_shape, seed=2), integers(3, 40, 30)[..., 3:27]
    run_packed(kernel_for(dataclasses.replace(CONFIG, splits=2)), out, a, b, bias, -2, 0.5)
    assert torch.equal(out.cpu(), -2 * (a.cpu() @ b.cpu()) + 0.5 * bias.cpu())


def test_extras_and_an_ignored_bias():
    problem = fused(PROBLEM, op("add", PRODUCT, extra(0)), (DType.FLOAT32, PROBLEM.out))
    a, out, addend = integers(40, 40), integers(40, 40), integers(40, 40, seed=1).float()
    run_packed(kernel_for(CONFIG, problem), out, a, a, a[0] / 0, 1, 0, [addend])
    assert torch.equal(out.cpu(), a.cpu() @ a.cpu() + addend.cpu().half())


def test_it_runs_where_the_launcher_cannot_be_built(monkeypatch):
    loaded_already = kernel_for(dataclasses.replace(CONFIG, splits=2))
    kernel, a, out = (
        Kernel(loaded_already.source, loaded_already.chip),
        integers(40, 40),
        integers(40, 40),
    )
    monkeypatch.setattr(dispatch, "_modules", {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    kernel.run(out, a, a)
    assert torch.equal(out.cpu(), a.cpu() @ a.cpu()) and dispatch._modules == {}


def test_a_weight_in_fractals_is_not_read_as_a_plain_one():
    a, b, out = integers(40, 40), integers(40, 40, seed=1), integers(40, 40)
    kernel_for().run(out, a, in_fractals(b))
    assert torch.equal(out.cpu(), a.cpu() @ b.cpu())


UNUSABLE = {
    "other dtypes": lambda x: {"a": x.bfloat16()},
    "no kernel takes torch.int16": lambda x: {"a": x.short()},
    "must have 2 or 3 axes": lambda x: {"a": x[0]},
    "one has 4 axes": lambda x: {"bias": x[None, None]},
    "private format": lambda x: {"a": in_fractals(x)},
    "no unit stride": lambda x: {"b": integers(80, 80)[::2, ::2]},
    "overlaps an input": lambda x: {"out": x},
    "more than 12 extras": lambda x: {"extras": [None] * 13},
    "they are on cpu": lambda x: dict.fromkeys(("out", "a", "b"), x.cpu()),
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_every_check_is_kept(reason):
    x = integers(40, 40)
    with pytest.raises(KernelRefused, match=reason):
        kernel_for().run(**{"out": integers(40, 40), "a": x, "b": x} | UNUSABLE[reason](x))


@pytest.mark.parametrize("device", ["cpu", "meta", "npu:1"])
def test_an_operand_elsewhere_is_an_error(device):
    x = integers(40, 40)
    with pytest.raises(DeviceMismatch, match=device):
        kernel_for().run(integers(40, 40), x, integers(40, 40, device=device))


def test_a_closed_kernel_says_so():
    kernel, x = Kernel(kernel_for().source, kernel_for().chip), integers(40, 40)
    kernel.close()
    with pytest.raises(LaunchError, match="has been closed"):
        kernel.run(integers(40, 40), x, x)


def test_a_library_that_does_not_load_is_named(tmp_path):
    with pytest.raises(LaunchError, match=r"does not load: .*missing\.so"):
        Kernel(kernel_for().source, kernel_for().chip, tmp_path / "missing.so")


@pytest.mark.parametrize(
    "module, name, value", [(library, "ABI_VERSION", 1), (arguments, "CALL", struct.Struct("q"))]
)
def test_a_library_with_another_abi_is_refused(module, name, value, monkeypatch):
    source, chip = kernel_for().source, kernel_for().chip
    monkeypatch.setattr(module, name, value)
    with pytest.raises(LaunchError, match=r"built for launch ABI .* Build it again"):
        Kernel(source, chip)
