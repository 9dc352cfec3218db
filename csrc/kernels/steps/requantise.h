// Roots that store a value in 8 bits as output 0, and its scales as output 1, for the next matmul.
#pragma once

#include "kernels/prologues/microscale.h"
#include "kernels/schedules/groups.h"
#include "kernels/steps/driver.h"

namespace npu_inductor::gemm {

// Quantises rows of floats to int8. The rows are short and many, so each pass takes several.
class RowsToInt8 {
 public:
  // `scales` is one row, with a value for each row of `from`.
  CATLASS_DEVICE void Run(const Operand& from, const Operand& to, const Operand& scales) {
    const auto length = static_cast<uint32_t>(from.columns);
    const int64_t most = Min(kFloats / length, kMostRows), cores = CoresOfOwnSide();
    const int64_t each = Min(most, CeilDiv(from.rows, cores));
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::SetFlag<HardEvent::V_MTE2>(slot);
      AscendC::SetFlag<HardEvent::MTE3_V>(slot);
    }
    for (int64_t row = AscendC::GetBlockIdx() * each; row < from.rows; row += cores * each) {
      const Region rows{0, row, 0, static_cast<uint32_t>(Min(each, from.rows - row)), length};
      AscendC::WaitFlag<HardEvent::V_MTE2>(slot_);
      GmToUb(Given(), from, rows);
      AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

      AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
      FindLargest(rows);
      AscendC::WaitFlag<HardEvent::MTE3_V>(slot_);
      Round(rows);
      AscendC::SetFlag<HardEvent::V_MTE2>(slot_);
      AscendC::SetFlag<HardEvent::V_MTE3>(slot_);

      AscendC::WaitFlag<HardEvent::V_MTE3>(slot_);
      UbToGm(to, rows, Rounded());
      UbToGm(scales, {0, 0, row, 1, rows.rows}, Scales());
      AscendC::SetFlag<HardEvent::MTE3_V>(slot_);
      slot_ ^= 1;
    }
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::WaitFlag<HardEvent::V_MTE2>(slot);
      AscendC::WaitFlag<HardEvent::MTE3_V>(slot);
    }
  }

 private:
  using Mode = AscendC::RoundMode;
  static constexpr uint32_t kFloats = kLongestRequantisedRow;
  static constexpr uint32_t kMostRows = 32;
  static constexpr float kLargestInteger = 127.0f;

  // Places in UB, in floats. What MTE2 fills or MTE3 empties has two slots.
  static constexpr uint32_t kGiven = 0;
  static constexpr uint32_t kScratch = kGiven + 2 * kFloats;
  static constexpr uint32_t kRounded = kScratch + kFloats;
  static constexpr uint32_t kScales = kRounded + 2 * kFloats / sizeof(float);
  static constexpr uint32_t kLargest = kScales + 2 * kMostRows;
  static constexpr uint32_t kFactors = kLargest + kMostRows;
  static constexpr uint32_t kLaneMaxima = kFactors + kMostRows;
  static_assert((kLaneMaxima + kMostRows * kLanes) * sizeof(float) <= Arch::UB_SIZE);

  template <class T = float>
  CATLASS_DEVICE Local<T> At(uint32_t place) const {
    return buffers_.ubBuf.template GetBufferByByte<T>(place * sizeof(float));
  }

  CATLASS_DEVICE Local<float> Given() const { return At(kGiven + slot_ * kFloats); }
  CATLASS_DEVICE Local<int8_t> Rounded() const { return At<int8_t>(kRounded)[slot_ * kFloats]; }
  CATLASS_DEVICE Local<float> Scales() const { return At(kScales + slot_ * kMostRows); }

  CATLASS_DEVICE void FindLargest(const Region& rows) const {
    const Local<float> sizes = At(kScratch), maxima = At(kLaneMaxima);
    const uint32_t length = rows.columns, whole = RoundDown<kLanes>(length);
    AscendC::Duplicate(maxima, 0.0f, rows.rows * kLanes);
    AscendC::Abs(sizes, Given(), rows.rows * length);
    InOrder();
    for (uint32_t row = 0; whole > 0 && row < rows.rows; ++row) {
      // The reference lets the repeats of Max gather in its second source.
      AscendC::Max(maxima[row * kLanes], sizes[row * length], maxima[row * kLanes],
                   uint64_t{kLanes}, static_cast<uint8_t>(whole / kLanes),
                   AscendC::BinaryRepeatParams(1, 1, 1, 0, kBlockFloats, 0));
    }
    InOrder();
    for (uint32_t row = 0; whole < length && row < rows.rows; ++row) {
      AscendC::Max(maxima[row * kLanes], sizes[row * length + whole], maxima[row * kLanes],
                   length - whole);
    }
    AscendC::Duplicate(At(kLargest), 1.0f, kMostRows);  // Brcb reads whole blocks.
    InOrder();
    AscendC::WholeReduceMax(At(kLargest), maxima, static_cast<int32_t>(kLanes), rows.rows, 1, 1,
                            kBlockFloats, AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    InOrder();
  }

  // A row of zeros gives NaN, which becomes the integer 0.
  CATLASS_DEVICE void Round(const Region& rows) const {
    const Local<float> x = Given(), factors = At(kFactors), blocks = At(kLaneMaxima);
    const uint32_t length = rows.columns, whole = RoundDown<kLanes>(length);
    AscendC::Muls(Scales(), At(kLargest), 1.0f / kLargestInteger, rows.rows);
    AscendC::Duplicate(factors, kLargestInteger, kMostRows);
    InOrder();
    AscendC::Div(factors, factors, At(kLargest), kMostRows);
    InOrder();
    AscendC::Brcb(blocks, factors, CeilDiv<kBlockFloats>(rows.rows),
                  AscendC::BrcbRepeatParams(1, kBlockFloats));
    InOrder();
    const AscendC::BinaryRepeatParams by_one_block(1, 1, 0, kBlockFloats, kBlockFloats, 0);
    for (uint32_t row = 0; row < rows.rows; ++row) {
      const Local<float> own = x[row * length], factor = blocks[row * kBlockFloats];
      if (whole > 0) {
        AscendC::Mul(own, own, factor, uint64_t{kLanes}, static_cast<uint8_t>(whole / kLanes),
                     by_one_block);
      }
      if (whole < length) {
        AscendC::Mul(own[whole], own[whole], factor, uint64_t{length - whole}, 1, by_one_block);
      }
    }
    InOrder();
    const uint32_t count = rows.rows * length;
    const Local<half> halves = At<half>(kScratch)[kFloats];
    AscendC::Cast(At<int16_t>(kScratch), x, Mode::CAST_RINT, count);
    InOrder();
    AscendC::Cast(halves, At<int16_t>(kScratch), Mode::CAST_ROUND, count);
    InOrder();
    AscendC::Cast(Rounded(), halves, Mode::CAST_TRUNC, count);
    InOrder();
  }

  Buffers buffers_;
  uint32_t slot_ = 0;
};

