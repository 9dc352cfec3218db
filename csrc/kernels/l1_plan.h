// How the block loop divides L1, and which tilings fit a core.
#pragma once

#include "kernels/matmul.h"
#include "kernels/scheduler.h"
#include "kernels/tiles.h"

namespace npu_inductor {

constexpr uint32_t kMaxStages = 4;
constexpr uint32_t kMaxSlots = 16;
constexpr uint32_t kMaxMatrices = 256;

// Equal slots in L1, taken in turn.
struct Slots {
  uint32_t start;
  uint32_t bytes;
  uint32_t count;

  CATLASS_HOST_DEVICE uint32_t At(uint32_t index) const { return start + index * bytes; }
  CATLASS_HOST_DEVICE uint32_t End() const { return At(count); }
};

// A column of ones, then the slots of `a`, of `b` and of the rows of bias.
template <class T>
struct L1Plan {
  CATLASS_HOST_DEVICE L1Plan(const Tiling& tiling, bool with_bias) {
    constexpr uint32_t kSize = sizeof(T);
    const uint32_t line = Max(tiling.matrices, 1u) * tiling.k * kSize;
    by_table = kBiasTableTakes<BiasOf<T>> && tiling.n * sizeof(float) <= Arch::BIAS_SIZE;
    ones = with_bias && !by_table ? tiling.m * kFractal * kSize : 0;
    a = {ones, tiling.m * line, Max(tiling.a_slots, tiling.stages)};
    b = {a.End(), tiling.n * line, Max(tiling.b_slots, tiling.stages)};
    const uint32_t row = tiling.n * sizeof(BiasOf<T>);
    const uint32_t bias_bytes = by_table ? RoundUp<Catlass::BYTE_PER_C2>(row) : kFractal * row;
    bias = {b.End(), with_bias ? bias_bytes : 0, tiling.stages};
  }

  // A bias that the bias table cannot take is added as the product of a column of ones with it.
  bool by_table;
  uint32_t ones;
  Slots a;
  Slots b;
  Slots bias;
};

template <class T>
const char* WhyNotTiling(const Tiling& tiling, bool with_bias) {
  for (const uint32_t side : {tiling.m, tiling.n, tiling.k, tiling.l0_k}) {
    if (side == 0 || side % kTileStep<T> != 0 || side > 4096) return "a tile's side is not legal";
  }
  if (tiling.stages < 2 || tiling.stages > kMaxStages || tiling.group == 0 || tiling.splits == 0 ||
      Max(tiling.a_slots, tiling.b_slots) > kMaxSlots || tiling.matrices > kMaxMatrices) {
    return "the stages, slots, group, splits or matrices are not legal";
  }
  const bool fits = uint64_t{tiling.matrices} * (tiling.m + tiling.n) * tiling.k < Arch::L1_SIZE &&
                    L1Plan<T>(tiling, with_bias).bias.End() <= Arch::L1_SIZE &&
                    2 * tiling.m * tiling.l0_k * sizeof(T) <= Arch::L0A_SIZE &&
                    2 * tiling.n * tiling.l0_k * sizeof(T) <= Arch::L0B_SIZE &&
                    tiling.m * tiling.n * sizeof(float) <= Arch::L0C_SIZE;
  return fits ? nullptr : "the tiles do not fit the core's buffers";
}

// Loads one operand's tiles into its slots. A resident operand has a slot for each step along k,
// so the next task on the same rows of `a` (or columns of `b`) finds its tiles there already.
//
// It needs no flags of its own: with at least as many slots as stages, whatever last read a slot
// is done by the time that the stage is free.
template <class T>
class TileLoader {
 public:
  CATLASS_DEVICE TileLoader(const Operand& from, const Slots& slots, bool resident)
      : from_(from), slots_(slots), resident_(resident) {
    for (uint32_t slot = 0; resident && slot < slots.count; ++slot) held_[slot].matrices = 0;
  }

  CATLASS_DEVICE L1Tile<T> Load(const Buffers& buffers, const Region& region, uint32_t matrices,
                                const Operand* instead = nullptr, Via via = Via::kL2) {
    const Operand& from = instead ? *instead : from_;
    const Local<T> l1 = buffers.l1Buf.template GetBufferByByte<T>(slots_.At(next_));
    if (!resident_ || Replaces(held_[next_], from, region, matrices)) {
      MatricesToL1(l1, from, region, matrices, via);
    }
    next_ = next_ + 1 < slots_.count ? next_ + 1 : 0;
    return {l1, region.rows, region.columns, from.Transposed()};
  }

 private:
  struct Content {
    const Operand* from;
    GM_ADDR first;
    uint32_t rows;
    uint32_t columns;
    uint32_t matrices;
  };

  CATLASS_DEVICE static bool Replaces(Content& held, const Operand& from, const Region& region,
                                      uint32_t matrices) {
    GM_ADDR first = from.data + from.Offset(region) * sizeof(T);
    const bool same = held.matrices == matrices && held.first == first &&
                      held.rows == region.rows && held.columns == region.columns &&
                      held.from == &from;
    held = {&from, first, region.rows, region.columns, matrices};
    return !same;
  }

  const Operand& from_;
  const Slots slots_;
  const bool resident_;
  Content held_[kMaxSlots];
  uint32_t next_ = 0;
};

}  // namespace npu_inductor
