"""`load_kernel` refuses tensors that a kernel would misread, and tells autograd of its writes."""

import os

import pytest
import torch
from kernel_harness import in_fractals
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from torch_npu_inductor import load_kernel
from torch_npu_inductor.simulator import ascendc
from torch_npu_inductor.workbench import BadArgument, BadKernel, BadWrite, NoDerivative
from torch_npu_inductor.workbench.source import source_of

SOURCE = """\
#include "kernel_operator.h"
#include "offset.h"
// y[i] = x[i * step] + OFFSET, for four elements of four bytes.
__global__ __vector__ void gather(const __gm__ void* x, GM_ADDR y, GM_ADDR spare, int32_t step) {
  AscendC::GlobalTensor<float> from, to;
  from.SetGlobalBuffer((__gm__ float*)x);
  to.SetGlobalBuffer((__gm__ float*)y);
  for (int i = 0; i < 4; ++i) to.SetValue(i, from.GetValue(i * step) + OFFSET);
  AscendC::DataCacheCleanAndInvalid<float, AscendC::CacheLine::ENTIRE_DATA_CACHE>(to);
}
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd") / os.fsdecode(b'\xff "\n\\\t$#: \xe3\x80\x80')
    folder.mkdir()
    (folder / "offset.h").write_text("#define OFFSET 0\n")
    (folder / "gather.cpp").write_text(SOURCE)
    return folder / "gather.cpp"


@pytest.fixture(scope="module")
def gather(path):
    return load_kernel(path, "gather")[1]


def ones(*shape, **options):
    return torch.ones(shape or 4, device="npu", **options)


def test_a_header_in_a_folder_with_any_name_is_built_again(path, gather):
    header, y = path.with_name("offset.h"), ones()
    header.write_text("#define OFFSET 5\n")
    try:
        load_kernel(path, "gather")[1](ones(), y, None, 1)
    finally:
        header.write_text("#define OFFSET 0\n")
    assert y.tolist() == [6] * 4


def freed():
    tensor = ones()
    tensor.untyped_storage().resize_(0)
    return tensor


MISREAD = {
    "transposed": (lambda: ones(4, 4).T, r"not contiguous.*strided=\['x'\]"),
    "expanded": (lambda: ones(1).expand(4), "not contiguous"),
    "in fractals": (lambda: in_fractals(ones(16, 16).half()), r"npu_format_cast\(x, 2\)"),
    "a row of fractals": (lambda: in_fractals(ones(32, 32).half())[1], "in FRACTAL_NZ"),
    "negated": (lambda: ones()._neg_view(), "resolve_neg"),
    "conjugated": (lambda: torch.view_as_complex(ones(4, 2)).conj(), "resolve_conj"),
    "fake": (lambda: FakeTensorMode().from_tensor(ones()), "a FakeTensor"),
    "a wrapper": (lambda: TwoTensor(ones(), ones()), "a TwoTensor"),
    "freed": (freed, "freed"),
}


@pytest.mark.parametrize("make, message", MISREAD.values(), ids=MISREAD)
def test_a_tensor_that_would_be_misread_is_refused_with_its_fix(gather, make, message):
    x, y = make(), torch.zeros(4, device="npu")
    with pytest.raises(BadArgument, match=message):
        gather(x, y, None, 1)
    assert y._version == 0 and not y.any()


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_transforms_tensor_is_refused(gather, transform):
    with pytest.raises(BadArgument, match="plain tensor"):
        transform(lambda x: gather(x, ones(), None, 1))(ones(2, 4))


def test_a_kernel_may_take_strides_but_writes_no_element_twice(path):
    gather, y = load_kernel(path, "gather", strided=["x", 2])[1], ones()
    matrix = torch.arange(12.0, device="npu").view(4, 3)
    gather(matrix[:, 1], y, matrix[:, 2], 3)
    assert y.tolist() == [1, 4, 7, 10]
    gather(matrix[2, 2].expand(4), y, None, 0)
    assert y.tolist() == [8] * 4
    for overlapping in ones(1).expand(4), ones(8).unfold(0, 4, 2):
        with pytest.raises(BadArgument, match=r"spare .* may share memory"):
            gather(ones(), y, overlapping, 1)
    with pytest.raises(BadArgument, match=r"y .* not contiguous"):
        gather(ones(), matrix[:, 0], None, 1)


def test_a_kernel_for_fractals_takes_whole_ones_and_nothing_else(path):
    gather, y = load_kernel(path, "gather", fractal_nz="x")[1], ones()
    plain = torch.arange(1024.0, device="npu").view(32, 32)
    gather(in_fractals(plain), y, None, 16)
    assert y.tolist() == [0, 32, 64, 96]
    for wrong in plain, in_fractals(plain)[16:], in_fractals(plain).view(16, 64):
        with pytest.raises(BadArgument, match="x as: tensor in FRACTAL_NZ"):
            gather(wrong, y, None, 16)


def test_an_output_may_be_an_input_but_not_overlap_one_in_part(gather):
    x = ones(8)
    gather(x, x.view(2, 4), None, 1)
    gather(x[:4], x[4:], None, 1)
    with pytest.raises(BadArgument, match="overlaps x"):
        gather(x[:4], x[1:5], None, 1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"writes": ["z"]}, r"no tensor of gather.*\['x', 'y', 'spare'\]"),
        ({"strided": [3]}, "no tensor"),
        ({"strided": True}, "a list of names"),
        ({"writes": ["x"]}, "declares const"),
    ],
)
def test_the_options_name_tensors(path, options, message):
    with pytest.raises(BadKernel, match=message):
        load_kernel(path, "gather", **options)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_spoils_a_saved_tensor_and_a_read_does_not(gather, mode):
    weight, read, written = ones(requires_grad=True), ones(), ones(8)
    intact, spoilt = (weight * read).sum(), (weight * written[:4]).sum()
    with mode():
        gather(read, written[4:], None, 1)
    intact.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()


def test_a_write_in_a_compiled_graph_counts_too(gather):
    y = ones()
    launch = torch.compile(lambda x: gather(x, y, None, 1), backend="aot_eager", fullgraph=True)
    launch(ones() * 2)
    assert y.tolist() == [2] * 4 and y._version > 0


def test_writes_says_that_the_rest_are_only_read(path, gather):
    told, spare = load_kernel(path, "gather", writes=["y"])[1], ones()
    told(ones(), ones(), spare, 1)
    assert spare._version == 0
    gather(ones(), ones(), spare, 1)
    assert spare._version == 1


def test_the_simulator_finds_a_write_that_was_denied(path):
    with ascendc.simulate(checks=True, collect=True) as runs:
        load_kernel(path, "gather", writes=[])[1](ones(), ones(), None, 1)
    assert runs[0].findings[0].memory == "y"


def test_what_torch_would_not_write_in_place_is_refused(gather):
    leaf = torch.nn.Parameter(ones(8))
    with torch.inference_mode():
        inferred = ones()
        gather(ones(), inferred, None, 1)
    for target in leaf, leaf[4:], inferred, (leaf * 2).view(2, 4).unbind()[0]:
        with pytest.raises(RuntimeError):
            target.add_(1)
        with pytest.raises(BadWrite, match=r"may write to y.*declare it const"):
            gather(ones() * 2, target, None, 1)
    with torch.no_grad():
        gather(ones() * 3, leaf, None, 1)
    assert leaf.tolist() == [3] * 4 + [1] * 4


def test_a_gradient_never_passes_a_write_in_silence(gather):
    leaf = ones(8, requires_grad=True)
    overwritten, partly, output = leaf * 2, leaf * 2, ones()
    gather(ones(), overwritten, partly[:4], 1)
    gather(leaf, output, None, 1)
    for tensor in overwritten, partly, output + leaf[:4]:
        with pytest.raises(NoDerivative, match=r"torch\.autograd\.Function"):
            tensor.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NoDerivative, match="tangent"):
        gather(forward_ad.make_dual(ones(), ones()), ones(), None, 1)


def test_a_function_gives_a_kernel_its_derivative(gather):
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            gather(x, y := torch.empty_like(x), None, 1)
            return y

        @staticmethod
        def backward(context, gradient):
            return Copy.apply(gradient.contiguous())

    leaf = ones(requires_grad=True)
    (Copy.apply(leaf) * 3).sum().backward()
    assert leaf.grad.tolist() == [3] * 4


@pytest.mark.parametrize(
    "note, encoding",
    [
        *((note, "utf-8") for note in ("é", "© ≈ ½", "方方", "coding: latin-1 ✓")),
        *(("每个核处理一行", name) for name in ("utf-8-sig", "utf-16", "gbk")),
        ("方方", "gbk"),
        ("café au lait", "latin-1"),
    ],
)
def test_a_files_text_stays_as_it_was_written(tmp_path, note, encoding):
    text = f'//{note}\n__global__ void a() {{ printf("{note} "); }}\n'
    (tmp_path / "a.cpp").write_bytes(text.encode(encoding))
    assert source_of(tmp_path / "a.cpp", "a", "vector", True)[0].text.count(note) == 2


def test_a_signature_that_is_known_is_checked_as_a_new_one(gather):
    x, spare = ones(8), ones()
    for _ in range(2):
        gather(x[:4], x[4:], spare, 1)
    assert spare._version == 2
    with torch.inference_mode():
        inferred = ones()
    for y in x[1:5], freed(), inferred, ones(requires_grad=True):
        with pytest.raises(BadArgument):
            gather(x[:4], y, spare, 1)
    for step in 1.0, 2**64 + 1, -(2**64) + 1:
        with pytest.raises(BadArgument):
            gather(x[:4], x[4:], spare, step)
    with forward_ad.dual_level(), pytest.raises(NoDerivative, match="tangent"):
        gather(forward_ad.make_dual(ones(), ones()), ones(), spare, 1)
    assert spare._version == 2
