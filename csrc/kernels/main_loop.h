// The main loop as a part of a `Gemm`: the block loop, on the weights of a `Form`.
#pragma once

#include "kernels/block_loop.h"
#include "kernels/form.h"

namespace npu_inductor::gemm {

template <class F>
struct MainLoop {
  using Form = F;

  static bool TakesShapes(const Matmul&) { return true; }

  static const char* WhyNot(const Matmul& matmul, bool adds_bias) {
    if (F::kIsMerged && matmul.b.panel != 0 && matmul.out.columns % matmul.b.panel != 0) {
      return "the halves of b meet within a fractal";
    }
    return WhyNotTiling<typename F::Element>(Tiling::Of(matmul), adds_bias);
  }
};

}  // namespace npu_inductor::gemm
