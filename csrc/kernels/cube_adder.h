// Adds partial sums on a cube core, which spares a kernel the start of its vector cores.
#pragma once

#include "kernels/matmul.h"
#include "kernels/phases.h"
#include "kernels/tiles.h"

namespace npu_inductor {

// Each row of the output is a row of ones times that row of every part, in exact float32. An
// identity matrix would take many rows at once, but its zeros would spread a NaN over all of them.
//
// The interface is that of `Driver`, with no steps. It is quick if the parts of a row lie
// side by side.
template <class T>
class CubeAdder {
 public:
  static constexpr Side kSide = Side::kCube;
  static constexpr bool kReduces = false;
  static constexpr uint32_t kMostParts = kFractal;
  static constexpr uint32_t kMostColumns = Arch::L0B_SIZE / (2 * kMostParts * sizeof(float));

  // The parts, as `matrices` that take turns row by row.
  CATLASS_HOST_DEVICE static Operand Interleaved(GM_ADDR data, int64_t matrices, int64_t rows,
                                                 int64_t columns) {
    const int64_t pitch = RoundUp<kFractal>(columns);
    Operand parts = Operand::Dense<float>(data, matrices, rows, columns, matrices * pitch);
    parts.batch_stride = pitch;
    return parts;
  }

  CATLASS_DEVICE explicit CubeAdder(const Matmul& matmul) : out_(matmul.out) {
    const Local<float> ones = buffers_.l1Buf.template GetBufferByByte<float>(0);
    OnesToL1(ones, kOnesBytes / Catlass::BYTE_PER_C0);
    AscendC::SetFlag<HardEvent::MTE2_MTE1>(0);
    AscendC::WaitFlag<HardEvent::MTE2_MTE1>(0);
    L1ToL0A(Ones(), L1Tile<float>{ones, kFractal, kMostParts, false}, 0, kMostParts);
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::SetFlag<HardEvent::MTE1_MTE2>(slot);
      AscendC::SetFlag<HardEvent::M_MTE1>(slot);
      AscendC::SetFlag<HardEvent::FIX_M>(slot);
    }
  }

  CATLASS_DEVICE void Run(Region region, const Operand& sums, const Region& source, uint32_t parts,
                          int64_t part_step) {
    // A matrix for each row of the region, and in that a row for each part.
    Operand stacks = sums;
    stacks.data += sums.Offset(source) * sizeof(float);
    stacks.rows = parts;
    stacks.batch_stride = sums.row_stride;
    stacks.row_stride = part_step * sums.batch_stride;
    const uint32_t rows = region.rows, columns = region.columns;
    const uint32_t most = kStageBytes / (kMostParts * RoundUp<kFractal>(columns) * sizeof(float));
    region.rows = 1;
    for (uint32_t first = 0; first < rows; first += most, stage_ ^= 1) {
      const uint32_t count = Min(most, rows - first);
      const Local<float> l1 =
          buffers_.l1Buf.template GetBufferByByte<float>(kOnesBytes + stage_ * kStageBytes);
      AscendC::WaitFlag<HardEvent::MTE1_MTE2>(stage_);
      MatricesToL1(l1, stacks, {first, 0, 0, parts, columns}, count);
      AscendC::SetFlag<HardEvent::MTE2_MTE1>(stage_);
      AscendC::WaitFlag<HardEvent::MTE2_MTE1>(stage_);
      for (uint32_t i = 0; i < count; ++i, ++region.row, slot_ ^= 1) {
        AddRow(region, NthMatrix(L1Tile<float>{l1, parts, columns, stacks.Transposed()}, i));
      }
      AscendC::SetFlag<HardEvent::MTE1_MTE2>(stage_);
    }
  }

  CATLASS_DEVICE void Finish() {
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::WaitFlag<HardEvent::MTE1_MTE2>(slot);
      AscendC::WaitFlag<HardEvent::M_MTE1>(slot);
      AscendC::WaitFlag<HardEvent::FIX_M>(slot);
    }
  }

 private:
  static constexpr uint32_t kOnesBytes = kFractal * kMostParts * sizeof(float);
  static constexpr uint32_t kStageBytes = 7 * Arch::L1_SIZE / 16;

  CATLASS_DEVICE Local<float> Ones() const {
    return buffers_.l0ABuf.template GetBufferByByte<float>(0);
  }

  CATLASS_DEVICE void AddRow(const Region& row, const L1Tile<float>& stack) {
    const Local<float> l0b =
        buffers_.l0BBuf.template GetBufferByByte<float>(slot_ * Arch::L0B_SIZE / 2);
    const Local<float> l0c =
        buffers_.l0CBuf.template GetBufferByByte<float>(slot_ * Arch::L0C_SIZE / 2);
    AscendC::WaitFlag<HardEvent::M_MTE1>(slot_);
    L1ToL0B(l0b, stack, 0, stack.rows);
    AscendC::SetFlag<HardEvent::MTE1_M>(slot_);

    AscendC::WaitFlag<HardEvent::MTE1_M>(slot_);
    AscendC::WaitFlag<HardEvent::FIX_M>(slot_);
    Multiply(l0c, Ones(), l0b, {kFractal, row.columns, stack.rows, false, true});
    AscendC::SetFlag<HardEvent::M_MTE1>(slot_);
    AscendC::SetFlag<HardEvent::M_FIX>(slot_);

    AscendC::WaitFlag<HardEvent::M_FIX>(slot_);
    L0CToGm<T>(out_, row, l0c);
    AscendC::SetFlag<HardEvent::FIX_M>(slot_);
  }

  Buffers buffers_;
  const Operand& out_;
  uint32_t stage_ = 0;
  uint32_t slot_ = 0;
};

}  // namespace npu_inductor
