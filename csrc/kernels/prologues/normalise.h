// An RMS norm, with its residual, before the products. Before 8-bit ones it also quantises.
#pragma once

#include "kernels/prologues/normaliser.h"
#include "kernels/prologues/quantise.h"
#include "kernels/steps/reader.h"

namespace npu_inductor::gemm {

template <uint32_t kEpsilonBits, bool kRounds, bool kAddsOne>
struct Normalise {
  template <class F>
  struct Of : MadeRows<F> {
    static const char* WhyNot(const Matmul& matmul) {
      const Operand& a = matmul.a;
      const NormOperands given = Operands(matmul);
      if (!HasRows(a, a.rows, a.columns) || a.columns > kLongestNormedRow) {
        return "only one matrix of contiguous rows, of up to 16384 elements, is normalised";
      }
      if (!HasRows(given.weight, 1, a.columns)) return "the norm's weight is not one row of a";
      const auto is_like_a = [&](const Operand& x) { return HasRows(x, a.rows, a.columns); };
      const bool fits = !given.sum.Exists() || (is_like_a(given.residual) && is_like_a(given.sum));
      return fits ? nullptr : "the residual or its sum is not contiguous rows of a's shape";
    }

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      const NormSettings norm{FloatWithBits(kEpsilonBits), kRounds, kAddsOne};
      Normaliser<typename F::Given, typename F::Element>(Operands(matmul), norm)
          .Run(matmul.a, Of::Rows(matmul), Of::Scales(matmul));
    }

   private:
    static bool HasRows(const Operand& x, int64_t rows, int64_t columns) {
      return HasShape(x, Shaped(1, rows, columns)) && !IsGapped(x);
    }

    CATLASS_HOST_DEVICE static NormOperands Operands(const Matmul& matmul) {
      return {F::template Get<Role::kNormWeight>(matmul), F::template Get<Role::kResidual>(matmul),
              F::template Get<Role::kSum>(matmul)};
    }
  };
};

}  // namespace npu_inductor::gemm
