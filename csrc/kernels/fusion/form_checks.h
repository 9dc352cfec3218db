// The host's checks of a launch against a `Form`.
#pragma once

#include "kernels/fusion/form.h"
#include "kernels/fusion/weight_tasks.h"
#include "kernels/grouped_matmul.h"
#include "kernels/tiled_kernel.h"

namespace npu_inductor::fusion {

template <class F>
class FormKernel : public KernelBase<typename F::Element, typename F::Output> {
 public:
  static constexpr bool kTakesFractals = true;
  static constexpr bool kWritesAllOfOut = !F::kIsGrouped;
  static constexpr uint32_t kWeightExtras = F::template kBits<Role::kWeight>;
  static constexpr uint32_t kOutputExtras = F::template kBits<Role::kOutput>;

  static bool TakesTypes(const Matmul& matmul) {
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const DType bias = F::Bias(matmul, weight).dtype, scale = F::Scale(matmul, weight).dtype;
      const bool takes_bias =
          kScales ? bias == DType::kInt32 || IsFloat(bias) : bias == kDTypeOf<T> && !F::kIsInt8;
      if (bias != DType::kAbsent && !takes_bias) return false;
      if (F::kIsInt8 && !IsFloat(scale) && !(scale == DType::kInt64 && Encodes<F>(matmul))) {
        return false;
      }
    }
    const DType tokens = matmul.extras[F::kTokens].dtype;
    return F::HasDTypes(matmul) && (tokens == DType::kAbsent || tokens == DType::kFloat32) &&
           (!F::kIsGrouped || IsGroupList(matmul.extras[0]));
  }

  static bool TakesShapes(Matmul& matmul) {
    Operand &out = matmul.out, &a = matmul.a;
    if (!BroadcastAxis(out.batches, out.batch_stride, out.batches) ||
        !BroadcastAxis(a.batches, a.batch_stride, out.batches) || a.rows != out.rows) {
      return false;
    }
    if (F::kIsGrouped && (out.batches != 1 || !ListsGroups(matmul))) return false;
    for (uint32_t index = 1; index < F::kOutputs; ++index) {
      const Operand& other = F::NthOutput(matmul, index);
      const bool is_as_wide =
          F::kIsSideBySide ? other.columns > 0 && out.columns > 0 : other.columns == out.columns;
      if (other.batches != out.batches || other.rows != out.rows || !is_as_wide) return false;
    }
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      if (!TakesWeight(matmul, weight)) return false;
    }
    for (uint32_t i = 0; i < F::kExtras; ++i) {
      if (IsInput(i) && !BroadcastTo(matmul.extras[i], out)) return false;
    }
    if (!F::kIsGrouped) FitTiling(matmul);
    return BroadcastTo(matmul.extras[F::kTokens], Rows(1, out.rows));
  }

  static const char* WhyNot(const Matmul& matmul) {
    if (matmul.alpha != 1 || matmul.beta != 1) return "alpha or beta is not 1";
    for (uint32_t i = 0; i < F::kExtras; ++i) {
      if (IsInput(i) && matmul.extras[i].column_stride > 1) {
        return "an extra's rows are neither contiguous nor constant";
      }
    }
    bool is_gapped = IsGapped(matmul.extras[F::kTokens]);
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      is_gapped |= IsGapped(F::Bias(matmul, weight)) || F::Scale(matmul, weight).column_stride > 1;
    }
    if (is_gapped) return "a scale or the bias is not contiguous";
    if (F::kIsMerged && matmul.b.panel != 0 && matmul.out.columns % matmul.b.panel != 0) {
      return "the halves of b meet within a fractal";
    }
    return WhyNotTiling<T>(Tiling::Of(matmul), BiasOnCube<F>(matmul).Exists());
  }

 protected:
  static int64_t MostTiles(const Matmul& matmul) {
    if (F::kIsGrouped) return AlongM<T>::MostTiles(matmul);
    return TileScheduler(AllColumns<F>(matmul), Tiling::Of(matmul)).Count();
  }

 private:
  using T = typename F::Element;
  static constexpr bool kScales = F::kIsInt8 && !std::is_same_v<typename F::Product, int32_t>;

  static bool IsFloat(DType dtype) {
    return dtype == DType::kFloat32 ||
           dtype == (kScales ? kDTypeOf<typename F::Product> : DType::kBFloat16);
  }

  static bool IsInput(uint32_t extra) { return F::template kBits<Role::kInput> >> extra & 1; }
  static bool IsGapped(const Operand& row) { return row.columns > 1 && row.column_stride != 1; }

  static Operand Rows(int64_t count, int64_t length) {
    return Operand::Dense<T>(nullptr, count, 1, length, 0);
  }

  static bool ListsGroups(const Matmul& matmul) {
    const Operand& list = matmul.extras[0];
    return list.batches * list.rows == 1 && list.columns == matmul.b.batches;
  }

  static bool TakesWeight(Matmul& matmul, uint32_t weight) {
    Operand& b = F::B(matmul, weight);
    const int64_t matrices = F::kIsGrouped ? matmul.b.batches : matmul.out.batches;
    const int64_t columns = F::NthOutput(matmul, F::kIsSideBySide ? weight : 0).columns;
    if (b.rows != matmul.a.columns || b.columns != (1 + F::kIsMerged) * columns) return false;
    for (Operand* row : {&F::Bias(matmul, weight), &F::Scale(matmul, weight)}) {
      if (F::kIsGrouped && !AlongM<T>::OneRowForEachGroup(*row)) return false;
      // An expanded row has a stride of 0 between its copies.
      if (row->rows == matmul.out.rows && row->row_stride == 0) row->rows = 1;
      if (!BroadcastTo(*row, Rows(matrices, b.columns))) return false;
    }
    return F::kIsGrouped ? b.batches == matrices
                         : BroadcastAxis(b.batches, b.batch_stride, matrices);
  }

  static void FitTiling(Matmul& matmul) {
    if (Tiling::Of(matmul).n == 0) return;
    const Operand out = std::exchange(matmul.out, AllColumns<F>(matmul));
    EvenRows(matmul);
    matmul.out = out;
    if (F::kIsInt8) matmul.parameters[0] = RoundUp<kTileStep<T>>(matmul.parameters[0]);
  }
};

}  // namespace npu_inductor::fusion
