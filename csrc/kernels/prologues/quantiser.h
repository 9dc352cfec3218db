// Quantises each row of a matrix on the vector cores: to int8 as npu_dynamic_quant does, or to
// MXFP8.
#pragma once

#include "kernels/phases.h"
#include "kernels/prologues/microscale.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::gemm {

constexpr uint32_t kLongestQuantisedRow = 49152;

// Takes `count` values into `lanes`, each of which keeps its largest or its sum.
template <bool kLargest>
CATLASS_DEVICE void GatherInLanes(const Local<float>& lanes, const Local<float>& values,
                                  uint32_t count) {
  const uint32_t whole = RoundDown<kLanes>(count);
  if (whole > 0) {
    // The reference lets the repeats of both instructions gather in their second source.
    MaxOrAdd<kLargest>(lanes, values, lanes, uint64_t{kLanes}, static_cast<uint8_t>(whole / kLanes),
                       AscendC::BinaryRepeatParams(1, 1, 1, 0, kBlockFloats, 0));
  }
  if (whole < count) MaxOrAdd<kLargest>(lanes, values[whole], lanes, count - whole);
}

// The cores take the rows in turn. A row stays in UB between the two passes over it, and if two
// fit, the next is loaded meanwhile.
template <class T, class Out>
class Quantiser {
 public:
  // `scales` is one row with a value for each row of `from`, or for MXFP8 has a row of bytes each.
  CATLASS_DEVICE void Run(const Operand& from, const Operand& to, const Operand& scales) {
    const auto length = static_cast<uint32_t>(from.columns);
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::SetFlag<HardEvent::V_MTE2>(slot);
    AscendC::SetFlag<HardEvent::MTE3_V>(0);
    for (int64_t index = AscendC::GetBlockIdx(); index < from.rows; index += CoresOfOwnSide()) {
      const Region row{0, index, 0, 1, length};
      AscendC::WaitFlag<HardEvent::V_MTE2>(slot_);
      GmToUb(Given(), from, row);
      AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

      AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
      Prepare(Given(), length);
      AscendC::WaitFlag<HardEvent::MTE3_V>(0);
      Quantise(Given(), length);
      AscendC::SetFlag<HardEvent::V_MTE2>(slot_);
      AscendC::SetFlag<HardEvent::V_MTE3>(0);

      AscendC::WaitFlag<HardEvent::V_MTE3>(0);
      Store(to, scales, row);
      AscendC::SetFlag<HardEvent::MTE3_V>(0);
      slot_ ^= 2 * length <= kLongestQuantisedRow;
    }
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::WaitFlag<HardEvent::V_MTE2>(slot);
    AscendC::WaitFlag<HardEvent::MTE3_V>(0);
  }

 protected:
  using Mode = AscendC::RoundMode;
  static constexpr uint32_t kPiece = 8192;
  static constexpr float kLargestInteger = 127.0f;

  // Places in UB, in bytes.
  static constexpr uint32_t kGiven = 0;
  static constexpr uint32_t kRounded = kGiven + kLongestQuantisedRow * sizeof(T);
  static constexpr uint32_t kValues = kRounded + kLongestQuantisedRow;
  static constexpr uint32_t kLaneMaxima = kValues + kPiece * sizeof(float);
  static constexpr uint32_t kLargest = kLaneMaxima + kLanes * sizeof(float);
  static constexpr uint32_t kScale = kLargest + kLanes * sizeof(float);
  static constexpr uint32_t kFactor = kScale + kLanes * sizeof(float);
  static constexpr uint32_t kCodes = kFactor + kLanes * sizeof(float);
  static_assert(kCodes + kLongestQuantisedRow / kScaledTogether <= Arch::UB_SIZE);

  template <class U>
  CATLASS_DEVICE Local<U> At(uint32_t place) const {
    return buffers_.ubBuf.template GetBufferByByte<U>(place);
  }

  CATLASS_DEVICE Local<T> Given() const { return At<T>(kGiven)[slot_ * kLongestQuantisedRow / 2]; }

  CATLASS_DEVICE void Store(const Operand& to, const Operand& scales, const Region& row) const {
    UbToGm(to, row, At<int8_t>(kRounded));
    if constexpr (kIsMx<Out>) {
      UbToGm(scales, {0, row.row, 0, 1, row.columns / kScaledTogether}, At<int8_t>(kCodes));
    } else {
      UbToGm(scales, {0, 0, row.row, 1, 1}, At<float>(kScale));
    }
  }

