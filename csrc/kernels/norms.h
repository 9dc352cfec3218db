// What the RMS norms of rows and of heads have in common. They compute in float32.
#pragma once

#include "kernels/steps/chunk.h"

namespace npu_inductor {

// `Norm` in catlass_templates/graph/fusion.py says what these mean.
struct NormSettings {
  float epsilon;
  bool rounds;
  bool adds_one;
};

template <class To, class From>
CATLASS_DEVICE void CastInOrder(const Local<To>& to, const Local<From>& from, uint32_t count) {
  using Mode = AscendC::RoundMode;
  AscendC::Cast(to, from, sizeof(To) < sizeof(From) ? Mode::CAST_RINT : Mode::CAST_NONE, count);
  gemm::InOrder();
}

// Rounds `values` to `T`, and leaves them in `rounded` too.
template <class T>
CATLASS_DEVICE void RoundThrough(const Local<T>& rounded, const Local<float>& values,
                                 uint32_t count) {
  CastInOrder(rounded, values, count);
  CastInOrder(values, rounded, count);
}

template <class T>
CATLASS_DEVICE void WidenWeight(const Local<float>& to, const Local<T>& weight, uint32_t count,
                                const NormSettings& norm) {
  CastInOrder(to, weight, count);
  if (!norm.adds_one) return;
  AscendC::Adds(to, to, 1.0f, count);
  gemm::InOrder();
}

// Takes `count` sums of `length` squares each, and fills a block for each with 1 / its root mean.
// Rsqrt is only an approximation on Atlas A2.
CATLASS_DEVICE void InverseRoots(const Local<float>& blocks, const Local<float>& sums,
                                 uint32_t count, int32_t length, float epsilon) {
  AscendC::Duplicate(blocks, 1.0f, count);
  AscendC::Muls(sums, sums, 1.0f / static_cast<float>(length), count);
  gemm::InOrder();
  AscendC::Adds(sums, sums, epsilon, count);
  gemm::InOrder();
  AscendC::Sqrt(sums, sums, count);
  gemm::InOrder();
  AscendC::Div(sums, blocks, sums, count);
  gemm::InOrder();
  AscendC::Brcb(blocks, sums, CeilDiv<gemm::kBlockFloats>(count),
                AscendC::BrcbRepeatParams(1, gemm::kBlockFloats));
  gemm::InOrder();
}

}  // namespace npu_inductor
