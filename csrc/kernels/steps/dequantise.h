// The step that turns a product's int32 sums into floats:
//
//   (sum + bias) * scale * token_scale      if the bias is int32
//   sum * scale * token_scale + bias        if it is floating-point
//
// `scale` and `bias` are one row for each matrix of the weight, and `token_scale` has a value for
// each row of `a`. Their dtypes are read at run time, so one binary serves all forms.
#pragma once

#include "kernels/steps/steps.h"

namespace npu_inductor::gemm {

// For product number `kNth` of a `Form`. The first brings the tokens' scales for all.
template <class F, uint32_t kNth, uint32_t kTo, uint32_t kStaged>
class Dequantised : public FromCube<int32_t, kNth, kStaged> {
 public:
  static constexpr uint32_t kBlock = 8;  // Floats in a block of 32 bytes.
  // Its places among the rows. What MTE2 fills has two slots, and a scale may be int64.
  static constexpr uint32_t kGivenTokens = 0;
  static constexpr uint32_t kTokens = kGivenTokens + 2 * kLongestColumn;  // Each fills a block.
  static constexpr uint32_t kGivenScale =
      kTokens + kBlock * kLongestColumn + kNth * 8 * kLongestRow;
  static constexpr uint32_t kGivenBias = kGivenScale + 4 * kLongestRow;
  static constexpr uint32_t kScale = kGivenBias + 2 * kLongestRow;
  static constexpr uint32_t kBias = kScale + kLongestRow;
  static constexpr uint32_t kRowFloats = kBias + kLongestRow;

  CATLASS_DEVICE static void Load(const Chunk& chunk) {
    const Dequantised at(chunk);
    const Region tokens{0, 0, chunk.region.row, 1, chunk.region.rows};
    if (at.scale_.column_stride == 1) at.LoadRow(at.given_scale_, at.scale_, at.row_);
    if (at.bias_.Exists()) at.LoadRow(at.given_bias_, at.bias_, at.row_);
    if (kNth == 0 && at.tokens_.Exists()) at.LoadRow(at.given_tokens_, at.tokens_, tokens);
  }

  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const Dequantised at(chunk);
    if (chunk.strip_row == 0) at.PrepareRows();
    at.Scale(Dequantised::Total(chunk), chunk.Area(kTo));
  }

 private:
  static constexpr uint32_t kLanes = 64;  // Floats in one repeat of an instruction.
  static constexpr uint32_t kFp19Mask = 0xFFFFE000;

  CATLASS_DEVICE explicit Dequantised(const Chunk& chunk)
      : chunk_(chunk),
        scale_(F::template Get<Role::kScale>(chunk.matmul, chunk.weight + kNth)),
        bias_(F::template Get<Role::kBias>(chunk.matmul, chunk.weight + kNth)),
        tokens_(F::template Get<Role::kTokenScale>(chunk.matmul)),
        row_{chunk.b_batch, 0, chunk.region.column + F::FirstColumn(chunk.matmul, kNth), 1,
             chunk.region.columns},
        given_scale_(kGivenScale + chunk.slot * 2 * kLongestRow),
        given_bias_(kGivenBias + chunk.slot * kLongestRow),
        given_tokens_(kGivenTokens + chunk.slot * kLongestColumn) {}

  template <class T>
  CATLASS_DEVICE Local<T> Row(uint32_t place) const {
    return chunk_.Row<T>(place);
  }

  // A row of any dtype, as its 16-bit pieces.
  CATLASS_DEVICE static Operand InPieces(const Operand& from, const Region& row) {
    const int64_t first = row.batch * from.batch_stride + row.column * from.column_stride;
    const int64_t pieces = row.columns * from.element_bytes / 2;
    return Operand::Dense<half>(from.data + first * from.element_bytes, 1, 1, pieces, pieces);
  }

  CATLASS_DEVICE void LoadRow(uint32_t place, const Operand& from, const Region& row) const {
    const Operand pieces = InPieces(from, row);
    GmToUb(Row<half>(place), pieces, {0, 0, 0, 1, static_cast<uint32_t>(pieces.columns)});
  }

  CATLASS_DEVICE void Widen(uint32_t to, uint32_t from, DType dtype) const {
    if (dtype == DType::kFloat32) {
      AscendC::Muls(Row<float>(to), Row<float>(from), 1.0f, row_.columns);
    } else {
      AscendC::Cast(Row<float>(to), Row<typename F::Product>(from), AscendC::RoundMode::CAST_NONE,
                    row_.columns);
    }
  }

