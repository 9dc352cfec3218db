// Roots that reduce a value along its rows or its columns.
//
// The schedules hand them the halves of tiles. Each half leaves one partial result for each of its
// rows or columns at the end of the workspace. The last phase reduces those in the same way, in
// their order, so results repeat bit for bit.
#pragma once

#include "kernels/steps/driver.h"

namespace npu_inductor::gemm {

// An axis of some rows of a chunk. `Fold` overwrites the first scratch area, and gives `Length()`
// results. The padding of a row has no part in them.
struct AlongRows {
  const Chunk& chunk;
  uint32_t rows;

  CATLASS_DEVICE uint32_t Length() const { return rows; }

  template <bool kLargest>
  CATLASS_DEVICE void Fold(const Local<float>& to, const Local<float>& x) const {
    const Local<float> lanes = chunk.Area(0);
    const uint32_t columns = chunk.region.columns;
    const uint8_t step = chunk.Pitch() / kBlockFloats,
                  own = Min(kLanes, chunk.Pitch()) / kBlockFloats;
    const auto count = static_cast<int32_t>(Min(kLanes, columns));
    AscendC::Muls(lanes, x, 1.0f, uint64_t(count), rows,
                  AscendC::UnaryRepeatParams(1, 1, own, step));
    InOrder();
    for (uint32_t first = kLanes; first < columns; first += kLanes) {
      MaxOrAdd<kLargest>(lanes, lanes, x[first], uint64_t{Min(kLanes, columns - first)},
                         static_cast<uint8_t>(rows),
                         AscendC::BinaryRepeatParams(1, 1, 1, own, own, step));
    }
    if constexpr (kLargest) {
      AscendC::WholeReduceMax(to, lanes, count, rows, 1, 1, own,
                              AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    } else {
      AscendC::WholeReduceSum(to, lanes, count, rows, 1, 1, own);
    }
    InOrder();
  }

  // `to` is `x` less its row's result.
  CATLASS_DEVICE void Subtract(const Local<float>& to, const Local<float>& x,
                               const Local<float>& results) const {
    const Local<float> blocks = chunk.Area(0);
    AscendC::Brcb(blocks, results, CeilDiv<kBlockFloats>(rows),
                  AscendC::BrcbRepeatParams(1, kBlockFloats));
    InOrder();
    const uint8_t step = chunk.Pitch() / kBlockFloats;
    for (uint32_t first = 0; first < chunk.Pitch(); first += kLanes) {
      AscendC::Sub(to[first], x[first], blocks, uint64_t{Min(kLanes, chunk.Pitch() - first)}, rows,
                   AscendC::BinaryRepeatParams(1, 1, 0, step, step, 1));
    }
  }
};

struct AlongColumns {
  const Chunk& chunk;
  uint32_t rows;

  CATLASS_DEVICE uint32_t Length() const { return chunk.Pitch(); }

  template <bool kLargest>
  CATLASS_DEVICE void Fold(const Local<float>& to, const Local<float>& x) const {
    const Local<float> left = chunk.Area(0);
    AscendC::Muls(left, x, 1.0f, rows * Length());
    InOrder();
    for (uint32_t count = rows; count > 1; count -= count / 2) {
      MaxOrAdd<kLargest>(left, left, left[(count - count / 2) * Length()], count / 2 * Length());
    }
    AscendC::Muls(to, left, 1.0f, Length());
    InOrder();
  }

  CATLASS_DEVICE void Subtract(const Local<float>& to, const Local<float>& x,
                               const Local<float>& results) const {
    const uint8_t step = Length() / kBlockFloats;
    for (uint32_t first = 0; first < Length(); first += kLanes) {
      AscendC::Sub(to[first], x[first], results[first], uint64_t{Min(kLanes, Length() - first)},
                   rows, AscendC::BinaryRepeatParams(1, 1, 1, step, step, 0));
    }
  }
};

// A kind of reduction. Reducing its results again gives that of all their elements.
template <bool kLargest>
struct Folding {
  template <class Axis>
  CATLASS_DEVICE static void Reduce(const Axis& axis, const Local<float>& to,
                                    const Local<float>& x) {
    axis.template Fold<kLargest>(to, x);
  }
};
using Total = Folding<false>;
using Largest = Folding<true>;

constexpr float kLargestFloat = 3.40282347e38f;

// to = x - shift. The shift is kept finite, so that infinite elements give what they do in torch.
template <class Axis>
CATLASS_DEVICE void ShiftByLargest(const Axis& axis, const Local<float>& to,
                                   const Local<float>& shift, const Local<float>& x) {
  axis.template Fold<true>(shift, x);
  Clamp(shift, shift, kLargestFloat, axis.Length());
  InOrder();
  axis.Subtract(to, x, shift);
  InOrder();
}

struct LogSumExp {
  template <class Axis>
  CATLASS_DEVICE static void Reduce(const Axis& axis, const Local<float>& to,
                                    const Local<float>& x) {
    const Local<float> terms = axis.chunk.Area(1), shift = axis.chunk.Area(2);
    ShiftByLargest(axis, terms, shift, x);
    AscendC::Exp(terms, terms, axis.rows * axis.chunk.Pitch());
    InOrder();
    axis.template Fold<false>(to, terms);
    AscendC::Ln(to, to, axis.Length());
    InOrder();
    AscendC::Add(to, to, shift, axis.Length());
    InOrder();
  }
};

// Stores the results for the columns of a chunk, if it is the last of those rows.
template <class T>
CATLASS_DEVICE void StoreRow(const Chunk& chunk, const Operand& to, int64_t row,
                             const Local<T>& from) {
  const Region& region = chunk.region;
  if (chunk.IsLast()) UbToGm(to, {region.batch, row, region.column, 1, region.columns}, from);
}

// A reduction's output is contiguous, whether it is a row or a column.
CATLASS_DEVICE Operand AsRow(Operand out) {
  out.column_stride = 1;
  return out;
}

// Reduces all the rows that a Driver is given at once, and leaves them staged as `T`. The first row
// of area `kOwn` holds the result so far.
template <class Kind, class T, uint32_t kFrom, uint32_t kOwn, uint32_t kStaged>
struct Down : Step {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const Local<float> own = chunk.Area(kOwn);
    Kind::Reduce(AlongColumns{chunk, chunk.strip_rows},
                 own[chunk.IsFirstStrip() ? 0 : chunk.Pitch()], chunk.Area(kFrom));
    if (!chunk.IsFirstStrip()) Kind::Reduce(AlongColumns{chunk, 2}, own, own);
    if (!chunk.IsLastStrip()) return;
    Chunk row = chunk;
    row.strip_rows = 1;
    Convert(chunk.Staged<T>(kStaged), own, row);
  }
};

// A root that leaves partial results. Up to this one, the tree's roots leave so many for each row,
// and so many for each column.
template <bool kPerRow, uint32_t kOfRows, uint32_t kOfColumns>
struct Partial : Step {
  static constexpr bool kReduces = true;

