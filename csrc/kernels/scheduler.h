// How a matmul is cut into tiles, and in which order the cores take them.
#pragma once

#include "kernels/matmul.h"

namespace npu_inductor {

enum TilingOption : uint32_t {
  kRepackA = 1,
  kRepackB = 2,
  kEvenRows = 4,
  kStagger = 8,
  kBypass = 16,
  kCarry = 32
};
// The options' second byte is the lead of prologues/repack.h. The rest is the most cube cores to
// use, or 0.
constexpr uint32_t kLeadShift = 8;
constexpr uint32_t kCoresShift = 16;

// The launch's parameters, as MatmulConfig gives them. The scheduler reads the first four.
struct Tiling {
  uint32_t m;
  uint32_t n;
  uint32_t group = 1;
  uint32_t along_n = 0;
  uint32_t k = 0;     // Of a tile in L1.
  uint32_t l0_k = 0;  // Of a slice in L0A and L0B.
  uint32_t stages = 0;
  uint32_t splits = 0;
  uint32_t a_slots = 0;  // Unless 0, the operand is resident in this many slots of L1.
  uint32_t b_slots = 0;
  uint32_t matrices = 0;  // The most that one step loads, if whole matrices fit a tile.
  uint32_t options = 0;

  CATLASS_HOST_DEVICE static Tiling Of(const Matmul& matmul) {
    const uint32_t* p = matmul.parameters;
    return {p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11]};
  }
};

// The upper or the lower rows of a tile, as two vector cores share it. The lower may be none.
CATLASS_DEVICE Region HalfOf(Region tile, uint32_t half) {
  const uint32_t upper = CeilDiv<2>(tile.rows);
  tile.row += half * upper;
  tile.rows = Min(upper, tile.rows - half * upper);
  return tile;
}

// Numbers the tiles of an output so that those computed at the same time share rows of `a` and
// columns of `b` in L2. Tiles form bands, `group` tiles thick along m (or along n), and every
// other band is walked backwards, so that it starts on what the last one has just read.
class TileScheduler {
 public:
  CATLASS_HOST_DEVICE TileScheduler(const Operand& out, const Tiling& tiling)
      : out_(out),
        tiling_(tiling),
        down_(CeilDiv(out.rows, int64_t{tiling.m})),
        across_(CeilDiv(out.columns, int64_t{tiling.n})) {}

  CATLASS_HOST_DEVICE int64_t Count() const { return out_.batches * down_ * across_; }

  CATLASS_HOST_DEVICE int64_t Down() const { return down_; }

  // Of the first band.
  CATLASS_HOST_DEVICE int64_t Thickness() const {
    return Min(int64_t{tiling_.group}, tiling_.along_n ? across_ : down_);
  }

  CATLASS_HOST_DEVICE Region Tile(int64_t index) const {
    const int64_t stacked = tiling_.along_n ? across_ : down_;
    const int64_t length = tiling_.along_n ? down_ : across_;
    const int64_t group = tiling_.group;
    const int64_t in_matrix = index % (stacked * length);
    const int64_t band = in_matrix / (group * length);
    const int64_t in_band = in_matrix - band * group * length;
    const int64_t thickness = Min(group, stacked - band * group);
    const int64_t level = band * group + in_band % thickness;
    const int64_t step = band % 2 == 0 ? in_band / thickness : length - 1 - in_band / thickness;
    const int64_t row = (tiling_.along_n ? step : level) * tiling_.m;
    const int64_t column = (tiling_.along_n ? level : step) * tiling_.n;
    return {index / (stacked * length), row, column,
            static_cast<uint32_t>(Min(int64_t{tiling_.m}, out_.rows - row)),
            static_cast<uint32_t>(Min(int64_t{tiling_.n}, out_.columns - column))};
  }

 private:
  Operand out_;
  Tiling tiling_;
  int64_t down_;
  int64_t across_;
};

// One tile of the output, summed over a range of k that is not empty.
struct Task {
  Region tile;  // Its batch is that of `a`.
  int64_t first_k;
  int64_t end_k;
  int64_t b_batch;        // Also of the bias.
  int64_t target;         // The matrix that the sum goes to.
  uint32_t matrices = 1;  // More stand for as many tasks, on the next batches. They take one step.
  // In a kernel with several weights: which one, and what stands for `a`, `b` and the bias.
  uint32_t weight = 0;
  const Operand* a = nullptr;
  const Operand* b = nullptr;
  const Operand* bias = nullptr;
  const Operand* a_scales = nullptr;  // Of MXFP8.
  const Operand* b_scales = nullptr;
  bool shares_b = true;  // Another task reads the same tiles of `b`.
};

