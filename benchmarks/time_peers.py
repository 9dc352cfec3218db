"""Times CATLASS's own examples and the kernels that torch_npu offers, beside ours.

    python benchmarks/time_peers.py CATLASS_CHECKOUT SHAPES [--peers PATTERN] [--candidates N]

SHAPES is MxNxK or a file of them, such as benchmarks/peer_shapes.csv. All times are simulated, in
fp16 from a cold L2, and no values are computed: judge_simulator.py checks those. Our kernels were
developed against this clock, and the peers' were not. It needs clang++ 16 or later.
"""

import argparse
import dataclasses
import functools
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import sample_build
import samples
import torch
from samples import Sample

from catlass_templates import DType, Problem, candidates
from catlass_templates.operands import is_transposed
from torch_npu_inductor.cli.shapes import read_problems
from torch_npu_inductor.native import kernel_text
from torch_npu_inductor.native.builder import CompileError
from torch_npu_inductor.simulator import ascendc, runtime
from torch_npu_inductor.toolchain import Kernel

CHIP = sample_build.CHIPS[2201]
# Basic, optimised, split-K and stream-K.
EXAMPLES = "^(00|06|09|37)_"
# The preloading block divides by zero for a result that it does not use, which the host traps.
_NO_TRAP = (r"% kTileCountNext", "% (kTileCountNext ? kTileCountNext : 1)")
_NO_REFERENCE = (r"golden::(FillRandomData|ComputeMatmul)\b[^;]*;", "")
# torch_npu's own wrapper, as a program.
_OFFER = """\
{includes}
using namespace Catlass;
using namespace tla;
int main(int, char** sizes) {{
  const uint32_t M = atoi(sizes[1]), N = atoi(sizes[2]), K = atoi(sizes[3]), aicCoreNum = {cores};
  aclrtStream stream;
  aclInit(nullptr), aclrtSetDevice(0), aclrtCreateStream(&stream);
  auto allocate = [](size_t bytes) {{
    void* address;
    aclrtMalloc(&address, bytes + 1, ACL_MEM_MALLOC_HUGE_FIRST);
    return static_cast<uint8_t*>(address);
  }};
  uint8_t *deviceA = allocate(2ull * M * K), *deviceB = allocate(2ull * N * K);
  uint8_t *deviceC = allocate(2ull * M * N), *deviceBias = nullptr;
  {body}
  typename GemmKernel::Arguments arguments{{{arguments}}};
  Gemm::Device::DeviceGemm<GemmKernel> gemm;
  if (gemm.CanImplement(arguments) != Status::kSuccess) return 1;
  gemm.Initialize(arguments, allocate(gemm.GetWorkspaceSize(arguments)));
  gemm(stream, aicCoreNum);
  return aclrtSynchronizeStream(stream);
}}
"""


def examples(checkout: Path, problem: Problem) -> Iterator[Sample]:
    """As they are, but for the operands' layouts and the reference that they compute."""
    layouts = [
        (
            rf"(using Layout{name} = layout::)\w+",
            rf"\1{'Column' if is_transposed(*operand) else 'Row'}Major",
        )
        for name, operand in (("A", (problem.a, problem.k)), ("B", (problem.b, problem.n)))
    ]
    for sample in samples.find(checkout, EXAMPLES, 2201, None, False):
        edits = {sample.sources[0]: [*layouts, _NO_REFERENCE], "block_mmad_preload.hpp": [_NO_TRAP]}
        yield dataclasses.replace(sample, name=f"example {sample.name}", edits=edits)


def offers(checkout: Path, problem: Problem, work: Path) -> Iterator[Sample]:
    """From torch_npu's generator, which is the checkout's catlass_cppgen."""
    if (generator := str(checkout / "python/catlass_cppgen")) not in sys.path:
        sys.path.append(generator)
    from catlass_cppgen.common.data_type import DataType
    from catlass_cppgen.common.op_tensor import OpTensor
    from catlass_cppgen.op import gemm
    from torch_npu._inductor.codegen.catlass import catlass_utils

    gemm._CORE_NUM = CHIP.cube_cores  # On a card, Triton's driver gives it.
    m, n, k, half = problem.m, problem.n, problem.k, DataType.from_dtype(torch.float16)
    operands = [
        OpTensor.from_shape_stride(shape=shape, stride=tuple(strides[1:]), dtype=half)
        for shape, strides in (((m, k), problem.a), ((k, n), problem.b))
    ]
    for name, offer in {op.gen_kernel_name(): op for op in catlass_utils.gen_ops(operands)}.items():
        folder = Path(tempfile.mkdtemp(dir=work))
        body = (
            offer.gen_input_template() + offer.gen_kernel_template() + offer.gen_layout_template()
        )
        text = _OFFER.format(
            includes=offer.gen_includes(),
            cores=CHIP.cube_cores,
            body=body,
            arguments=offer.gen_params_device(),
        )
        (folder / "offer.cpp").write_text(text)
        cores = kernel_text.CORES["mixed" if offer.is_mix else "cube"]
        yield Sample(
            f"torch_npu {name}", folder, 2201, ["offer.cpp"], [], [checkout / "include"], cores
        )