  // The first barrier in `Scale` comes before any of these is read.
  CATLASS_DEVICE void PrepareRows() const {
    PrepareScale();
    if (bias_.Exists() && bias_.dtype != DType::kInt32) Widen(kBias, given_bias_, bias_.dtype);
    if (kNth == 0 && tokens_.Exists()) {
      AscendC::Brcb(Row<float>(kTokens), Row<float>(given_tokens_),
                    CeilDiv<kBlock>(chunk_.region.rows), AscendC::BrcbRepeatParams(1, kBlock));
    }
  }

  // An encoded scale has the bits of its float in its low half.
  CATLASS_DEVICE void PrepareScale() const {
    const uint32_t count = row_.columns;
    if (scale_.column_stride == 0) {
      const Operand one = InPieces(scale_, row_);
      if (scale_.element_bytes == 2) {
        AscendC::Duplicate(Row<uint16_t>(given_scale_), ReadForVectors(one.At<uint16_t>({}), 0),
                           count);
        InOrder();
        Widen(kScale, given_scale_, scale_.dtype);
      } else {
        AscendC::Duplicate(Row<uint32_t>(kScale), ReadForVectors(one.At<uint32_t>({}), 0), count);
      }
    } else if (scale_.dtype == DType::kInt64) {
      constexpr uint8_t kEvenElements = 1;
      const auto repeats = static_cast<uint16_t>(CeilDiv<kLanes>(2 * count));
      uint64_t kept = 0;
      AscendC::GatherMask(Row<uint32_t>(kScale), Row<uint32_t>(given_scale_), kEvenElements, false,
                          0, {1, repeats, kBlock, 0}, kept);
    } else {
      Widen(kScale, given_scale_, scale_.dtype);
    }
    if (F::Encodes(chunk_.matmul)) {
      const Local<uint16_t> bits = Row<uint16_t>(kScale);
      AscendC::Duplicate(chunk_.Area<uint32_t>(0), kFp19Mask, count);
      InOrder();
      AscendC::And(bits, bits, chunk_.Area<uint16_t>(0), 2 * count);
    }
  }

  CATLASS_DEVICE void Scale(const Local<int32_t>& sum, const Local<float>& to) const {
    const bool integer_bias = bias_.dtype == DType::kInt32;
    if (integer_bias) Broadcast<kAdd, kSameRow>(sum, Row<int32_t>(given_bias_));
    AscendC::Cast(to, sum, AscendC::RoundMode::CAST_RINT, chunk_.Count());
    InOrder();
    Broadcast<kMultiply, kSameRow>(to, Row<float>(kScale));
    if (tokens_.Exists()) {
      Broadcast<kMultiply, kBlockForEachRow>(to, Row<float>(kTokens + chunk_.strip_row * kBlock));
    }
    if (bias_.Exists() && !integer_bias) Broadcast<kAdd, kSameRow>(to, Row<float>(kBias));
  }

  enum Arithmetic { kAdd, kMultiply };
  enum Other { kSameRow, kBlockForEachRow };

  // Works down the strip, 64 columns at a time and one row at each repeat.
  template <Arithmetic kArithmetic, Other kOther, class T>
  CATLASS_DEVICE void Broadcast(const Local<T>& x, const Local<T>& other) const {
    constexpr bool kRow = kOther == kSameRow;
    const auto step = static_cast<uint8_t>(chunk_.Pitch() / kBlock);
    const auto rows = static_cast<uint8_t>(chunk_.strip_rows);
    const AscendC::BinaryRepeatParams strides(1, 1, kRow ? 1 : 0, step, step, kRow ? 0 : 1);
    for (uint32_t column = 0; column < row_.columns; column += kLanes) {
      const uint64_t lanes = Min(kLanes, row_.columns - column);
      if constexpr (kArithmetic == kAdd) {
        AscendC::Add(x[column], x[column], other[kRow ? column : 0], lanes, rows, strides);
      } else {
        AscendC::Mul(x[column], x[column], other[kRow ? column : 0], lanes, rows, strides);
      }
    }
    InOrder();
  }

  const Chunk& chunk_;
  const Operand& scale_;
  const Operand& bias_;
  const Operand& tokens_;
  const Region row_;
  const uint32_t given_scale_;
  const uint32_t given_bias_;
  const uint32_t given_tokens_;
};

}  // namespace npu_inductor::gemm
