// What becomes of a `Gemm`'s sums. `Run` takes whole ones from the main loop. Where a schedule cuts
// k into ranges, the `Adder` takes their parts instead.
#pragma once

#include "kernels/cube_adder.h"
#include "kernels/form_checks.h"
#include "kernels/low_rank.h"
#include "kernels/ring.h"

namespace npu_inductor::gemm {

// With `kScalesLater`, the vector cores apply alpha, beta and any bias. Without, there is at most a
// row of bias for each weight, which the cube adds unless its sums are integers.
template <class F, bool kScalesLater>
struct Scaling {
  static const char* WhyNot(const Matmul& matmul) {
    if (kScalesLater) {
      return matmul.bias.column_stride > 1 ? "the bias's rows are neither contiguous nor constant"
                                           : nullptr;
    }
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand& bias = F::template Get<Role::kBias>(matmul, weight);
      if (matmul.alpha != 1 || (bias.Exists() && matmul.beta != 1)) return "alpha or beta is not 1";
      if (bias.row_stride != 0) return "the bias is not one contiguous row";
      if (IsGapped(bias)) return "the bias is not contiguous";
    }
    return nullptr;
  }

  // One of the biases that the cube adds, for the block loop to make room for. It may be absent.
  CATLASS_HOST_DEVICE static const Operand& BiasOnCube(const Matmul& matmul) {
    for (uint32_t weight = 0; !kScalesLater && !F::kIsInt8 && weight < F::kWeights; ++weight) {
      const Operand& bias = F::template Get<Role::kBias>(matmul, weight);
      if (bias.Exists()) return bias;
    }
    return matmul.extras[kNowhere];
  }
};

// Each product is an output as it leaves the cube.
template <class F, class AdderOfParts = CubeAdder<typename F::Output>>
struct Direct : Scaling<F, false> {
  using T = typename F::Element;
  using Adder = AdderOfParts;
  static constexpr bool kUsesRing = false;

  struct Sink {
    const Matmul& matmul;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) const {
      const Operand& out = F::template Get<Role::kOutput>(matmul, task.weight);
      DirectSink<typename F::Output>{out}.Store(task, l0c, unit_flag);
    }
  };

  static const char* WhyNot(const Matmul& matmul) {
    // The block loop pads what it transposes, and an output has no room for that.
    const bool is_padded = (matmul.a.Transposed() && matmul.a.rows % kTileStep<T> != 0) ||
                           (!matmul.b.Transposed() && matmul.b.columns % kTileStep<T> != 0);
    if (F::kIsInt8 && is_padded) return "an int32 output needs whole fractals of 32 by 32";
    return Scaling<F, false>::WhyNot(matmul);
  }

  CATLASS_HOST_DEVICE static int64_t WorkspaceBytes(const Matmul&, int64_t) { return 0; }

  template <class Tasks>
  CATLASS_DEVICE static void Run(const Matmul& matmul, Tasks tasks) {
    if constexpr (RunsOn(Side::kCube)) {
      Sink sink{matmul};
      BlockLoop<T, Sink, TermsOf<F>>(matmul, Direct::BiasOnCube(matmul), sink).Run(tasks);
    }
  }
};

// The vector cores run `Tree`, a Driver. Whole sums reach them through the ring, as `Sum`.
template <class F, class Sum, class Tree>
struct Steps : Scaling<F, Tree::kScales> {
  using Adder = Tree;
  using Slots = Ring<typename F::Element, Sum, F::kProducts>;
  static constexpr bool kUsesRing = true;

  CATLASS_HOST_DEVICE static int64_t WorkspaceBytes(const Matmul& matmul, int64_t blocks) {
    return Slots::WorkspaceBytes(matmul, blocks);
  }

  template <class Tasks>
  CATLASS_DEVICE static void Run(const Matmul& matmul, Tasks tasks) {
    Slots::template Run<Tree, TermsOf<F>>(matmul, Steps::BiasOnCube(matmul), tasks);
  }
};

}  // namespace npu_inductor::gemm
