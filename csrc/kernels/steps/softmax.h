// The root that gives what a softmax along the rows needs, from one exponential of each element.
#pragma once

#include "kernels/steps/reductions.h"

namespace npu_inductor::gemm {

// Of some elements x: their largest, kept finite; and with d = x - shift, the sums of exp(d) and of
// d * exp(d).
struct Moments {
  static constexpr uint32_t kCount = 3;

  Local<float> shift;
  Local<float> sum;
  Local<float> weighted;

  CATLASS_DEVICE static Moments InAreas(const Chunk& chunk, uint32_t first, uint32_t offset = 0) {
    return {chunk.Area(first)[offset], chunk.Area(first + 1)[offset],
            chunk.Area(first + 2)[offset]};
  }

  CATLASS_DEVICE static Local<float> Staged(const Chunk& chunk, uint32_t area, uint32_t moment) {
    return chunk.Staged<float>(area)[moment * chunk.capacity / 4];
  }

  // Sets `shift`, which may be `x`. It leaves d in the second scratch area and exp(d) in the third.
  template <class Axis>
  CATLASS_DEVICE void Exponentiate(const Axis& axis, const Local<float>& x) const {
    const Local<float> d = axis.chunk.Area(1), terms = axis.chunk.Area(2);
    const uint32_t count = axis.rows * axis.chunk.Pitch();
    ShiftByLargest(axis, d, terms, x);
    AscendC::Muls(shift, terms, 1.0f, axis.Length());
    InOrder();
    AscendC::Exp(terms, d, count);
    InOrder();
    AscendC::Maxs(d, d, -kLargestFloat, count);  // Else a masked element would give 0 * -inf.
    InOrder();
  }

  CATLASS_DEVICE void OfElements(const AlongRows& axis, const Local<float>& x) const {
    const Local<float> d = axis.chunk.Area(1), terms = axis.chunk.Area(2);
    Exponentiate(axis, x);
    AscendC::Mul(d, d, terms, axis.chunk.Count());
    axis.Fold<false>(sum, terms);
    axis.Fold<false>(weighted, d);
  }

  // It overwrites `parts`, which have a row for each part of the elements.
  CATLASS_DEVICE void OfParts(const AlongColumns& axis, const Moments& parts) const {
    const Local<float> d = axis.chunk.Area(1), terms = axis.chunk.Area(2);
    const uint32_t count = axis.rows * axis.Length();
    Exponentiate(axis, parts.shift);
    AscendC::Mul(parts.sum, parts.sum, terms, count);
    AscendC::Mul(parts.weighted, parts.weighted, terms, count);
    InOrder();
    AscendC::Mul(d, d, parts.sum, count);
    InOrder();
    AscendC::Add(d, d, parts.weighted, count);
    axis.Fold<false>(sum, parts.sum);
    axis.Fold<false>(weighted, d);
  }
};

// Outputs `kFirst` and the next two get each row's shift, the logarithm of its sum, and its
// entropy. A tile's three partial results are matrices that follow each other.
template <class F, uint32_t kFirst, uint32_t kFrom, uint32_t kStaged, uint32_t... kCounts>
struct Softmax : Partial<true, kCounts...> {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const uint32_t row = chunk.strip_row;
    const Moments to{Moments::Staged(chunk, kStaged, 0)[row],
                     Moments::Staged(chunk, kStaged, 1)[row],
                     Moments::Staged(chunk, kStaged, 2)[row]};
    to.OfElements(AlongRows{chunk, chunk.strip_rows}, chunk.Area(kFrom));
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    const Region& region = chunk.region;
    const int64_t piece = region.column / Tiling::Of(chunk.matmul).n;
    for (uint32_t i = 0; i < Moments::kCount; ++i) {
      UbToGm(Softmax::Partials(chunk.matmul),
             {region.batch * Moments::kCount + i, piece, region.row, 1, region.rows},
             Moments::Staged(chunk, kStaged, i));
    }
  }

  CATLASS_DEVICE static void Combine(const Matmul& matmul) {
    using Tree =
        Driver<9, 8, Sum<float, 0, 3, 0>, Sum<float, 1, 4, 2>, Sum<float, 2, 5, 4>, Result>;
    Softmax::template CombineWith<Tree>(matmul, Moments::kCount);
  }

 private:
  // The first rows of areas 6 to 8 hold the moments so far.
  struct Result : Step {
    static constexpr uint32_t kOwn = 6, kStagedOut = 6;

    CATLASS_DEVICE static void Compute(const Chunk& chunk) {
      const uint32_t length = chunk.Pitch();
      const Moments own = Moments::InAreas(chunk, kOwn);
      Moments::InAreas(chunk, kOwn, chunk.IsFirstStrip() ? 0 : length)
          .OfParts(AlongColumns{chunk, chunk.strip_rows}, Moments::InAreas(chunk, 3));
      if (!chunk.IsFirstStrip()) own.OfParts(AlongColumns{chunk, 2}, own);
      if (!chunk.IsLastStrip()) return;
      const Local<float> log_sum = Moments::Staged(chunk, kStagedOut, 1);
      AscendC::Muls(Moments::Staged(chunk, kStagedOut, 0), own.shift, 1.0f, length);
      AscendC::Ln(log_sum, own.sum, length);
      AscendC::Div(own.weighted, own.weighted, own.sum, length);
      InOrder();
      AscendC::Sub(Moments::Staged(chunk, kStagedOut, 2), log_sum, own.weighted, length);
      InOrder();
    }

    CATLASS_DEVICE static void Store(const Chunk& chunk) {
      for (uint32_t i = 0; i < Moments::kCount; ++i) {
        StoreRow(chunk, AsRow(F::template Get<Role::kOutput>(chunk.matmul, kFirst + i)), 0,
                 Moments::Staged(chunk, kStagedOut, i));
      }
    }
  };
};

}  // namespace npu_inductor::gemm
