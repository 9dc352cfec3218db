// Brings operands of any dtype to the vector unit as floats.
#pragma once

#include "catlass/epilogue/fusion/fusion.hpp"
#include "kernels/scalars.h"
#include "kernels/steps/chunk.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::gemm {

namespace evg = Catlass::Epilogue::Fusion;

template <class Callbacks, class... Inputs>
CATLASS_DEVICE void Visit(Callbacks callbacks, const Chunk& chunk, const Inputs&... inputs) {
  const Catlass::MatrixCoord unread;
  callbacks.template visit<evg::VisitStage::COMPUTE, Arch>(chunk, unread, unread, inputs...);
}

template <class To, class From>
constexpr auto kRounding =
    sizeof(To) < sizeof(From) || std::is_integral_v<From> ? AscendC::RoundMode::CAST_RINT
                                                          : AscendC::RoundMode::CAST_NONE;

template <class To, class From>
CATLASS_DEVICE void Convert(const Local<To>& to, const Local<From>& from, const Chunk& chunk) {
  if constexpr (std::is_same_v<To, From>) {
    AscendC::Muls(to, from, 1.0f, chunk.Count());
    InOrder();
  } else {
    using Callbacks = typename evg::VisitorCast<To, From, kRounding<To, From>>::Callbacks;
    Visit(Callbacks(to, chunk.Count()), chunk, from);
  }
}

CATLASS_DEVICE float FloatWithBits(uint32_t bits) {
  union {
    uint32_t bits;
    float value;
  } word{bits};
  return word.value;
}

// Reads a chunk of an operand. The strides tell how it is broadcast. With `kInBlocks`, each of its
// rows serves an equal block of the output's.
template <class T, bool kInBlocks = false>
class Reader {
 public:
  CATLASS_DEVICE Reader(const Operand& operand, const Chunk& chunk, uint32_t staged)
      : operand_(operand),
        chunk_(chunk),
        staged_(chunk.Staged<T>(staged)),
        block_(kInBlocks ? chunk.matmul.out.rows / operand.rows : 1),
        region_(chunk.region) {
    region_.row /= block_;
    region_.rows = operand.row_stride == 0 ? 1 : RowFor(region_.rows - 1) + 1;
  }

  CATLASS_DEVICE void Load() const {
    if (operand_.column_stride != 0) GmToUb(staged_, operand_, region_);
  }

  CATLASS_DEVICE void Widen(const Local<float>& to) const {
    if (operand_.column_stride != 0 && operand_.row_stride != 0 && block_ == 1) {
      return Convert(to, staged_[chunk_.StripStart()], chunk_);
    }
    const uint32_t first = chunk_.strip_row, end = first + chunk_.strip_rows,
                   pitch = chunk_.Pitch();
    for (uint32_t row = first, rows = 0; row < end; row += rows) {
      const uint32_t own = operand_.row_stride == 0 ? 0 : RowFor(row);
      const int64_t left = block_ - (chunk_.region.row + row) % block_;
      rows = operand_.row_stride == 0 ? end - row : Min(left, int64_t{end - row});
      if (operand_.column_stride != 0) {
        RepeatRow(to[(row - first) * pitch], staged_[own * pitch], rows, pitch);
      } else {
        AscendC::Duplicate(to[(row - first) * pitch], FirstOf(own), rows * pitch);
      }
    }
    InOrder();
  }

 private:
  // Both count from the chunk's first.
  CATLASS_DEVICE uint32_t RowFor(uint32_t row) const {
    return (chunk_.region.row + row) / block_ - region_.row;
  }

  // Each repeat reads the same columns of the row, and writes them one row further down.
  CATLASS_DEVICE static void RepeatRow(const Local<float>& to, const Local<T>& row, uint32_t rows,
                                       uint32_t pitch) {
    constexpr uint32_t kAtOnce = sizeof(T) > sizeof(float) ? kLanes / 2 : kLanes;
    const AscendC::UnaryRepeatParams down(1, 1, pitch / kBlockFloats, 0);
    for (uint32_t first = 0; first < pitch; first += kAtOnce) {
      const uint64_t lanes = Min(kAtOnce, pitch - first);
      if constexpr (std::is_same_v<T, float>) {
        AscendC::Muls(to[first], row[first], 1.0f, lanes, rows, down);
      } else {
        AscendC::Cast(to[first], row[first], kRounding<float, T>, lanes, rows, down);
      }
    }
  }

  CATLASS_DEVICE float FirstOf(uint32_t row) const {
    const int64_t index = row * operand_.row_stride;
    if constexpr (std::is_same_v<T, bfloat16_t>) {
      // The scalar unit has no bfloat16, which is the upper half of a float.
      return FloatWithBits(uint32_t{ReadForVectors(operand_.At<uint16_t>(region_), index)} << 16);
    } else {
      return static_cast<float>(ReadForVectors(operand_.At<T>(region_), index));
    }
  }

  const Operand& operand_;
  const Chunk& chunk_;
  Local<T> staged_;
  int64_t block_;
  Region region_;  // Of the operand.
};

}  // namespace npu_inductor::gemm
