// The tasks of a grouped matmul. Its group list, the first extra, is read only on the device, so a
// launch never waits for the list and a captured graph follows each new one.
#pragma once

#include "kernels/operands.h"
#include "kernels/scheduler.h"

namespace npu_inductor {

// The parameter that is 1 if the list gives each group's size, and 0 if it gives each group's end.
constexpr uint32_t kListsSizes = 12;

inline bool IsGroupList(const Operand& list) {
  return list.dtype == DType::kInt32 || list.dtype == DType::kInt64;
}

// Walks the groups of an axis. A bad list ends the kernel, and the host's next wait raises.
class Groups {
 public:
  CATLASS_DEVICE Groups(const Matmul& matmul, int64_t length)
      : list_(matmul.extras[0]), lists_sizes_(matmul.parameters[kListsSizes]), length_(length) {}

  CATLASS_DEVICE bool Next() {
    if (index + 1 >= list_.columns) return false;
    ++index;
    first = end;
    const int64_t least = lists_sizes_ ? 0 : first;
    int64_t value = Read();
    // Only torch._grouped_mm has int32 ends, and it cuts them to the axis.
    if (list_.dtype == DType::kInt32 && !lists_sizes_) value = Min(value, length_);
    if (value < least || value - least > length_ - first) {
      RefuseGroupListThatFallsOrPassesItsAxis();
      return false;
    }
    end = first + (value - least);
    return true;
  }

  int64_t index = -1;
  int64_t first = 0;
  int64_t end = 0;

 private:
  // Reports of a trap show the function that it is in.
  CATLASS_DEVICE static void RefuseGroupListThatFallsOrPassesItsAxis() { AscendC::Trap(); }

  CATLASS_DEVICE int64_t Read() const {
    const Region entry{0, 0, index, 1, 1};
    return list_.dtype == DType::kInt32 ? list_.At<int32_t>(entry).GetValue(0)
                                        : list_.At<int64_t>(entry).GetValue(0);
  }

  const Operand& list_;
  bool lists_sizes_;
  int64_t length_;
};

enum class Axis { kM, kK };

// Deals out the tiles of one group after another, so that a core's turn carries over between them.
// Along m, a group is some rows of `a` and `out`, with a matrix of `b`. Along k, it is some columns
// of `a` and rows of `b`, with a matrix of `out`. An empty group has no tasks.
template <Axis kAxis>
class GroupTasks {
 public:
  CATLASS_DEVICE explicit GroupTasks(const Matmul& matmul)
      : matmul_(matmul),
        groups_(matmul, kAxis == Axis::kM ? matmul.a.rows : matmul.a.columns),
        tiles_(Tiles(0)),
        index_(CubeIndex()) {}

  CATLASS_DEVICE bool Next(Task& task) {
    while (index_ >= tiles_.Count()) {
      if (!groups_.Next()) return false;
      index_ -= tiles_.Count();
      const int64_t size = groups_.end - groups_.first;
      tiles_ = Tiles(kAxis == Axis::kM || size == 0 ? size : matmul_.out.rows);
    }
    Region tile = tiles_.Tile(index_);
    index_ += AscendC::GetBlockNum();
    if constexpr (kAxis == Axis::kM) {
      tile.row += groups_.first;
      task = {tile, 0, matmul_.a.columns, groups_.index, 0};
    } else {
      task = {tile, groups_.first, groups_.end, 0, groups_.index};
    }
    task.shares_b = tiles_.Down() > 1;
    return true;
  }

 private:
  // Tiles of even height: 300 rows make three of about 100, not two of 128 and one of 44.
  CATLASS_DEVICE TileScheduler Tiles(int64_t rows) const {
    Operand part = matmul_.out;
    part.batches = 1;
    part.rows = rows;
    Tiling tiling = Tiling::Of(matmul_);
    if (rows > tiling.m) {
      tiling.m = RoundUp<kFractal>(CeilDiv(rows, CeilDiv(rows, int64_t{tiling.m})));
    }
    return TileScheduler(part, tiling);
  }

  const Matmul& matmul_;
  Groups groups_;
  TileScheduler tiles_;
  int64_t index_;
};

}  // namespace npu_inductor
