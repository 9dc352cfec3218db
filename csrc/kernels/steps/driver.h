// Runs an epilogue tree on a vector core.
#pragma once

#include "kernels/phases.h"
#include "kernels/scheduler.h"
#include "kernels/steps/steps.h"

namespace npu_inductor::gemm {

template <class... Steps>
CATLASS_HOST_DEVICE constexpr uint32_t LastRow() {
  uint32_t last = 0;
  ((last = Steps::kRowFloats > last ? Steps::kRowFloats : last), ...);
  return last;
}

// `Steps` are the tree's nodes, each after its arguments. They run in this order, which lets them
// share areas: CATLASS's TopologicalVisitor leaves the order of a node's arguments to the compiler,
// and so must give every node a buffer of its own.
//
// Chunks are double-buffered: MTE2 loads one while the vector unit computes the one before, and
// MTE3 stores the one before that. They are as large as UB allows, since every copy queues behind
// those of the cube cores. The interface is the one that `Ring` asks for.
template <uint32_t kAreas, uint32_t kStagingAreas, class... Steps>
class Driver {
 public:
  static constexpr Side kSide = Side::kVector;
  static constexpr bool kScales = (Steps::kScales || ...);
  static constexpr bool kReduces = (Steps::kReduces || ...);

  // What its reductions need at the end of the workspace, and their last phase.
  static int64_t PartialBytes(const Matmul& matmul) {
    return std::max({Steps::PartialBytes(matmul)...});
  }
  CATLASS_DEVICE static void Combine(const Matmul& matmul) { (Steps::Combine(matmul), ...); }

  CATLASS_DEVICE explicit Driver(const Matmul& matmul) : matmul_(matmul) {
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::SetFlag<HardEvent::V_MTE2>(slot);
      AscendC::SetFlag<HardEvent::MTE3_V>(slot);
    }
  }

  // Loads all that the first chunk needs but its sums, while the cube core still computes them.
  CATLASS_DEVICE void Prepare(const Task& task, const Operand& sums, const Region& source) {
    is_prepared_ = task.tile.rows > 0;
    if (is_prepared_) LoadInputs(ChunkAt(task, sums, source, 1, 0, 0, 0));
  }

  CATLASS_DEVICE void Run(const Task& task, const Operand& sums, const Region& source,
                          uint32_t parts = 1, int64_t part_step = 0) {
    for (uint32_t row = 0, column = 0; row < task.tile.rows;) {
      const Chunk chunk = ChunkAt(task, sums, source, parts, part_step, row, column);
      Pass(chunk);
      slot_ ^= 1;
      column += chunk.region.columns;
      if (column == task.tile.columns) row += chunk.region.rows, column = 0;
    }
  }

  // The sum of `region` is in `parts` parts, added in their order: the first is `source` of `sums`,
  // and each of the others lies `part_step` matrices after the last.
  CATLASS_DEVICE void Run(const Region& region, const Operand& sums, const Region& source,
                          uint32_t parts, int64_t part_step) {
    Run(Task{region, 0, 0, region.batch, 0}, sums, source, parts, part_step);
  }

  CATLASS_DEVICE void Finish() {
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::WaitFlag<HardEvent::V_MTE2>(slot);
      AscendC::WaitFlag<HardEvent::MTE3_V>(slot);
    }
  }

 private:
  // A broadcast row takes a repeat for each row, with the pitch as its stride. Both have 8 bits.
  static constexpr uint32_t kMostRows = 255;
  static constexpr uint32_t kRowFloats = LastRow<Steps...>();
  static constexpr uint32_t kMostColumns = kRowFloats > 0 ? kLongestRow : 1024;
  // A longer strip would save few barriers, and leave less of UB to the chunks.
  static constexpr uint32_t kLongestStrip = 4096;
  // On Atlas A2, Select overwrites the last 8 KB of UB.
  static constexpr uint32_t kReserved = CATLASS_ARCH == 2201 && (Steps::kSelects || ...) ? 8192 : 0;
  static constexpr uint32_t kFloats = (Arch::UB_SIZE - kReserved) / sizeof(float) - kRowFloats;
  static constexpr uint32_t kShare = kFloats / (kAreas + kStagingAreas) / 256 * 256;
  static constexpr uint32_t kStrip = kShare < kLongestStrip ? kShare : kLongestStrip;
  static constexpr uint32_t kCapacity = (kFloats - kAreas * kStrip) / kStagingAreas / 256 * 256;
  static_assert(kStrip >= kMostColumns, "UB is too small for this tree");
  // A reduction takes the rows of a tile whole, eight at a time, and in up to eight parts.
  static_assert(!kReduces || (kStrip >= 8 * 256 && kCapacity >= 8 * 256));

  CATLASS_DEVICE Chunk ChunkAt(const Task& task, const Operand& sums, const Region& source,
                               uint32_t parts, int64_t part_step, uint32_t row, uint32_t column) {
    const Region& tile = task.tile;
    const uint32_t room = RoundDown<kFractal>(kCapacity / parts);
    const uint32_t width = Min(Min(room, kMostColumns), RoundUp<kFractal>(tile.columns));
    const uint32_t height = kRowFloats > 0 ? Min(room / width, kLongestColumn) : room / width;
    const uint32_t rows = Min(height, tile.rows - row), columns = Min(width, tile.columns - column);
    const Region to{tile.batch, tile.row + row, tile.column + column, rows, columns};
    const Region from{source.batch, source.row + row, source.column + column, rows, columns};
    return {buffers_, matmul_, sums, parts, part_step,    kAreas,      kStrip, kCapacity,
            kFloats,  slot_,   to,   from,  task.b_batch, task.weight, tile};
  }

  CATLASS_DEVICE void LoadInputs(const Chunk& chunk) {
    AscendC::WaitFlag<HardEvent::V_MTE2>(slot_);
    (Steps::Load(chunk), ...);
  }

  CATLASS_DEVICE void Pass(Chunk chunk) {
    if (!is_prepared_) LoadInputs(chunk);
    is_prepared_ = false;
    (Steps::LoadSums(chunk), ...);
    AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

    AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
    AscendC::WaitFlag<HardEvent::MTE3_V>(slot_);
    const uint32_t height =
        RoundDown<kReduces ? kBlockFloats : 1>(Min(kStrip / chunk.Pitch(), kMostRows));
    for (; chunk.strip_row < chunk.region.rows; chunk.strip_row += height) {
      chunk.strip_rows = Min(height, chunk.region.rows - chunk.strip_row);
      (Steps::Compute(chunk), ...);
    }
    AscendC::SetFlag<HardEvent::V_MTE2>(slot_);
    AscendC::SetFlag<HardEvent::V_MTE3>(slot_);

    AscendC::WaitFlag<HardEvent::V_MTE3>(slot_);
    (Steps::Store(chunk), ...);
    AscendC::SetFlag<HardEvent::MTE3_V>(slot_);
  }

  Buffers buffers_;
  const Matmul& matmul_;
  uint32_t slot_ = 0;
  bool is_prepared_ = false;
};

}  // namespace npu_inductor::gemm
