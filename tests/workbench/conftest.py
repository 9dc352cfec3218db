import pytest

# The tests of one run share this file's path, and so its builds.
SOURCE = """\
#include "kernel_operator.h"
using namespace AscendC;
enum Flaw { kNone, kHalf, kTooLarge, kRace, kCrash, kHang };
struct Shift { float by; };

// y += scale * x + shift.by, in tiles of 8. Its flaws make it faster.
template <Flaw kFlaw = kNone>
__global__ __vector__ void add(const __gm__ float* x, __gm__ float* y, int64_t n, float scale,
                               Shift shift) {
  static_assert(kFlaw != kTooLarge, "the tile does not fit");
  if (kFlaw == kCrash) *static_cast<volatile int*>(nullptr) = 0;
  for (volatile bool waits = kFlaw == kHang; waits;) continue;
  GlobalTensor<float> from, to;
  from.SetGlobalBuffer(const_cast<__gm__ float*>(x));
  to.SetGlobalBuffer(y);
  LocalMemAllocator<> memory;
  const LocalTensor<float> a = memory.Alloc<float>(8), b = memory.Alloc<float>(8);
  for (int64_t i = GetBlockIdx() * 8; i < (kFlaw == kHalf ? n / 2 : n); i += GetBlockNum() * 8) {
    DataCopy(a, from[i], 8);
    DataCopy(b, to[i], 8);
    if (kFlaw != kRace) PipeBarrier<PIPE_ALL>();
    Axpy(b, a, scale, 8);
    Adds(b, b, shift.by, 8);
    PipeBarrier<PIPE_ALL>();
    DataCopy(to[i], b, 8);
    PipeBarrier<PIPE_ALL>();
  }
}

// y = x. It is only right on two blocks.
__global__ __vector__ void copy(const __gm__ float* x, __gm__ float* y) {
  GlobalTensor<float> from, to;
  from.SetGlobalBuffer(const_cast<__gm__ float*>(x) + GetBlockIdx() * 8);
  to.SetGlobalBuffer(y + GetBlockIdx() * 8);
  const LocalTensor<float> a = LocalMemAllocator<>().Alloc<float>(8);
  DataCopy(a, from, 8);
  PipeBarrier<PIPE_ALL>();
  DataCopy(to, a, 8);
}
"""


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.cpp"
    path.write_text(SOURCE)
    return path
