// The vendor's dynamic quantiser before 8-bit products. All vector cores share the rows of `a`, and
// the cube cores meanwhile fetch their first weights.
#pragma once

#include "kernels/gemm.h"
#include "kernels/prologues/quantiser.h"

namespace npu_inductor::gemm {

// A prologue that makes `a` row by row, and its tokens' scales if it quantises.
template <class F>
struct MadeRows : NoPrologue<F> {
  static constexpr bool kExists = true;

  // The rows, then their scales.
  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return RowBytes(matmul) + matmul.a.rows * ScaleBytes(matmul);
  }

  static int64_t Blocks(const Matmul& matmul) { return CeilDiv<2>(matmul.a.rows); }

  CATLASS_DEVICE static void Apply(Matmul& matmul) {
    const Operand made = Scales(matmul);
    if constexpr (kIsMx<Element>) {
      Operand& pairs = matmul.extras[kMadeTokens];
      pairs = Operand::Dense<half>(made.data, 1, made.rows, made.columns / 2, made.columns / 2);
      pairs.dtype = DType::kScalePair;
    } else if constexpr (F::kQuantises) {
      matmul.extras[kMadeTokens] = made;
    }
    matmul.a = Rows(matmul);
  }

 protected:
  using Element = typename F::Element;

  // They start on lines of L2.
  CATLASS_HOST_DEVICE static Operand Rows(const Matmul& matmul) {
    const Operand& a = matmul.a;
    const int64_t pitch = RoundUp<512 / sizeof(Element)>(a.columns);
    return Operand::Dense<Element>(matmul.copies, 1, a.rows, a.columns, pitch);
  }

  CATLASS_HOST_DEVICE static int64_t RowBytes(const Matmul& matmul) {
    return Rows(matmul).batch_stride * sizeof(Element);
  }

  // Of each row.
  CATLASS_HOST_DEVICE static int64_t ScaleBytes(const Matmul& matmul) {
    return kIsMx<Element> ? matmul.a.columns / kScaledTogether : int64_t{sizeof(float)};
  }

  CATLASS_DEVICE static Operand Scales(const Matmul& matmul) {
    const int64_t rows = matmul.a.rows, bytes = ScaleBytes(matmul);
    GM_ADDR data = matmul.copies + RowBytes(matmul);
    if constexpr (kIsMx<Element>) return Operand::Dense<int8_t>(data, 1, rows, bytes, bytes);
    return Operand::Dense<float>(data, 1, 1, rows, rows);
  }
};

template <class F>
struct Quantise : MadeRows<F> {
  static const char* WhyNot(const Matmul& matmul) {
    const Operand& a = matmul.a;
    if (a.batches > 1 || a.columns > kLongestQuantisedRow || (a.columns > 1 && a.Transposed())) {
      return "only one matrix of contiguous rows, of up to 49152 elements, is quantised";
    }
    return nullptr;
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    Quantiser<typename F::Given, typename F::Element>().Run(matmul.a, Quantise::Rows(matmul),
                                                            Quantise::Scales(matmul));
  }
};

}  // namespace npu_inductor::gemm
