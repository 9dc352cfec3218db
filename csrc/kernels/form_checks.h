// The host's checks of a launch's dtypes and shapes against a `Form`.
#pragma once

#include "kernels/form.h"
#include "kernels/launch.h"
#include "kernels/scheduler.h"

namespace npu_inductor::gemm {

constexpr uint32_t kLongestRequantisedRow = 10240;

inline Operand Shaped(int64_t batches, int64_t rows, int64_t columns) {
  return {nullptr, DType::kAbsent, 0, 0, batches, rows, columns, rows * columns, columns, 1};
}

inline bool HasShape(const Operand& x, const Operand& shape) {
  return x.batches == shape.batches && x.rows == shape.rows && x.columns == shape.columns;
}

inline bool IsGapped(const Operand& row) { return row.columns > 1 && row.column_stride != 1; }

// With `kGroupsRows`, `b` has a matrix for each group of rows, and its bias and scale a row.
template <class F, bool kGroupsRows>
class FormChecks : public KernelBase<typename F::Element> {
 public:
  static constexpr bool kTakesFractals = !kIsMx<typename F::Element> || kGroupsRows;
  static constexpr uint32_t kWeightExtras = kTakesFractals * F::template kBits<Role::kWeight>;
  static constexpr uint32_t kOutputExtras =
      F::template kBits<Role::kOutput> | F::template kBits<Role::kSum> | F::kMovesOut << kMovedOut;

  static bool TakesTypes(const Matmul& matmul) {
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const DType bias = F::template Get<Role::kBias>(matmul, weight).dtype;
      const DType scale = F::template Get<Role::kScale>(matmul, weight).dtype;
      const bool is_usual = bias == DType::kAbsent || bias == kDTypeOf<typename F::BiasElement>;
      if (!is_usual && !(kDequantises && (bias == DType::kInt32 || IsFloat(bias)))) return false;
      const bool is_encoded = scale == DType::kInt64 && F::Encodes(matmul);
      if (kHasRowOfScales && !IsFloat(scale) && !is_encoded) return false;
    }
    const DType tokens = F::template Get<Role::kTokenScale>(matmul).dtype;
    const DType list = F::template Get<Role::kGroupList>(matmul).dtype;
    return F::HasDTypes(matmul) &&
           (!F::kIsInt8 || tokens == DType::kAbsent || tokens == DType::kFloat32) &&
           (!F::kIsGrouped || list == DType::kInt32 || list == DType::kInt64);
  }

