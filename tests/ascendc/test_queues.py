"""TPipe and its queues: they order the pipes, and every way to break that is found."""

# The table of faults reads best with one to a line.
# ruff: noqa: E501

import re

import pytest
import torch
from small_kernels import A2, Library, integers, on_both_architectures, text_at

ADD = """
    TPipe pipe;
    TQue<TPosition::VECIN, 1> left, right;
    TQue<TPosition::VECOUT, 1> sums;
    pipe.InitBuffer(left, arg[0], 1024);
    pipe.InitBuffer(right, arg[0], 1024);
    pipe.InitBuffer(sums, arg[0], 1024);
    for (int tile = 0; tile < arg[1]; ++tile) {
      LocalTensor<float> a = left.AllocTensor<float>();
      LocalTensor<float> b = right.AllocTensor<float>();
      DataCopy(a, Gm(x)[tile * 256], 256);
      left.EnQue(a);
      DataCopy(b, Gm(y)[tile * 256], 256);
      right.EnQue(b);
      LocalTensor<float> c = sums.AllocTensor<float>();
      a = left.DeQue<float>();
      Abs(c, a, 256);
      PipeBarrier<PIPE_V>();
      b = right.DeQue<float>();
      Add(c, c, b, 256);
      sums.EnQue(c);
      left.FreeTensor(a);
      right.FreeTensor(b);
      c = sums.DeQue<float>();
      DataCopy(Gm(out)[tile * 256], c, 256);
      sums.FreeTensor(c);
    }"""
library = Library("vector")


def changed(*replacements):
    body = ADD
    for old, new in replacements:
        assert old in body
        body = body.replace(old, new)
    return library.add(body)


def without(*patterns):
    return changed(*((re.search(pattern, ADD)[0], "") for pattern in patterns))


def run(kernel, buffers=2, tiles=4, **options):
    x = integers(256 * tiles)
    return kernel(x, 2 * x, torch.empty(256 * tiles), args=[buffers, tiles], **options)


right = changed()
QUEUES = ("left", "right", "sums")
without_a_pair = {q: without(rf"{q}\.EnQue.*", rf"\w = {q}\.DeQue.*") for q in QUEUES}
without_a_free = {q: without(rf"{q}\.FreeTensor.*") for q in QUEUES}
without_the_barrier = without("PipeBarrier.*")
# fmt: off
MISUSES = {
    "used before DeQue": (without(r"a = left\.DeQue.*"), "Abs(", "still in its queue"),
    "used after FreeTensor": (changed(("DataCopy(Gm(out)", "sums.FreeTensor(c);\nDataCopy(Gm(out)")), "Gm(out)", "after FreeTensor"),
    "DeQue of nothing": (without(r"left\.EnQue.*"), "left.DeQue", "call EnQue first"),
    "an overflow": (changed(("right.EnQue(b);", "left.EnQue(left.AllocTensor<float>());")), "left.EnQue(left", "its depth is 1"),
    "freed twice": (changed(("right.FreeTensor(b);", "left.FreeTensor(a);  // Again.")), "Again", "already been freed"),
    "freed by another queue": (changed(("left.FreeTensor(a);", "right.FreeTensor(a);")), "right.FreeTensor(a)", "not come from this queue"),
    "no InitBuffer": (without(r"pipe\.InitBuffer\(sums.*"), "sums.AllocTensor", "call InitBuffer first"),
    "a pipe that was reset": (changed(("for (int", "pipe.Reset();\nfor (int")), "left.AllocTensor", "has been reset"),
    "too many events": (changed(("for (int", "for (int i = 0; i < 7; ++i) pipe.AllocEventID<HardEvent::MTE2_V>();\nfor (int")), "right.EnQue", "all 8 ids of event MTE2_V"),
}
# fmt: on
too_large = changed(("sums, arg[0], 1024", "sums, arg[0], 1 << 17"))
pooled = library.add("""
    TPipe pipe;
    TBufPool<TPosition::VECCALC> pools[2];
    pipe.InitBufPool(pools[0], 1024);
    pipe.InitBufPool(pools[1], 1024, pools[0]);
    for (int i = 0; i < 2; ++i) {
      TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> through;
      pools[i].InitBuffer(through, 1, 1024 + arg[0]);
      LocalTensor<float> tile = through.AllocTensor<float>();
      DataCopy(tile, Gm(x)[i * 256], 256);
      through.EnQue(tile);
      tile = through.DeQue<float>();
      DataCopy(Gm(out)[i * 256], tile, 256);
      through.FreeTensor(tile);
      if (!arg[1]) pools[i].Reset();
    }""")


@on_both_architectures
@pytest.mark.parametrize("buffers", [1, 2])
def test_queues_order_the_pipes(chip, buffers):
    x = integers(1024)
    assert torch.equal(run(right, buffers, chip=chip).result, x.abs() + 2 * x)


def test_a_second_buffer_lets_the_pipes_overlap():
    one, two = (run(right, buffers, 32).run.duration_ns for buffers in (1, 2))
    assert two < 0.9 * one


@on_both_architectures
@pytest.mark.parametrize("queue", QUEUES)
def test_removing_a_pair_of_enque_and_deque_is_a_race(chip, queue):
    finding = run(without_a_pair[queue], chip=chip).finding("race")
    assert ("V to MTE3" if queue == "sums" else "MTE2 to V") in finding.message


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize(("tiles", "message"), [(4, "would hang"), (1, "no FreeTensor ever")])
def test_removing_a_free_tensor_is_found_at_the_allocation(queue, tiles, message):
    finding = run(without_a_free[queue], tiles=tiles).finding("queue")
    assert message in finding.message
    assert f"{queue}.AllocTensor" in text_at(finding.source)


def test_removing_the_barrier_is_a_race_unless_the_compiler_puts_it_back():
    assert "Add(c" in text_at(run(without_the_barrier, chip=A2).finding("race").source)
    assert torch.equal(run(without_the_barrier, auto_sync=True).result, run(right).result)


@pytest.mark.parametrize("name", MISUSES)
def test_misuse_is_found_at_its_line(name):
    kernel, line, message = MISUSES[name]
    finding = run(kernel).finding("queue")
    assert line in text_at(finding.source)
    assert message in finding.message


def test_buffers_that_do_not_fit_are_refused_where_they_are_asked_for():
    assert "InitBuffer(sums" in text_at(run(too_large).finding("bounds").source)


def test_pools_share_memory_once_the_first_is_reset():
    x, out = integers(512), torch.empty(512)
    assert torch.equal(pooled(x, None, out).result, x)
    assert pooled(x, None, out, args=[0, 1]).finding("race").memory == "UB"
    assert "their pool ends at 1024" in pooled(x, None, out, args=[1]).finding("bounds").message