// The cube core that this core is, or belongs to.
CATLASS_DEVICE int64_t CubeIndex() {
  if constexpr (g_coreType == AscendC::AIV) {
    return AscendC::GetBlockIdx() / AscendC::GetSubBlockNum();
  } else {
    return AscendC::GetBlockIdx();
  }
}

// Where in a task's steps along k a core starts, before it wraps round. Cores that read the same
// tile in step all wait for HBM. Staggered, each fetches a part and finds the rest in L2.
class Stagger {
 public:
  // Neighbours across a band share one operand, and those along it the other. As in a Latin
  // square, both kinds are spread evenly over the steps.
  CATLASS_DEVICE Stagger(const Operand& out, const Tiling& tiling) {
    if (tiling.options & kCarry) carried_ = Max(tiling.a_slots, tiling.b_slots);
    if (!(tiling.options & kStagger)) return;
    const int64_t across = TileScheduler(out, tiling).Thickness(), core = CubeIndex();
    const int64_t along = CeilDiv(int64_t{AscendC::GetBlockNum()}, across);
    places_ = across * along;
    place_ = (core % across * along + core / across * across) % places_;
  }

  // The steps from `first_k` to `end_k`, taken from `start_k` on and round again.
  struct Round {
    int64_t first_k, start_k, end_k;
  };

  // A long k takes several rounds, or L2 would drop a tile before the last of its readers came.
  template <class T>
  CATLASS_DEVICE Round RoundFrom(int64_t first_k, const Task& task, int64_t step) const {
    constexpr int64_t kDepth = kRoundBytes / sizeof(T);
    const int64_t end_k =
        place_ == 0 ? task.end_k : Min(first_k + CeilDiv(kDepth, step) * step, task.end_k);
    const int64_t steps = Max(CeilDiv(end_k - first_k, step), int64_t{1});
    const int64_t start = (steps * place_ / places_ + steps - earlier_ % steps) % steps;
    return {first_k, first_k + start * step, end_k};
  }

  // With kCarry, a task starts with the steps that the last one left in L1.
  CATLASS_DEVICE void EndTask() { earlier_ += carried_; }

 private:
  static constexpr int64_t kRoundBytes = 32768;  // Of each row of `a`.

  int64_t place_ = 0;
  int64_t places_ = 1;
  int64_t carried_ = 0;
  int64_t earlier_ = 0;
};

// A cube core's tasks, among the first `count` tiles. Any class with `Next` can stand in.
// The tiles are dealt out in turn, or in runs if an operand is resident for all of k.
class TileTasks {
 public:
  CATLASS_DEVICE explicit TileTasks(const Matmul& matmul, int64_t count = -1)
      : TileTasks(matmul, matmul.out, count) {}

  // The tiles of something other than the output.
  CATLASS_DEVICE TileTasks(const Matmul& matmul, const Operand& tiled, int64_t count = -1)
      : tiles_(tiled, Tiling::Of(matmul)),
        depth_(matmul.a.columns),
        shares_b_(tiles_.Down() > 1 || (matmul.b.batches > 1 && matmul.b.batch_stride == 0)) {
    const Tiling tiling = Tiling::Of(matmul);
    const int64_t core = CubeIndex(), cores = AscendC::GetBlockNum();
    const bool in_runs = (tiling.a_slots > 0 || tiling.b_slots > 0) && !(tiling.options & kCarry);
    if (count < 0) count = tiles_.Count();
    index_ = in_runs ? count * core / cores : core;
    end_ = in_runs ? count * (core + 1) / cores : count;
    step_ = in_runs ? 1 : cores;
  }

  CATLASS_DEVICE Task At(int64_t index) const {
    const Region tile = tiles_.Tile(index);
    Task task{tile, 0, depth_, tile.batch, tile.batch};
    task.shares_b = shares_b_;
    return task;
  }

  CATLASS_DEVICE bool Next(Task& task) {
    if (index_ >= end_) return false;
    task = At(index_);
    index_ += step_;
    return true;
  }

 private:
  TileScheduler tiles_;
  int64_t depth_;
  bool shares_b_;
  int64_t index_;
  int64_t end_;
  int64_t step_;
};

inline int64_t TileCount(const Matmul& matmul) {
  return TileScheduler(matmul.out, Tiling::Of(matmul)).Count();
}

}  // namespace npu_inductor