// int8, with a scale for each row. The floats wait in the workspace until their rows are whole.
template <class F, uint32_t kFrom, uint32_t kStaged>
struct QuantiseRows : Step {
  static constexpr bool kReduces = true;

  CATLASS_HOST_DEVICE static int64_t PartialBytes(const Matmul& matmul) {
    return matmul.out.rows * matmul.out.columns * int64_t{sizeof(float)};
  }

  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Convert(chunk.Staged<float>(kStaged)[chunk.StripStart()], chunk.Area(kFrom), chunk);
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    UbToGm(Floats(chunk.matmul, chunk.matmul.out.rows), chunk.region, chunk.Staged<float>(kStaged));
  }

  CATLASS_DEVICE static void Combine(const Matmul& matmul) {
    const Operand& list = F::template Get<Role::kGroupList>(matmul);
    const int64_t rows = Groups(matmul, list, matmul.out.rows).Total();
    GM_ADDR scales = F::template Get<Role::kOutput>(matmul, 1).data;
    RowsToInt8().Run(Floats(matmul, rows), matmul.out,
                     Operand::Dense<float>(scales, 1, 1, rows, rows));
  }

 private:
  CATLASS_DEVICE static Operand Floats(const Matmul& matmul, int64_t rows) {
    GM_ADDR first = matmul.workspace + (matmul.workspace_bytes - PartialBytes(matmul));
    return Operand::Dense<float>(first, 1, rows, matmul.out.columns, matmul.out.columns);
  }
};

// MXFP8, on Ascend 950. As in the vendor's kernel, the value is rounded to
// bfloat16, and a block's scale follows from the exponent of its largest magnitude.
template <class F, uint32_t kFrom, uint32_t kStaged>
struct QuantiseBlocks : Step {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const Local<float> x = chunk.Area(0), scratch = chunk.Area(1), largest = chunk.Area(2);
    const uint32_t rows = chunk.strip_rows, pitch = chunk.Pitch(), count = rows * kCodePitch;
    const auto blocks = static_cast<uint8_t>(pitch / kBlock);
    Convert(chunk.Area<bfloat16_t>(1), chunk.Area(kFrom), chunk);
    Convert(x, chunk.Area<bfloat16_t>(1), chunk);
    AscendC::Abs(scratch, x, chunk.Count());
    AscendC::Duplicate(largest, 0.0f, count);
    for (uint32_t row = 0; row < rows; ++row) {
      AscendC::WholeReduceMax(largest[row * kCodePitch], scratch[row * pitch],
                              static_cast<int32_t>(kBlock), blocks, 1, 1, kStep,
                              AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    }
    const Local<int32_t> codes = chunk.Area<int32_t>(2);
    const Local<float> reciprocals = largest[count];
    ToScales<Out>(codes, reciprocals.template ReinterpretCast<int32_t>(), count);
    for (uint32_t row = 0; row < rows; ++row) {
      const Local<float> own = x[row * pitch], factors = scratch[row * pitch];
      AscendC::Brcb(factors, reciprocals[row * kCodePitch], 1,
                    AscendC::BrcbRepeatParams(1, kBlockFloats));
      AscendC::Mul(own, own, factors, uint64_t{kBlock}, blocks,
                   AscendC::BinaryRepeatParams(1, 1, 0, kStep, kStep, 1));
    }
    ToFloat8(chunk.Staged<Out>(kStaged)[chunk.StripStart()], x, chunk.Count());
    const Local<uint8_t> bytes = Codes(chunk).template ReinterpretCast<uint8_t>();
    ToBytes(bytes[chunk.strip_row * kCodePitch], codes, x, chunk.Area<half>(1), count);
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    Region pairs = chunk.region;
    pairs.column /= 2 * kBlock, pairs.columns /= 2 * kBlock;
    UbToGm(chunk.matmul.out, chunk.region, chunk.Staged<int8_t>(kStaged));
    UbToGm(F::template Get<Role::kOutput>(chunk.matmul, 1), pairs, Codes(chunk));
  }

 private:
  using Out = typename F::Output;
  static constexpr uint32_t kBlock = kScaledTogether;
  static constexpr uint8_t kStep = kBlock / kBlockFloats;
  static constexpr uint32_t kCodePitch = 32;  // A copy takes each row from a block of its own.

  CATLASS_DEVICE static Local<half> Codes(const Chunk& chunk) {
    return chunk.Staged<half>(kStaged + 1);
  }
};

}  // namespace npu_inductor::gemm
