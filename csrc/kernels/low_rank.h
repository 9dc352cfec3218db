// A product's term: two thin factors of its own, which the cube multiplies into the same sums.
// They may be float32 beside 16-bit matrices, since L0C holds floats for both.
#pragma once

#include "kernels/block_loop.h"
#include "kernels/form_checks.h"

namespace npu_inductor::gemm {

// Each stage of L1 has room for a tile of both factors, from `start` on.
template <class F>
class LowRank {
 public:
  using Factor = typename F::Factor;
  static constexpr bool kExists = true;

  // With no columns in `left`, there is nothing to add.
  struct Held {
    L1Tile<Factor> left;
    L1Tile<Factor> right;
  };

  static bool TakesShapes(const Matmul& matmul) {
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand &left = Left(matmul, weight), &right = Right(matmul, weight);
      const Operand& b = F::template Get<Role::kWeight>(matmul, weight);
      const bool fits = HasShape(left, Shaped(1, matmul.a.rows, right.rows)) &&
                        HasShape(right, Shaped(1, right.rows, b.columns));
      if (left.Exists() && !fits) return false;
    }
    return matmul.out.batches == 1;
  }

  static const char* WhyNot(const Matmul& matmul, uint32_t start) {
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand &left = Left(matmul, weight), &right = Right(matmul, weight);
      if (left.Exists() && !(HasUnitStride(left) && HasUnitStride(right))) {
        return "a term's factor has no unit stride";
      }
    }
    const Tiling tiling = Tiling::Of(matmul);
    if (tiling.matrices > 1) return "batched loads take no term";
    const int64_t bytes = tiling.stages * (tiling.m + tiling.n) * LineBytes(matmul);
    const bool fits = start + bytes <= Arch::L1_SIZE && SliceDepth(tiling) > 0;
    return fits ? nullptr : "a term's factors do not fit the core's buffers";
  }

  // As much as half of L0A and of L0B hold.
  CATLASS_HOST_DEVICE static uint32_t SliceDepth(const Tiling& tiling) {
    const uint32_t line = Min(Arch::L0A_SIZE / 2 / tiling.m, Arch::L0B_SIZE / 2 / tiling.n);
    return RoundDown<kFractal>(line / uint32_t{sizeof(Factor)});
  }

  CATLASS_DEVICE LowRank(const Matmul& matmul, uint32_t start) : matmul_(matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    const auto line = static_cast<uint32_t>(LineBytes(matmul));
    left_ = {start, tiling.m * line, tiling.stages};
    right_ = {left_.End(), tiling.n * line, tiling.stages};
  }

  // MTE2.
  CATLASS_DEVICE Held Load(const Buffers& buffers, const Task& task, uint32_t stage) const {
    const Operand &left = Left(matmul_, task.weight), &right = Right(matmul_, task.weight);
    if (!left.Exists() || left.columns == 0) return {};
    const Region& tile = task.tile;
    const auto rank = static_cast<uint32_t>(left.columns);
    return {GmToL1(buffers.l1Buf.template GetBufferByByte<Factor>(left_.At(stage)), left,
                   {0, tile.row, 0, tile.rows, rank}),
            GmToL1(buffers.l1Buf.template GetBufferByByte<Factor>(right_.At(stage)), right,
                   {0, 0, tile.column, rank, tile.columns})};
  }

 private:
  CATLASS_HOST_DEVICE static const Operand& Left(const Matmul& matmul, uint32_t weight) {
    return F::template Get<Role::kLeftFactor>(matmul, weight);
  }

  CATLASS_HOST_DEVICE static const Operand& Right(const Matmul& matmul, uint32_t weight) {
    return F::template Get<Role::kRightFactor>(matmul, weight);
  }

  // Of the deepest term.
  CATLASS_HOST_DEVICE static int64_t LineBytes(const Matmul& matmul) {
    int64_t rank = 0;
    for (uint32_t weight = 0; weight < F::kWeights; ++weight) {
      const Operand& left = Left(matmul, weight);
      if (left.Exists()) rank = Max(rank, left.columns);
    }
    return RoundUp<kFractal>(rank) * int64_t{sizeof(Factor)};
  }

  const Matmul& matmul_;
  Slots left_;
  Slots right_;
};

template <class F>
using TermsOf = std::conditional_t<F::kHasTerms, LowRank<F>, NoTerms>;

}  // namespace npu_inductor::gemm
