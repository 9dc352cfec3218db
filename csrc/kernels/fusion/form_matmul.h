// The kernels for a `Form`: several weights, int8, and groups along m.
#pragma once

#include "kernels/fusion/dequantise.h"
#include "kernels/fusion/driver.h"
#include "kernels/fusion/form_checks.h"
#include "kernels/ring.h"

namespace npu_inductor::fusion {

// Each product is an output as it leaves the cube, so no vector core starts.
template <class F>
struct DirectMatmul : FormKernel<F> {
  using T = typename F::Element;

  static const char* WhyNot(const Matmul& matmul) {
    // The block loop pads what it transposes, and an output has no room for that.
    bool is_padded = matmul.a.Transposed() && matmul.a.rows % kTileStep<T> != 0;
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand& b = F::B(matmul, weight);
      is_padded |= !b.Transposed() && b.columns % kTileStep<T> != 0;
    }
    if (F::kIsInt8 && is_padded) return "an int32 output needs whole fractals of 32 by 32";
    return FormKernel<F>::WhyNot(matmul);
  }

  static aclError Launch(const Call& call) {
    return Enqueue<DirectMatmul>(call, FormKernel<F>::MostTiles(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    if constexpr (g_coreType == AscendC::AIC) {
      Sink sink{matmul};
      BlockLoop<T, Sink>(matmul, BiasOnCube<F>(matmul), sink).Run(WeightTasks<F>(matmul));
    }
  }

 private:
  struct Sink {
    const Matmul& matmul;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) const {
      DirectSink<typename F::Output>{F::NthOutput(matmul, task.weight)}.Store(task, l0c, unit_flag);
    }
  };
};

// The vector cores run `Tree`, a Driver, on the products: int32 sums, or floats already rounded.
template <class F, class Tree>
struct TreeMatmul : FormKernel<F> {
  using T = typename F::Element;
  using Slots = Ring<T, std::conditional_t<F::kIsInt8, int32_t, T>, F::kProducts>;
  static constexpr bool kCrossCoreFlags = true;

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return Slots::WorkspaceBytes(matmul, FormKernel<F>::MostTiles(matmul));
  }

  static aclError Launch(const Call& call) {
    return Enqueue<TreeMatmul>(call, FormKernel<F>::MostTiles(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    Slots::template Run<Tree>(matmul, BiasOnCube<F>(matmul), WeightTasks<F>(matmul));
  }
};

// Where a step stores: output number `kNth`, or that of the chunk's own weight.
template <class F, uint32_t kNth>
struct NthOutput {
  CATLASS_DEVICE static const Operand& Of(const Chunk& chunk) {
    return F::NthOutput(chunk.matmul, chunk.weight + kNth);
  }
};

}  // namespace npu_inductor::fusion
