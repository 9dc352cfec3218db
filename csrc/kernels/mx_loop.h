// The main loop for MXFP8 on Ascend 950. The cube applies the scales itself.
#pragma once

#include "kernels/form_checks.h"
#include "kernels/main_loop.h"
#include "kernels/mx_scales.h"

namespace npu_inductor {

struct ScalePair;
template <>
constexpr DType kDTypeOf<ScalePair> = DType::kScalePair;
template <>
constexpr DType kDTypeOf<float8_e4m3_t> = DType::kFloat8E4M3;
template <>
constexpr DType kDTypeOf<float8_e5m2_t> = DType::kFloat8E5M2;

namespace gemm {

template <class F>
struct MxLoop {
  using Form = F;
  using T = typename F::Element;

  static bool TakesShapes(const Matmul& matmul) {
    const int64_t pairs = CeilDiv<kPairDepth>(matmul.a.columns);
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand& b = F::template Get<Role::kWeight>(matmul, weight);
      const Operand& scales = F::template Get<Role::kScale>(matmul, weight);
      if (!HasShape(scales, Shaped(b.batches, pairs, b.columns))) return false;
    }
    const Operand& of_a = F::template Get<Role::kTokenScale>(matmul);
    return matmul.out.batches == 1 &&
           (F::kQuantises || HasShape(of_a, Shaped(1, matmul.a.rows, pairs)));
  }

  static const char* WhyNot(const Matmul& matmul, bool adds_bias) {
    const Tiling tiling = Tiling::Of(matmul);
    if (matmul.a.columns % kPairDepth != 0) return "k is not a multiple of 64";
    if (matmul.a.Transposed()) return "a is transposed";
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand& b = F::template Get<Role::kWeight>(matmul, weight);
      if (!b.Transposed() && b.columns / (1 + F::kIsMerged) % kTileStep<T> != 0) {
        return "b is not transposed, and n is not a multiple of 32";
      }
      for (const Operand& x : {F::template Get<Role::kScale>(matmul, weight),
                               F::template Get<Role::kTokenScale>(matmul)}) {
        if (!x.Exists()) continue;  // The prologue makes it.
        if (Min(x.row_stride, x.column_stride) != 1) return "a scale has no unit stride";
        if (Address(x) % x.element_bytes != 0) return "a scale starts within a pair";
      }
    }
    if (const char* reason = MainLoop<F>::WhyNot(matmul, adds_bias)) return reason;
    if (tiling.k % kPairDepth != 0 || tiling.l0_k % kPairDepth != 0 || tiling.matrices > 1 ||
        tiling.options & (kStagger | kCarry)) {
      return "the tiles' depths are not multiples of 64, or they stagger or take several matrices";
    }
    if (adds_bias && tiling.n * sizeof(float) > Arch::BIAS_SIZE) {
      return "the bias does not fit its table";
    }
    const uint32_t start = L1Plan<T>(tiling, adds_bias).bias.End();
    return ScalePlan(tiling, start).b.End() > Arch::L1_SIZE ? "the scales do not fit L1" : nullptr;
  }
};

}  // namespace gemm
}  // namespace npu_inductor