  CATLASS_HOST_DEVICE static int64_t PartialBytes(const Matmul& matmul) {
    return kOfRows * Bytes(Shape(matmul, true)) + kOfColumns * Bytes(Shape(matmul, false));
  }

 protected:
  // A row for each column of tiles, or for each half of a row of tiles.
  CATLASS_DEVICE static Operand Partials(const Matmul& matmul) {
    Operand partials = Shape(matmul, kPerRow);
    partials.data = matmul.workspace + (matmul.workspace_bytes - PartialBytes(matmul));
    return partials;
  }

  // Each matrix of the product has left `matrices` of partial results.
  template <class Tree>
  CATLASS_DEVICE static void CombineWith(const Matmul& matmul, uint32_t matrices) {
    const Operand partials = Partials(matmul);
    const int64_t even = CeilDiv(partials.batches * partials.columns, CoresOfOwnSide());
    const auto width = static_cast<uint32_t>(Min(RoundUp<kLanes>(even), int64_t{256}));
    const TileScheduler pieces(partials, {static_cast<uint32_t>(partials.rows), width});
    Tree driver(matmul);
    for (int64_t i = AscendC::GetBlockIdx(); i < pieces.Count(); i += CoresOfOwnSide()) {
      Region source = pieces.Tile(i);
      source.batch *= matrices;
      driver.Run(pieces.Tile(i), partials, source, 1, 0);
    }
    driver.Finish();
  }

 private:
  CATLASS_HOST_DEVICE static Operand Shape(const Matmul& matmul, bool per_row) {
    const Operand& out = matmul.out;
    const int64_t m = Tiling::Of(matmul).m, n = Tiling::Of(matmul).n;
    const int64_t pieces =
        per_row ? CeilDiv(out.columns, n) : 2 * CeilDiv(out.rows, m) - (out.rows % m == 1);
    const int64_t length = per_row ? out.rows : out.columns;
    return Operand::Dense<float>(nullptr, out.batches, pieces, length, RoundUp<kFractal>(length));
  }

  CATLASS_HOST_DEVICE static int64_t Bytes(const Operand& x) {
    return x.batches * x.batch_stride * x.element_bytes;
  }
};

// What the reductions into output `kNumber` share.
template <class F, uint32_t kNumber, class T, class Kind, bool kPerRow, uint32_t... kCounts>
struct Reduction : Partial<kPerRow, kCounts...> {
  CATLASS_DEVICE static void Combine(const Matmul& matmul) {
    Reduction::template CombineWith<Driver<5, 4, Sum<float, 0, 3, 0>, Result>>(matmul, 1);
  }

 private:
  struct Result : Down<Kind, T, 3, 4, 2> {
    CATLASS_DEVICE static void Store(const Chunk& chunk) {
      const Operand& out = F::template Get<Role::kOutput>(chunk.matmul, kNumber);
      StoreRow(chunk, AsRow(out), 0, chunk.Staged<T>(2));
    }
  };
};

template <class F, uint32_t kNumber, class T, uint32_t kFrom, uint32_t kStaged, class Kind,
          uint32_t... kCounts>
struct ReduceRows : Reduction<F, kNumber, T, Kind, true, kCounts...> {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Kind::Reduce(AlongRows{chunk, chunk.strip_rows}, chunk.Staged<float>(kStaged)[chunk.strip_row],
                 chunk.Area(kFrom));
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    const Region& region = chunk.region;
    const int64_t piece = region.column / Tiling::Of(chunk.matmul).n;
    UbToGm(ReduceRows::Partials(chunk.matmul), {region.batch, piece, region.row, 1, region.rows},
           chunk.Staged<float>(kStaged));
  }
};

template <class F, uint32_t kNumber, class T, uint32_t kFrom, uint32_t kStaged, uint32_t kOwn,
          class Kind, uint32_t... kCounts>
struct ReduceColumns : Reduction<F, kNumber, T, Kind, false, kCounts...> {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Down<Kind, float, kFrom, kOwn, kStaged>::Compute(chunk);
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    const int64_t row = chunk.whole.row, m = Tiling::Of(chunk.matmul).m;
    StoreRow(chunk, ReduceColumns::Partials(chunk.matmul), row / m * 2 + (row % m != 0),
             chunk.Staged<float>(kStaged));
  }
};

}  // namespace npu_inductor::gemm
