// The schedules of a mixture of experts. The group list is read only on the device, so a
// launch never waits for the list and a captured graph follows each new one.
#pragma once

#include "kernels/schedules/tiles.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::gemm {

// The parameter that is 1 if the list gives each group's size, and 0 if it gives each group's end.
constexpr uint32_t kListsSizes = 12;

// Walks the groups of an axis. A bad list ends the kernel, and the host's next wait raises.
class Groups {
 public:
  CATLASS_DEVICE Groups(const Matmul& matmul, const Operand& list, int64_t length)
      : list_(list), lists_sizes_(matmul.parameters[kListsSizes]), length_(length) {}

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

  // Where the last group ends, in a list that has passed a walk. Each entry read takes long.
  CATLASS_DEVICE int64_t Total() {
    if (!lists_sizes_) index = Max(index, list_.columns - 2);
    while (Next()) continue;
    return end;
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
// of `a` and rows of `b`, with a matrix of `out`. An empty group has no tasks. If L1 keeps tiles of
// `a`, each core takes one run of tiles instead.
template <Axis kAxis>
class GroupTasks {
 public:
  CATLASS_DEVICE GroupTasks(const Matmul& matmul, const Operand& list)
      : matmul_(matmul),
        groups_(matmul, list, kAxis == Axis::kM ? matmul.a.rows : matmul.a.columns),
        tiles_(TilesOf(0)),
        index_(CubeIndex()),
        step_(AscendC::GetBlockNum()) {
    if (Tiling::Of(matmul).a_slots == 0) return;
    int64_t count = 0;
    for (Groups all = groups_; all.Next();) count += TilesOf(all.end - all.first).Count();
    const int64_t core = index_, cores = step_;
    index_ = count * core / cores, left_ = count * (core + 1) / cores - index_, step_ = 1;
  }

  CATLASS_DEVICE bool Next(Task& task) {
    if (left_ == 0) return false;
    while (index_ >= tiles_.Count()) {
      if (!groups_.Next()) return false;
      index_ -= tiles_.Count();
      tiles_ = TilesOf(groups_.end - groups_.first);
    }
    Region tile = tiles_.Tile(index_);
    index_ += step_, --left_;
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
  CATLASS_DEVICE TileScheduler TilesOf(int64_t size) const {
    const int64_t rows = kAxis == Axis::kM || size == 0 ? size : matmul_.out.rows;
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
  int64_t step_;
  int64_t left_ = -1;  // Of its run, if it has one.
};

template <class F, class Epilogue, Axis kAxis>
struct Grouped : Tiles<F, Epilogue> {
  static bool TakesGroups(const Matmul& matmul) {
    const Operand& stacked = kAxis == Axis::kM ? matmul.b : matmul.out;
    const Operand& single = kAxis == Axis::kM ? matmul.out : matmul.b;
    return matmul.a.batches == 1 && single.batches == 1 &&
           HasShape(List(matmul), Shaped(1, 1, stacked.batches));
  }

  static void FitTiling(Matmul& matmul) { Grouped::LimitCores(matmul); }

  CATLASS_HOST_DEVICE static const Operand& List(const Matmul& matmul) {
    return F::template Get<Role::kGroupList>(matmul);
  }

  template <class Gate>
  CATLASS_DEVICE static void Multiply(const Matmul& matmul, Gate&& gate) {
    Epilogue::Run(matmul, gate.Of(Products<F, GroupTasks<kAxis>>(matmul, {matmul, List(matmul)})));
  }
};

// out[rows of group g] = a[rows of group g] @ b[g]. Rows after the last group are left as they are.
template <class F, class Epilogue>
struct GroupsAlongM : Grouped<F, Epilogue, Axis::kM> {
  static constexpr bool kGroupsRows = true;

  // Each group may end in a partial tile.
  static int64_t Blocks(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    const int64_t rows = matmul.out.rows, down = Min(rows, rows / tiling.m + matmul.b.batches);
    return Max(down, int64_t{1}) * CeilDiv(matmul.out.columns, int64_t{tiling.n});
  }
};

// out[g] = a[:, columns of group g] @ b[rows of group g]: the gradient of the experts' weights.
// The vector cores meanwhile write zeros for the empty groups.
template <class F, class Epilogue>
struct GroupsAlongK : Grouped<F, Epilogue, Axis::kK> {
  static const char* WhyNot(const Matmul& matmul) {
    return matmul.bias.Exists() ? "groups along k take no bias" : nullptr;
  }

  template <class Gate>
  CATLASS_DEVICE static void Multiply(const Matmul& matmul, Gate&& gate) {
    Grouped<F, Epilogue, Axis::kK>::Multiply(matmul, gate);
    if constexpr (RunsOn(Side::kVector)) ZeroEmptyGroups(matmul);
  }

 private:
  CATLASS_DEVICE static void ZeroEmptyGroups(const Matmul& matmul) {
    using T = typename F::Output;
    constexpr uint32_t kRows = 16, kColumns = 1024;
    const Buffers buffers;
    const Local<T> zeros = buffers.ubBuf.template GetBufferByByte<T>(0);
    AscendC::Duplicate(zeros.template ReinterpretCast<uint32_t>(), 0u,
                       kRows * kColumns * sizeof(T) / sizeof(uint32_t));
    AscendC::SetFlag<HardEvent::V_MTE3>(0);
    AscendC::WaitFlag<HardEvent::V_MTE3>(0);
    Operand matrix = matmul.out;
    matrix.batches = 1;
    const TileScheduler blocks(matrix, {kRows, kColumns});
    int64_t turn = AscendC::GetBlockIdx();
    for (Groups groups(matmul, GroupsAlongK::List(matmul), matmul.a.columns); groups.Next();) {
      if (groups.end > groups.first) continue;
      for (; turn < blocks.Count(); turn += CoresOfOwnSide()) {
        Region block = blocks.Tile(turn);
        block.batch = groups.index;
        UbToGm(matmul.out, block, zeros);
      }
      turn -= blocks.Count();
    }
  }
};

}  // namespace npu_inductor::gemm
