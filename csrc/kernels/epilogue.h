// out = alpha * sum + beta * bias on a vector core, from float sums in global memory.
#pragma once

#include "catlass/epilogue/tile/copy_gm_to_ub.hpp"
#include "catlass/epilogue/tile/copy_ub_to_gm.hpp"
#include "kernels/matmul.h"
#include "kernels/operands.h"
#include "kernels/scalars.h"
#include "kernels/scheduler.h"
#include "kernels/tiles.h"

namespace npu_inductor {

// The outputs of one pass through the vector unit, and the partial sums that it can take in.
constexpr uint32_t kEpilogueChunk = 4096;
constexpr uint32_t kEpilogueSums = 3 * kEpilogueChunk;

inline const char* WhyNotEpilogue(const Matmul& matmul) {
  const Operand& bias = matmul.bias;
  return bias.column_stride > 1 ? "the bias's rows are neither contiguous nor constant" : nullptr;
}

template <class T>
using InRows = Catlass::Gemm::GemmType<T, Catlass::layout::RowMajor>;

// MTE2: a region of `from`, whose rows must be contiguous. In UB each is padded to 16 elements.
template <class T>
CATLASS_DEVICE void GmToUb(const Local<T>& to, const Operand& from, const Region& region) {
  using Catlass::layout::RowMajor;
  Catlass::Epilogue::Tile::CopyGm2Ub<Arch, InRows<T>> load;
  const uint32_t columns = region.columns, pitch = RoundUp<kFractal>(columns);
  const auto first = from.At<T>(region);
  if (from.row_stride >= columns && from.row_stride < kRowStrideLimit) {
    load(to, first, RowMajor(region.rows, columns, pitch),
         RowMajor(region.rows, columns, from.row_stride));
    return;
  }
  // The instruction takes the gap between rows, which must be neither negative nor too wide.
  for (uint32_t row = 0; row < region.rows; ++row) {
    load(to[row * pitch], first[row * from.row_stride], RowMajor(1, columns, pitch),
         RowMajor(1, columns, columns));
  }
}

// MTE3: the way back.
template <class T>
CATLASS_DEVICE void UbToGm(const Operand& to, const Region& region, const Local<T>& from) {
  using Catlass::layout::RowMajor;
  Catlass::Epilogue::Tile::CopyUb2Gm<Arch, InRows<T>> store;
  const int64_t stride = region.rows > 1 ? to.row_stride : region.columns;
  store(to.At<T>(region), from, RowMajor(region.rows, region.columns, stride),
        RowMajor(region.rows, region.columns, RoundUp<kFractal>(region.columns)));
}

// MTE2: `parts` regions, `part_step` matrices apart, one after the other.
CATLASS_DEVICE void PartsToUb(const Local<float>& to, const Operand& sums, Region source,
                              uint32_t parts, int64_t part_step) {
  const uint32_t pitch = RoundUp<kFractal>(source.columns);
  if (source.rows > 1 && sums.row_stride != pitch) {
    for (uint32_t part = 0; part < parts; ++part, source.batch += part_step) {
      GmToUb(to[part * source.rows * pitch], sums, source);
    }
    return;
  }
  // Each part is one stretch of memory, so a single copy takes them all as its rows.
  const uint32_t stretch = (source.rows - 1) * pitch + source.columns;
  GM_ADDR first = sums.data + sums.Offset(source) * sizeof(float);
  GmToUb(to, Operand::Dense<float>(first, 1, parts, stretch, part_step * sums.batch_stride),
         {0, 0, 0, parts, stretch});
}

// Works through regions in chunks of whole rows, double-buffered: MTE2 loads a chunk while the
// vector unit computes the one before and MTE3 stores the one before that. The bias holds `T`.
template <class T, class Out = T>
class Epilogue {
 public:
  CATLASS_DEVICE explicit Epilogue(const Matmul& matmul) : matmul_(matmul) {
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::SetFlag<HardEvent::V_MTE2>(slot);
      AscendC::SetFlag<HardEvent::MTE3_V>(slot);
    }
  }

  // Computes `region` of the output. Its sum is in `parts` parts, added in their order: the first
  // is `source` of `sums`, and each of the others lies `part_step` matrices after the last.
  CATLASS_DEVICE void Run(Region region, const Operand& sums, Region source, uint32_t parts,
                          int64_t part_step) {
    const uint32_t most =
        Min(kEpilogueChunk, kEpilogueSums / parts) / RoundUp<kFractal>(region.columns);
    for (uint32_t left = region.rows; left > 0; left -= region.rows) {
      region.rows = source.rows = Min(most, left);
      Chunk(region, sums, source, parts, part_step);
      region.row += region.rows;
      source.row += region.rows;
    }
  }