class Peers:
    """Builds each distinct program once."""

    def __init__(self, work: Path) -> None:
        self._work = work
        self._built: dict[object, Path | str] = {}

    def time_us(self, sample: Sample, problem: Problem) -> float | str:
        """Or why there is none."""
        key = (sample.folder / sample.sources[0]).read_text(), repr(sample.edits)
        if key not in self._built:
            try:
                self._built[key] = sample_build.build(
                    sample, Path(tempfile.mkdtemp(dir=self._work)), "-O0"
                )
            except CompileError as error:
                self._built[key] = (
                    f"does not build: {str(error).partition('error: ')[2].splitlines()[0]}"
                )
        if isinstance(library := self._built[key], str):
            return library
        sized = dataclasses.replace(
            sample, arguments=[*map(str, (problem.m, problem.n, problem.k))]
        )
        outcome = sample_build.run(sized, library, self._work, timing_only=True)
        if outcome.findings or not outcome.times_us:
            return f"does not run: {outcome.findings[0][1] if outcome.findings else outcome.output}"
        return sum(outcome.times_us)


loaded = functools.cache(Kernel)


def ours(problem: Problem, count: int) -> Iterator[tuple[float, str]]:
    m, n, k = problem.m, problem.n, problem.k
    out, a, b = (
        torch.empty_strided(shape, strides[1:], dtype=torch.float16, device="npu")
        for shape, strides in (((m, n), problem.out), ((m, k), problem.a), ((k, n), problem.b))
    )
    for config in candidates(problem, CHIP).fitting[:count]:
        kernel = loaded(config.source(problem, CHIP), CHIP)
        with ascendc.simulate(timing_only=True, chip=CHIP) as runs:
            runtime.load().npuSimL2Clear(0)
            kernel.run(out, a, b)
        yield sum(run.duration_ns for run in runs) / 1e3, config.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("shapes")
    parser.add_argument("--peers", default="", help="a regular expression for the peers' names")
    parser.add_argument("--candidates", type=int, default=16, help="of ours, for each shape")
    given = parser.parse_args()
    checkout, problems = given.checkout.resolve(), read_problems(given.shapes)
    if any(each.op != "mm" or each.dtype is not DType.FLOAT16 for each in problems):
        raise SystemExit("The examples compute only mm in float16. Leave other rows out.")
    print(f"Simulated µs on {CHIP.name}, fp16, cold L2, launch included.")
    ratios = []
    with tempfile.TemporaryDirectory() as work:
        peers = Peers(Path(work))
        for problem in problems:
            our_us, name = min(ours(problem, given.candidates))
            print(f"{problem.m}x{problem.n}x{problem.k}\n{our_us:10.1f}  ours, {name}", flush=True)
            times = []
            for sample in (*examples(checkout, problem), *offers(checkout, problem, Path(work))):
                if not re.search(given.peers, sample.name):
                    continue
                time = peers.time_us(sample, problem)
                if isinstance(time, str):
                    print(f"{'':10}  {sample.name} {time}", flush=True)
                else:
                    times.append(time)
                    print(f"{time:10.1f}  {sample.name}", flush=True)
            ratios += [our_us / min(times)] if times else []
    if not ratios:
        raise SystemExit(
            "No peer ran. See the reasons above; if there are none, --peers matched no name, "
            "such as 'example 00_basic'."
        )
    print(f"Our time over the best peer's, on {len(ratios)} of {len(problems)} shapes: ", end="")
    print(f"{geometric_mean(ratios):.3f} in the geometric mean, {max(ratios):.3f} at worst.")


if __name__ == "__main__":
    main()
