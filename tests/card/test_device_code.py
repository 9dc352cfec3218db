"""Every kernel family keeps the rules of device code, and a breach of each rule is found."""

import re
from dataclasses import replace

import device_rules
import pytest

from catlass_templates import DType, chip_named, starter
from catlass_templates.graph.fusion import Fusion
from catlass_templates.graph.operations import OPERATIONS, SOFTMAX
from catlass_templates.problem import FLOAT_DTYPES
from torch_npu_inductor import installation
from torch_npu_inductor.cli.health.selftest_cases import cases

A2, ASCEND_950 = chip_named("Ascend910B1"), chip_named("Ascend950PR_9599")
on_both_architectures = pytest.mark.parametrize("chip", [A2, ASCEND_950], ids=["a2", "950"])


def in_each_dtype(problem):
    if isinstance(problem, Fusion):
        if len(problem.products) > 1 or problem.matmuls[0].dtype not in FLOAT_DTYPES:
            return [problem]
        return [in_dtype(problem, dtype) for dtype in FLOAT_DTYPES]
    if problem.out_dtype is DType.INT32:
        return [problem]
    if problem.op.endswith(".dtype"):  # In float32 it is a plain matmul.
        return [replace(problem, dtype=dtype) for dtype in (DType.FLOAT16, DType.BFLOAT16)]
    if problem.dtype.itemsize == 1:
        return [replace(problem, out_dtype=dtype) for dtype in (DType.FLOAT16, DType.BFLOAT16)]
    return [replace(problem, dtype=dtype) for dtype in FLOAT_DTYPES]


def in_dtype(fusion, dtype):
    def changed(parts):
        return tuple(replace(x, dtype=dtype) if x.dtype in FLOAT_DTYPES else x for x in parts)

    stores = fusion.stores if SOFTMAX[0] in fusion.operations else changed(fusion.stores)
    return Fusion(changed(fusion.matmuls), stores, changed(fusion.inputs))


def sources(chip, side):
    found = [
        case.config.source(problem, chip)
        for case in cases(chip)
        for problem in in_each_dtype(case.problem)
    ]
    for problem in in_each_dtype(cases(chip)[0].problem):
        found += [tile.source(problem, chip) for tile in starter.TEMPLATE.configs(problem, chip)]
    return [source for source in found if side != "vector" or source.cores == "mixed"]


@on_both_architectures
@pytest.mark.parametrize("side", ["cube", "vector", "host"])
@pytest.mark.thorough
def test_every_family_keeps_the_rules_under_clang(chip, side):
    found = sources(chip, side)
    faults, kernels = device_rules.violations(device_rules.one_file(found), chip.arch, side)
    assert faults == []
    assert side == "host" or kernels >= len({source.text for source in found})


@on_both_architectures
@pytest.mark.parametrize("side", ["cube", "vector"])
@pytest.mark.thorough
def test_every_family_compiles_without_a_warning_for_the_simulator(chip, side):
    text = device_rules.one_file(sources(chip, side))
    assert device_rules.host_compiler_errors(text, chip.arch, side) == ""


def test_the_families_reach_every_header_and_operation():
    kernels = installation.CSRC / "kernels"
    reached, pending = {kernels / "starter/kernel.h"}, [s.text for s in sources(ASCEND_950, "host")]
    while pending:
        named = {kernels / name for name in re.findall('#include "kernels/(.*)"', pending.pop())}
        pending += [path.read_text() for path in named - reached]
        reached |= named
    assert reached == set(kernels.rglob("*.h"))
    nodes = (node for case in cases(A2) for node in Fusion.of(case.problem).nodes)
    assert {node.op for node in nodes} >= {*OPERATIONS}


PLANTED = """\
#include "kernels/launch.h"
using namespace npu_inductor;
{before}
template <class T>
struct Planted : KernelBase<T> {{
  static const char* WhyNot(const Matmul&) {{ return nullptr; }}
  static aclError Launch(const Call& call) {{ return Enqueue<Planted>(call, 1); }}
  CATLASS_DEVICE static void Run(const Matmul& m) {{ [[maybe_unused]] float x = m.alpha; {body}; }}
}};
NPU_INDUCTOR_EXPORT(Planted<bfloat16_t>)
"""
# What comes before the kernel, what it does, and what is said of that.
FAULTS = {
    "none": ("", "x = 2.0f * x + m.a.rows", None),
    "standard library": ("", "x = std::min(x, m.beta)", "__host__|no matching.*'min'"),
    "no qualifier": ("inline float F(float x) { return x; }", "x = F(x)", "__host__|no matching"),
    "host call on both sides": (
        "float F(); CATLASS_HOST_DEVICE float G() { return F(); }",
        "x = G()",
        "reference to __host__ function 'F'",
    ),
    "global": ("float scale = 2;", "x = scale", "reference to __host__ variable"),
    "static": ("", "static int calls; x = ++calls", "a static variable"),
    "exception": ("", "if (x < 0) throw 1", "cannot use 'throw'"),
    "no __gm__": ("", "x = *reinterpret_cast<float*>(m.a.data)", "is not allowed"),
    "not global memory": ("", "AscendC::GlobalTensor<float>().SetGlobalBuffer(&x)", "InGlobalMem"),
    "double": ("", "x = x * 0.1", "a double"),
    "unsigned to float": ("", "x = m.cube_cores", "between float and unsigned"),
    "float to unsigned": ("", "x = m.parameters[uint32_t(x)] > 0", "between float and unsigned"),
    "bfloat16": ("", "x = m.a.At<T>({}).GetValue(0)", "conversion of bfloat16"),
    "recursion": ("__aicore__ int F(int n) { return n ? F(n - 1) : 0; }", "F(3)", "recursion"),
    "virtual": ("struct S { __aicore__ virtual void F() {} };", "S().F()", "a virtual call"),
    "lambda": ("", "x = [] { return 1.0f; }()", "a lambda"),
    "stack": ("", "float many[4096] = {x}; x = many[m.a.rows]", "a stack of 16"),
    "stack of a temporary": (
        "struct S { float many[4096]; __aicore__ void F() {} };",
        "S().F()",
        "a stack of 16",
    ),
    "warning": ("", "int unused", "unused variable"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    before, body, expected = FAULTS[fault]
    text = PLANTED.format(before=before, body=body)
    faults, kernels = device_rules.violations(text, A2.arch, "cube")
    if expected is None:
        assert (faults, kernels) == ([], 1)
    else:
        assert re.search(expected, "\n".join(faults)), faults


def test_device_code_called_on_the_host_is_found():
    text = PLANTED.format(before="__aicore__ int F(); int G() { return F(); }", body="")
    assert (
        "no matching function for call to 'F'"
        in device_rules.violations(text, A2.arch, "host")[0][0]
    )


def test_a_warning_of_the_simulators_compiler_is_found():
    text = PLANTED.format(before="", body="int unused")
    assert "unused variable" in device_rules.host_compiler_errors(text, A2.arch, "cube")
