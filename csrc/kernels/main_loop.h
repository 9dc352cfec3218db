// The main loop as a part of a `Gemm`: the block loop, on the weights of a `Form`.
#pragma once

#include "kernels/low_rank.h"

namespace npu_inductor::gemm {

template <class F>
struct MainLoop {
  using Form = F;

  static bool TakesShapes([[maybe_unused]] const Matmul& matmul) {
    if constexpr (F::kHasTerms) return LowRank<F>::TakesShapes(matmul);
    return true;
  }

  static const char* WhyNot(const Matmul& matmul, bool adds_bias) {
    if (F::kIsMerged && matmul.b.panel != 0 && matmul.out.columns % matmul.b.panel != 0) {
      return "the halves of b meet within a fractal";
    }
    using T = typename F::Element;
    const Tiling tiling = Tiling::Of(matmul);
    if (const char* reason = WhyNotTiling<T>(tiling, adds_bias)) return reason;
    if constexpr (F::kHasTerms) {
      return LowRank<F>::WhyNot(matmul, L1Plan<T>(tiling, adds_bias).bias.End());
    }
    return nullptr;
  }
};

}  // namespace npu_inductor::gemm
