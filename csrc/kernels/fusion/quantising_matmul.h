// npu_dynamic_quant and the int8 matmuls that follow it. All vector cores share the rows of `a`,
// and the cube cores meanwhile fetch their first weights.
#pragma once

#include "kernels/fusion/form_matmul.h"
#include "kernels/fusion/quantiser.h"

namespace npu_inductor::fusion {

template <class F, class Tree>
class QuantisingMatmul : public FormKernel<F> {
 public:
  static constexpr bool kCrossCoreFlags = true;
  static constexpr Start kStart = Start::kInBatch;

  static const char* WhyNot(const Matmul& matmul) {
    const Operand& a = matmul.a;
    if (a.batches > 1 || a.columns > kLongestQuantisedRow || (a.columns > 1 && a.Transposed())) {
      return "only one matrix of contiguous rows, of up to 49152 elements, is quantised";
    }
    return FormKernel<F>::WhyNot(matmul);
  }

  // The ring's slots, then the quantised rows, then their scales.
  static int64_t WorkspaceBytes(const Matmul& matmul) {
    const int64_t row_bytes = Pitch(matmul) + sizeof(float);
    return Multiplication::WorkspaceBytes(matmul) + matmul.a.rows * row_bytes;
  }

  static aclError Launch(Call call) {
    Matmul& matmul = call.matmul;
    const int64_t rows = matmul.a.rows, pitch = Pitch(matmul);
    GM_ADDR quantised = matmul.workspace + Multiplication::WorkspaceBytes(matmul);
    matmul.extras[F::kUnquantised] = matmul.a;
    matmul.extras[F::kTokens] = Operand::Dense<float>(quantised + rows * pitch, 1, 1, rows, rows);
    matmul.a = Operand::Dense<int8_t>(quantised, 1, rows, matmul.a.columns, pitch);
    if constexpr (kHasBatchMode) {
      const int64_t tiles = FormKernel<F>::MostTiles(matmul);
      return Enqueue<QuantisingMatmul>(call, Max(tiles, CeilDiv<2>(rows)));
    } else {
      const aclError error = Enqueue<Quantisation>(call, CeilDiv<2>(rows));
      return error != ACL_SUCCESS ? error : Multiplication::Launch(call);
    }
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    Quantisation::Run(matmul);
    if constexpr (RunsOn(Side::kVector)) HandOver<Side::kVector, Side::kCube>();
    Multiplication::Slots::template Run<Tree, Prologue>(matmul, Operand{}, WeightTasks<F>(matmul));
  }

 private:
  using Multiplication = TreeMatmul<F, Tree>;

  // Rows start on lines of L2.
  static int64_t Pitch(const Matmul& matmul) { return RoundUp<512>(matmul.a.columns); }

  struct Quantisation : KernelBase<int8_t> {
    static constexpr bool kWritesAllOfOut = false;

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      if constexpr (RunsOn(Side::kVector)) {
        const Operand* extras = matmul.extras;
        Quantiser<typename F::Given>().Run(extras[F::kUnquantised], matmul.a, extras[F::kTokens]);
      }
    }
  };

  struct Prologue {
    bool is_over = false;

    CATLASS_DEVICE void AwaitA() {
      if (!is_over) HandOver<Side::kVector, Side::kCube>();
      is_over = true;
    }
  };
};

}  // namespace npu_inductor::fusion
