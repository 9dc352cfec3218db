"""The kinds of matmul that tuners get wrong, compiled with only the CATLASS backend named."""

import math

import pytest
import torch
from compiling import compile_and_check, seeded

import torch_npu_inductor

M, N, K = 17, 33, 65


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_alpha_and_beta(dtype):
    def scaled(c, a, b):
        scalars = {"beta": 0.5, "alpha": -2}
        return torch.addmm(c, a[0], b[0], **scalars), torch.baddbmm(c, a, b, **scalars)

    inputs = (seeded(*shape, dtype=dtype) for shape in ((M, N), (3, M, K), (3, K, N)))
    compile_and_check(scaled, *inputs).assert_ran_catlass(matmuls=2)


def test_every_bias_shape():
    def each(a, b, *biases):
        expanded = biases[2].expand(M, N)
        return tuple(torch.addmm(bias, a, b) for bias in (*biases, expanded))

    torch_npu_inductor.enable(fuse_epilogues=False)  # Else some of them share a kernel.
    biases = [seeded(*shape) for shape in ((), (1,), (N,), (1, N), (M, 1), (M, N))]
    compile_and_check(each, seeded(M, K), seeded(K, N), *biases).assert_ran_catlass(matmuls=7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_beta_zero_ignores_a_nan_bias_also_before_a_pointwise_user(dtype):
    def both(c, a, b):
        return torch.addmm(c, a[0], b[0], beta=0).relu(), torch.baddbmm(c, a, b, beta=0, alpha=2)

    bias = torch.full((N,), math.nan, dtype=dtype)
    a, b = seeded(2, M, K, dtype=dtype), seeded(2, K, N, dtype=dtype)
    compile_and_check(both, bias, a, b).assert_ran_catlass(matmuls=2)


def test_tiny_sizes():
    def tiny(a, b, bias):
        return a[:1] @ b, a @ b[:, :1], a[:, :3] @ b[:3], torch.addmm(bias, a[:, :1], b[:1])

    compile_and_check(tiny, seeded(M, K), seeded(K, N), seeded(N)).assert_ran_catlass(matmuls=4)


def test_an_empty_k_gives_the_bias():
    run = compile_and_check(torch.addmm, seeded(N), seeded(M, 0), seeded(0, N))
    run.assert_ran_aten("sizes is 0")


def test_no_rows():
    compile_and_check(torch.mm, seeded(0, K), seeded(K, N)).assert_ran_aten("sizes is 0")


def test_rows_as_wide_as_a_vocabulary():
    def sliced(x, w):
        return x[:, 5:45] @ w[:, 7:47].T, x[:, :24].T @ w[:6, 100:120]

    compile_and_check(sliced, seeded(6, 151936), seeded(20, 151936)).assert_ran_catlass(matmuls=2)


def test_aliased_and_mutated_inputs():
    def aliased(x):
        x = x + 0.5
        y = torch.addmm(x, x, x)
        return y, x.mul_(2) @ y

    compile_and_check(aliased, seeded(40, 40, dtype=torch.float32)).assert_ran_catlass(matmuls=2)


def test_an_input_mutated_between_the_matmul_and_its_epilogue():
    def mutating(x, w):
        product = x @ w
        x.mul_(2)
        return product + x

    x, w = seeded(40, 40), seeded(40, 40, seed=1)
    run = compile_and_check(mutating, x, w)
    run.assert_ran_catlass()


def test_nan_and_inf_reach_the_same_outputs():
    a, b = seeded(M, K), seeded(K, N)
    a[3, K - 1], a[M - 1, 0], b[5, N - 1] = math.nan, math.inf, -math.inf
    compile_and_check(torch.mm, a, b).assert_ran_catlass()


def test_a_deep_sum_is_taken_in_float32():
    a, b = torch.full((3, 16384), 0.25).half(), torch.ones(16384, 5).half()
    compile_and_check(torch.mm, a, b).assert_ran_catlass()


def test_autocast():
    def mixed(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return x @ w

    run = compile_and_check(mixed, *(seeded(*s, dtype=torch.float32) for s in ((M, K), (K, N))))
    run.assert_ran_catlass()
    assert run.results[0].dtype == "bfloat16"
