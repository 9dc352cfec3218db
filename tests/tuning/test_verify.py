import contextlib
import dataclasses

import pytest
import torch

from catlass_templates import DType, Problem, Strides
from torch_npu_inductor.tuning.choices import Choice, VendorChoice
from torch_npu_inductor.tuning.measure.bench import LocalBench, Rejected, Trial

PADDED = dataclasses.replace(Problem.dense(24, 40, 2048, op="addmm"), out=Strides(0, 48, 1))


class Scripted(Choice):
    """Computes the right answer in float64, then does `mischief`."""

    backend, name = "catlass", None

    def __init__(self, mischief):
        self.name, self.mischief = f"scripted_{id(self)}", mischief

    def build(self):
        pass

    def bind(self, problem, operands):
        def launch():
            bias, a, b = (tensor.cpu().double() for tensor in operands.aten_inputs)
            operands.out.copy_(torch.addmm(bias, a, b).to(operands.out.dtype))
            self.mischief(operands)

        return contextlib.nullcontext(launch)


def beside(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


MISCHIEF = {
    "one output off": (lambda o: o.out[5, 7].add_(0.02), "1 of 960 outputs differ"),
    "an output unwritten": (lambda o: o.out[-1, -1].fill_(torch.nan), "such as nan"),
    "no bias": (lambda o: o.out.sub_(o.bias), "outputs differ"),
    "last of k left out": (lambda o: o.out.sub_(o.a[:, -1:] * o.b[-1:]), "outputs differ"),
    "reads past an input": (lambda o: o.out.add_(0 * beside(o.bias, 40)), "such as nan"),
    "writes before": (lambda o: beside(o.out, -1).zero_(), "1 elements outside"),
    "writes between rows": (lambda o: beside(o.out, 40).zero_(), "1 elements outside"),
    "writes after": (lambda o: beside(o.out, 24 * 48).zero_(), "1 elements outside"),
    "writes to an input": (lambda o: o.b[3].zero_(), "wrote to its inputs"),
}


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
@pytest.mark.parametrize("mischief, finding", MISCHIEF.values(), ids=MISCHIEF)
def test_a_wrong_kernel_is_rejected_and_does_not_spoil_the_next(device, mischief, finding):
    with contextlib.closing(LocalBench(Trial(PADDED), torch.device(device))) as bench:
        bench.admit(VendorChoice.of(PADDED))
        with pytest.raises(Rejected, match=finding):
            bench.admit(Scripted(mischief))
        bench.admit(Scripted(lambda _: None))


@pytest.mark.parametrize("allow_hf32", [False, True])
def test_a_short_mantissa_passes_for_fp32_only_where_hf32_is_allowed(allow_hf32):
    problem = dataclasses.replace(PADDED, dtype=DType.FLOAT32, allow_hf32=allow_hf32)
    expectation = contextlib.nullcontext() if allow_hf32 else pytest.raises(Rejected)
    with contextlib.closing(LocalBench(Trial(problem), torch.device("cpu"))) as bench, expectation:
        bench.admit(Scripted(lambda o: o.out.copy_(torch.addmm(o.bias, o.a.half().float(), o.b))))