  static bool TakesShapes(Matmul& matmul) {
    Operand &out = matmul.out, &a = matmul.a;
    if constexpr (F::kMovesOut) {
      matmul.extras[kMovedOut] = out;
      out = Shaped(out.batches, a.rows, matmul.b.columns / (1 + F::kIsMerged));
    }
    bool takes = BroadcastAxis(out.batches, out.batch_stride, out.batches) &&
                 BroadcastAxis(a.batches, a.batch_stride, out.batches) && a.rows == out.rows;
    for (uint32_t index = 0; index < F::kOutputs; ++index) takes &= TakesOutput(matmul, index);
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) takes &= TakesWeight(matmul, weight);
    for (uint32_t index = 0; index != F::kInputs; ++index) {
      Operand& input = F::template Get<Role::kInput>(matmul, index);
      const bool has_blocks = F::ExtentOf(Role::kInput, index) == Extent::kPerBlock &&
                              input.rows > 0 && out.rows % input.rows == 0;
      takes &= BroadcastTo(input, has_blocks ? Shaped(out.batches, input.rows, out.columns) : out);
    }
    Operand& tokens = F::template Get<Role::kTokenScale>(matmul);
    return takes && (!F::kIsInt8 || BroadcastTo(tokens, Shaped(1, 1, out.rows)));
  }

  // An element of the bias or of an input is read once, by the core that then stores it.
  static void HideOverwritten(Matmul& matmul) {
    if (F::kMovesOut || kGroupsRows) return;
    if (F::kWeights * F::kProducts == 1 && Coincide(matmul.out, matmul.bias)) matmul.bias = {};
    for (uint32_t index = 0; index != F::kInputs; ++index) {
      Operand& input = F::template Get<Role::kInput>(matmul, index);
      if (Coincide(matmul.out, input)) input = {};
    }
  }

  static const char* WhyNot(const Matmul& matmul) {
    if constexpr (F::kRequantises) {
      const int64_t step = F::kIsInt8 ? 32 : 64, width = Tiling::Of(matmul).n;
      if (matmul.out.columns % step != 0 || matmul.out.columns > kLongestRequantisedRow) {
        return "a quantised output's rows are not whole blocks, or are over 10240 long";
      }
      if (width % step != 0 || width > 256) return "a tile is not whole blocks, up to 256 wide";
    }
    for (uint32_t index = 0; index < F::kOutputs; ++index) {
      const Operand& out = F::template Get<Role::kOutput>(matmul, index);
      if (F::ExtentOf(Role::kOutput, index) == Extent::kPerRow && out.rows > 1 &&
          out.row_stride != 1) {
        return "a reduction's output is not contiguous";
      }
    }
    for (uint32_t index = 0; index != F::kInputs; ++index) {
      if (F::template Get<Role::kInput>(matmul, index).column_stride > 1) {
        return "an extra's rows are neither contiguous nor constant";
      }
    }
    for (uint32_t weight = 0; F::kAreApart && weight < F::kWeights; ++weight) {
      if (!HasUnitStride(F::template Get<Role::kA>(matmul, weight))) return "a has no unit stride";
    }
    for (uint32_t weight = 0; kHasRowOfScales && weight < F::kWeights; ++weight) {
      const Operand& scale = F::template Get<Role::kScale>(matmul, weight);
      if (scale.column_stride > 1 || IsGapped(F::template Get<Role::kTokenScale>(matmul))) {
        return "a scale is not contiguous";
      }
    }
    return nullptr;
  }

 private:
  static constexpr bool kHasRowOfScales = F::kIsInt8 && F::template kBits<Role::kScale> != 0;
  static constexpr bool kDequantises = F::kIsInt8 && !std::is_same_v<typename F::Product, int32_t>;

  static bool IsFloat(DType dtype) {
    return dtype == DType::kFloat32 ||
           dtype == (kDequantises ? kDTypeOf<typename F::Product> : DType::kBFloat16);
  }

  // Makes [groups, n] a batch of rows.
  static bool OneRowForEachGroup(Operand& x) {
    if (!x.Exists() || !kGroupsRows) return true;
    std::swap(x.batches, x.rows);
    std::swap(x.batch_stride, x.row_stride);
    return x.rows == 1;
  }

  static bool TakesOutput(const Matmul& matmul, uint32_t index) {
    const Operand &whole = matmul.out, &out = F::template Get<Role::kOutput>(matmul, index);
    const Extent extent = F::ExtentOf(Role::kOutput, index);
    const int64_t rows = extent == Extent::kPerColumn   ? 1
                         : extent == Extent::kScattered ? out.rows
                                                        : whole.rows;
    const int64_t columns = extent == Extent::kPerRow    ? 1
                            : extent == Extent::kPerPair ? whole.columns / 64
                            : F::kIsSideBySide           ? out.columns
                                                         : whole.columns;
    // A launch with no product writes nothing.
    return HasShape(out, Shaped(whole.batches, rows, columns)) &&
           (F::kIsSideBySide ? columns > 0 : IsEmpty(out) == IsEmpty(whole));
  }

  static bool TakesWeight(Matmul& matmul, uint32_t weight) {
    Operand& b = F::template Get<Role::kWeight>(matmul, weight);
    Operand& bias = F::template Get<Role::kBias>(matmul, weight);
    Operand& scale = F::template Get<Role::kScale>(matmul, weight);
    const Operand& out =
        F::kIsSideBySide ? F::template Get<Role::kOutput>(matmul, weight) : matmul.out;
    const int64_t matrices = kGroupsRows ? matmul.b.batches : out.batches;
    if (!HasShape(F::template Get<Role::kA>(matmul, weight), matmul.a)) return false;
    if (kHasRowOfScales &&
        !(OneRowForEachGroup(scale) && BroadcastTo(scale, Shaped(matrices, 1, b.columns)))) {
      return false;
    }
    return (kGroupsRows || BroadcastAxis(b.batches, b.batch_stride, matrices)) &&
           HasShape(b, Shaped(matrices, matmul.a.columns, (1 + F::kIsMerged) * out.columns)) &&
           OneRowForEachGroup(bias) && BroadcastTo(bias, Shaped(matrices, out.rows, b.columns));
  }
};

}  // namespace npu_inductor::gemm