  // It may run while the last row is still being stored. `Quantise` may not.
  CATLASS_DEVICE void Prepare([[maybe_unused]] const Local<T>& row,
                              [[maybe_unused]] uint32_t length) const {
    if constexpr (!kIsMx<Out>) FindLargest(row, length);
  }

  CATLASS_DEVICE void Quantise(const Local<T>& row, uint32_t length) const {
    if constexpr (kIsMx<Out>) {
      const Local<float> values = At<float>(kValues);
      for (uint32_t first = 0; first < length; first += kPiece / 2) {
        const uint32_t count = Widen(row, first, Min(length, first + kPiece / 2));
        Microscale(At<Out>(kRounded)[first], At<uint8_t>(kCodes)[first / kScaledTogether], values,
                   values[kPiece / 2], count);
      }
    } else {
      Round(row, length);
    }
  }

  CATLASS_DEVICE uint32_t Widen(const Local<T>& row, uint32_t first, uint32_t length) const {
    const uint32_t count = Min(kPiece, length - first);
    AscendC::Cast(At<float>(kValues), row[first], Mode::CAST_NONE, count);
    InOrder();
    return count;
  }

  // Leaves the largest of eight blocks, lane by lane, in the first.
  CATLASS_DEVICE static void FoldBlocks(const Local<float>& x) {
    for (uint32_t count = kLanes / 2; count >= kBlockFloats; count /= 2) {
      AscendC::Max(x, x, x[count], count);
      InOrder();
    }
  }

  // Fills the first block of `kLargest` with the row's largest magnitude.
  CATLASS_DEVICE void FindLargest(const Local<T>& row, uint32_t length) const {
    const Local<float> values = At<float>(kValues), maxima = At<float>(kLaneMaxima);
    AscendC::Duplicate(maxima, 0.0f, kLanes);
    for (uint32_t first = 0; first < length; first += kPiece) {
      const uint32_t count = Widen(row, first, length);
      AscendC::Abs(values, values, count);
      InOrder();
      GatherInLanes<true>(maxima, values, count);
    }
    FoldBlocks(maxima);
    AscendC::Brcb(At<float>(kLargest), maxima, 1, AscendC::BrcbRepeatParams(1, kBlockFloats));
    InOrder();
    FoldBlocks(At<float>(kLargest));
  }

  // The vendor's kernel multiplies by 127 / largest on Atlas A2, and divides by the scale on Ascend
  // 950. They differ at ties. In a row of zeros both give NaN, which becomes the integer 0.
  CATLASS_DEVICE void Round(const Local<T>& row, uint32_t length) const {
    const Local<float> values = At<float>(kValues), scale = At<float>(kScale);
    const Local<float> factor = At<float>(kFactor), largest = At<float>(kLargest);
    AscendC::Muls(scale, largest, 1.0f / kLargestInteger, kBlockFloats);
    if constexpr (CATLASS_ARCH == 2201) {
      AscendC::Duplicate(factor, kLargestInteger, kBlockFloats);
      InOrder();
      AscendC::Div(factor, factor, largest, kBlockFloats);
    }
    const AscendC::BinaryRepeatParams by_one_block(1, 1, 0, kBlockFloats, kBlockFloats, 0);
    for (uint32_t first = 0; first < length; first += kPiece) {
      const uint32_t count = Widen(row, first, length);
      const auto repeats = static_cast<uint8_t>(CeilDiv<kLanes>(count));
      if constexpr (CATLASS_ARCH == 2201) {
        AscendC::Mul(values, values, factor, uint64_t{kLanes}, repeats, by_one_block);
      } else {
        AscendC::Div(values, values, scale, uint64_t{kLanes}, repeats, by_one_block);
      }
      InOrder();
      AscendC::Cast(At<int16_t>(kValues), values, Mode::CAST_RINT, count);
      InOrder();
      AscendC::Cast(At<half>(kValues), At<int16_t>(kValues), Mode::CAST_ROUND, count);
      InOrder();
      AscendC::Cast(At<int8_t>(kRounded)[first], At<half>(kValues), Mode::CAST_TRUNC, count);
      InOrder();
    }
  }

  Buffers buffers_;
  uint32_t slot_ = 0;
};

}  // namespace npu_inductor::gemm
