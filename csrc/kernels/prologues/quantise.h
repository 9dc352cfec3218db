// npu_dynamic_quant before int8 products. All vector cores share the rows of `a`, and the cube
// cores meanwhile fetch their first weights.
#pragma once

#include "kernels/gemm.h"
#include "kernels/prologues/quantiser.h"

namespace npu_inductor::gemm {

template <class F>
struct Quantise : NoPrologue<F> {
  static constexpr bool kExists = true;

  static const char* WhyNot(const Matmul& matmul) {
    const Operand& a = matmul.a;
    if (a.batches > 1 || a.columns > kLongestQuantisedRow || (a.columns > 1 && a.Transposed())) {
      return "only one matrix of contiguous rows, of up to 49152 elements, is quantised";
    }
    return nullptr;
  }

  // The quantised rows, then their scales.
  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return matmul.a.rows * (Rows(matmul).row_stride + sizeof(float));
  }

  static int64_t Blocks(const Matmul& matmul) { return CeilDiv<2>(matmul.a.rows); }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    Quantiser<typename F::Given>().Run(matmul.a, Rows(matmul), Scales(matmul));
  }

  CATLASS_DEVICE static void Apply(Matmul& matmul) {
    matmul.extras[kMadeTokens] = Scales(matmul);
    matmul.a = Rows(matmul);
  }

 private:
  // They start on lines of L2.
  CATLASS_HOST_DEVICE static Operand Rows(const Matmul& matmul) {
    const Operand& a = matmul.a;
    return Operand::Dense<int8_t>(matmul.copies, 1, a.rows, a.columns, RoundUp<512>(a.columns));
  }

  CATLASS_DEVICE static Operand Scales(const Matmul& matmul) {
    const int64_t rows = matmul.a.rows;
    return Operand::Dense<float>(matmul.copies + Rows(matmul).batch_stride, 1, 1, rows, rows);
  }
};

}  // namespace npu_inductor::gemm
