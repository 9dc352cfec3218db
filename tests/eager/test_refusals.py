"""No kernel takes a call that the vendor's operator refuses, and few that it takes are lost."""

import itertools

import pytest
import torch
from compiling import count_of, launches, seeded
from eager_mode import on_device
from torch import bfloat16, float16, float32, int8, int32, int64
from torch._inductor import config

import catlass_templates
from torch_npu_inductor import disable, enable, report
from torch_npu_inductor.device import DeviceManager
from torch_npu_inductor.eager import calls
from torch_npu_inductor.ops import Operand, operators
from torch_npu_inductor.simulator import control
from torch_npu_inductor.simulator.runtime import NotSimulated

pytestmark = pytest.mark.simulator
aten, npu = torch.ops.aten, torch.ops.npu
M, N, K, GROUPS = 4, 32, 32, 2
CODES = {float16: 5, bfloat16: 15, float32: 6, int32: 3}
ROW_DTYPES = float16, bfloat16, float32, int32, int64


def empty(shape, dtype, transposed=False):
    if dtype is None:
        return None
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    made = torch.zeros(stored, dtype=dtype, device="npu")
    return made.mT if transposed else made


def dense_calls():
    shapes = (), (N,), (M, 1), (1, M, N), (2, M, N), (2, 1, 1, N), (2 * M, N)
    for shape, rows in itertools.product(shapes, (1, M)):
        given = empty(shape, float16), empty((rows, K), float16), empty((K, N), float16)
        yield aten.addmm.default, given, {}
        yield aten.addmm.dtype, (*given, float32), {}
        yield aten.baddbmm.default, (given[0], given[1][None], given[2][None]), {}
    for dtype, wider in itertools.product((float16, float32), CODES):
        yield aten.mm.dtype, (empty((M, K), dtype), empty((K, N), dtype), wider), {}


def int8_calls():
    def call(out=bfloat16, scale=float32, tokens=None, bias=None, **shapes):
        shapes = {"a": (M, K), "b": (K, N), "scale": (N,), "tokens": (M,), "bias": (N,)} | {
            name.removesuffix("_shape"): shape for name, shape in shapes.items()
        }
        given = empty(shapes["a"], int8), empty(shapes["b"], int8), empty(shapes["scale"], scale)
        more = {"pertoken_scale": empty(shapes["tokens"], tokens), "output_dtype": CODES[out]}
        return npu.npu_quant_matmul.default, given, {**more, "bias": empty(shapes["bias"], bias)}

    biases = None, *ROW_DTYPES[:4]
    yield from itertools.starmap(
        call, itertools.product(CODES, ROW_DTYPES, (None, float32, float16), biases)
    )
    for a, shape in itertools.product([(M, K), (2, M, K)], [(1,), (1, N), (M, N), (2, 1, N), ()]):
        yield call(a_shape=a, scale_shape=shape)
        yield call(bias=int32, a_shape=a, bias_shape=shape)
    yield call(a_shape=(1, 65536), b_shape=(65536, N))
    yield call(a_shape=(1,) * 5 + (M, K))


def grouped_calls():
    def call(dtype, out, scale=None, bias=None, ends=int64, kind=0, layout="NN", groups=GROUPS):
        x = empty((M, K), dtype, layout[0] == "T")
        weight = empty((GROUPS, K, N)[kind // 2 :], dtype, layout[1] == "T")
        rows = {"scale": scale, "bias": bias}
        more = {name: [empty((groups, N), each)] for name, each in rows.items() if each}
        more |= {"group_list": empty((groups,), ends), "output_dtype": CODES[out]}
        return (
            npu.npu_grouped_matmul.default,
            ([x], [weight]),
            more | {"split_item": 2, "group_type": kind},
        )

    dtypes = (int8, float16, bfloat16, float32), CODES, (None, bfloat16, float32, int64)
    yield from itertools.starmap(call, itertools.product(*dtypes, (None, *ROW_DTYPES[:4])))
    for ends, kind, layout in itertools.product((int64, int32), (0, 2), ("NN", "NT", "TN", "TT")):
        yield call(float16, float16, ends=ends, kind=kind, layout=layout)
    yield call(float16, float16, groups=GROUPS + 1)
    yield call(float16, float16, kind=2, layout="TN", groups=1025)


def why_not_ours(target, args, kwargs):
    try:
        reading = calls.read(target, args, kwargs)
    except calls.Unreadable as error:
        return str(error)
    problem = reading.operator.read_problem(reading.call, Operand.of(reading.like))
    if isinstance(problem, str):
        return problem
    return catlass_templates.candidates(problem, DeviceManager("npu").chip).reason


@pytest.mark.parametrize("made", [dense_calls, int8_calls, grouped_calls])
def test_the_vendors_rules_are_ours(made):
    disable()
    verdicts = set()
    for target, args, kwargs in made():
        reason = why_not_ours(target, args, kwargs)
        try:
            target(*args, **kwargs)
            torch.npu.synchronize()
        except NotSimulated:
            continue
        except (RuntimeError, IndexError) as error:
            control.clear_error()
            assert reason, (target, args, kwargs, error)
            verdicts.add("refused")
        else:
            assert "refuses" not in (reason or ""), (target, args, kwargs)
            verdicts.add("vendor's" if reason else "ours")
    assert {"refused", "ours"} <= verdicts


def test_a_call_that_the_vendor_refuses_only_on_the_device_is_left_to_it(monkeypatch):
    def refuse(*_):
        raise RuntimeError("EZ1001: not supported")

    monkeypatch.setattr(operators()["mm"], "product", refuse)
    x, w = on_device(seeded(20, 48)), on_device(seeded(48, 40))
    with config.patch(autotune_local_cache=False), pytest.warns(UserWarning, match="EZ1001"):
        enable(mode="tune")
        x @ w
    before = launches()
    x @ w
    assert not count_of("catlass", launches() - before) and "EZ1001" in report()[-1].reason


@pytest.mark.parametrize("listed, kind", [([6, 2, 5], 0), ([8, 8, 8], 1), ([20, 20, 19], 0)])
def test_a_bad_group_list_raises_at_the_next_wait(listed, kind):
    x, w = on_device(seeded(20, 48)), on_device(seeded(3, 48, 40))

    def experts(values):
        options = {"split_item": 2, "group_type": 0, "group_list_type": kind}
        return npu.npu_grouped_matmul([x], [w], group_list=values, **options)

    good, bad = torch.tensor([0, 0, 20]).npu(), torch.tensor(listed).npu()
    experts(good), torch.npu.synchronize()
    assert report()[-1].backend == "catlass"
    experts(bad)
    try:
        with pytest.raises(RuntimeError, match="RefuseGroupList"):
            torch.npu.synchronize()
    finally:
        control.clear_error()