  CATLASS_DEVICE void Run(const Task& task, const Operand& sums, const Region& source) {
    Run(task.tile, sums, source, 1, 0);
  }

  CATLASS_DEVICE void Finish() {
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::WaitFlag<HardEvent::V_MTE2>(slot);
      AscendC::WaitFlag<HardEvent::MTE3_V>(slot);
    }
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  enum Area : uint32_t { kSums = 0, kBias = 6, kOut = 8, kScratch = 10 };

  template <class U>
  CATLASS_DEVICE Local<U> Buffer(uint32_t area) const {
    return buffers_.ubBuf.template GetBufferByByte<U>(area * kEpilogueChunk * sizeof(float));
  }

  CATLASS_DEVICE void Chunk(const Region& region, const Operand& sums, const Region& source,
                            uint32_t parts, int64_t part_step) {
    const uint32_t pitch = RoundUp<kFractal>(region.columns);
    const uint32_t count = region.rows * pitch;
    const Local<float> sum = Buffer<float>(kSums + 3 * slot_);
    const Local<T> bias = Buffer<T>(kBias + slot_);
    const Local<Out> out = Buffer<Out>(kOut + slot_);

    AscendC::WaitFlag<HardEvent::V_MTE2>(slot_);
    PartsToUb(sum, sums, source, parts, part_step);
    if (matmul_.bias.Exists() && matmul_.bias.column_stride == 1)
      GmToUb(bias, matmul_.bias, region);
    AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

    AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
    for (uint32_t part = 1; part < parts; ++part) {
      AscendC::Add(sum, sum, sum[part * count], count);
      AscendC::PipeBarrier<PIPE_V>();
    }
    if (matmul_.alpha != 1) {
      AscendC::Muls(sum, sum, matmul_.alpha, count);
      AscendC::PipeBarrier<PIPE_V>();
    }
    if (matmul_.bias.Exists()) AddBias(sum, bias, region);
    AscendC::WaitFlag<HardEvent::MTE3_V>(slot_);
    Convert<AscendC::RoundMode::CAST_RINT>(out, sum, count);
    AscendC::SetFlag<HardEvent::V_MTE2>(slot_);
    AscendC::SetFlag<HardEvent::V_MTE3>(slot_);

    AscendC::WaitFlag<HardEvent::V_MTE3>(slot_);
    UbToGm(matmul_.out, region, out);
    AscendC::SetFlag<HardEvent::MTE3_V>(slot_);
    slot_ ^= 1;
  }

  CATLASS_DEVICE void AddBias(const Local<float>& sum, const Local<T>& bias, const Region& region) {
    const uint32_t pitch = RoundUp<kFractal>(region.columns);
    const uint32_t count = region.rows * pitch;
    if (matmul_.bias.column_stride == 0) {
      // The scalar unit has no bfloat16, so each row's value is passed on as bits.
      const auto values = matmul_.bias.At<Bits>(region);
      for (uint32_t row = 0; row < region.rows; ++row) {
        AscendC::Duplicate(bias.template ReinterpretCast<Bits>()[row * pitch],
                           ReadForVectors(values, row * matmul_.bias.row_stride), pitch);
      }
      AscendC::PipeBarrier<PIPE_V>();
    }
    const Local<float> addend = Buffer<float>(kScratch);
    Convert<AscendC::RoundMode::CAST_NONE>(addend, bias, count);
    AscendC::PipeBarrier<PIPE_V>();
    if (matmul_.beta != 1) {
      AscendC::Muls(addend, addend, matmul_.beta, count);
      AscendC::PipeBarrier<PIPE_V>();
    }
    AscendC::Add(sum, sum, addend, count);
    AscendC::PipeBarrier<PIPE_V>();
  }

  template <AscendC::RoundMode kMode, class To, class From>
  CATLASS_DEVICE static void Convert(const Local<To>& to, const Local<From>& from, uint32_t count) {
    if constexpr (std::is_same_v<To, From>) {
      AscendC::Muls(to, from, 1.0f, count);
    } else {
      AscendC::Cast(to, from, kMode, count);
    }
  }

  Buffers buffers_;
  const Matmul& matmul_;
  uint32_t slot_ = 0;
};

}  // namespace npu_inductor
