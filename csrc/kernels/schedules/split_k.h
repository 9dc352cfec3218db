// For outputs too small to occupy every core: the cube cores sum separate ranges of k into the
// workspace, and then those are added up in a fixed order, so results repeat bit for bit.
#pragma once

#include "kernels/schedules/tiles.h"

namespace npu_inductor::gemm {

template <class F, class Epilogue>
class SplitK : public Tiles<F, Epilogue> {
 public:
  static constexpr bool kHasRanges = true;

  static const char* WhyNot(const Matmul& matmul) {
    const Operand& out = matmul.out;
    if (Tiling::Of(matmul).splits > kMaxSplits) return "k is split more than 16 ways";
    if (out.columns >= kRowStrideLimit) return "n is 2^30 or more";
    const bool is_too_wide =
        kOnCube && out.batches * RoundUp<kFractal>(out.columns) * kMaxSplits >= kRowStrideLimit;
    return is_too_wide ? "the batches have 2^26 columns or more" : nullptr;
  }

  static int64_t Blocks(const Matmul& matmul) { return Ranges(matmul) * TileCount(matmul); }

  static int64_t WorkspaceBytes(const Matmul& matmul, int64_t) {
    const Operand sums = Sums(matmul);
    return sums.batches * sums.rows * RoundUp<kTileStep<T>>(sums.columns) * sums.element_bytes;
  }

  template <class Gate>
  CATLASS_DEVICE static void Multiply([[maybe_unused]] const Matmul& matmul,
                                      [[maybe_unused]] Gate&& gate) {
    if constexpr (RunsOn(Side::kCube)) {
      Operand tiled = matmul.out;
      tiled.batches *= Ranges(matmul);
      const RangeTasks ranges{TileTasks(matmul, tiled), matmul.out.batches, Range(matmul)};
      Sink sink{matmul, Sums(matmul)};
      BlockLoop<T, Sink, TermsOf<F>> loop(matmul, Epilogue::BiasOnCube(matmul), sink);
      loop.Run(gate.Of(Products<F, RangeTasks>(matmul, ranges)));
    }
  }

  CATLASS_DEVICE static void Add(const Matmul& matmul) {
    const Operand &out = matmul.out, sums = Sums(matmul);
    const int64_t cores = CoresOfOwnSide();
    const int64_t strips = out.batches * CeilDiv<kChunkColumns>(out.columns);
    const int64_t even = CeilDiv(out.rows, Max(cores / strips, int64_t{1}));
    const Tiling small{static_cast<uint32_t>(Min(even, int64_t{64})), kChunkColumns};
    constexpr bool kInHalves = Epilogue::Adder::kReduces;
    const TileScheduler chunks(out, kInHalves ? Tiling::Of(matmul) : small);
    const auto parts = static_cast<uint32_t>(Ranges(matmul));
    typename Epilogue::Adder adder(matmul);
    for (int64_t i = AscendC::GetBlockIdx(); i < chunks.Count() << kInHalves; i += cores) {
      const Region chunk = kInHalves ? HalfOf(chunks.Tile(i / 2), i % 2) : chunks.Tile(i);
      Region source = chunk;
      source.batch *= F::kProducts;
      adder.Run(chunk, sums, source, parts, out.batches * F::kProducts);
    }
    adder.Finish();
  }

 private:
  using T = typename F::Element;
  static constexpr bool kOnCube = Epilogue::Adder::kSide == Side::kCube;
  static constexpr uint32_t kChunkColumns = kOnCube ? CubeAdder<float>::kMostColumns : 256;
  static constexpr uint32_t kMaxSplits = CubeAdder<float>::kMostParts;

  // The length of a range of k, in whole L1 tiles.
  CATLASS_HOST_DEVICE static int64_t Range(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    return RoundUp(CeilDiv(matmul.a.columns, int64_t{tiling.splits}), int64_t{tiling.k});
  }

  CATLASS_HOST_DEVICE static int64_t Ranges(const Matmul& matmul) {
    return CeilDiv(matmul.a.columns, Range(matmul));
  }

  // The batches of the output, once for each range.
  CATLASS_HOST_DEVICE static Operand Sums(const Matmul& matmul) {
    const Operand& out = matmul.out;
    return SplitK::Parts(matmul.workspace, Ranges(matmul) * out.batches, out.rows, out.columns);
  }

  // Each tile of the sums, over the range of k that its matrix stands for.
  struct RangeTasks {
    TileTasks tiles;
    int64_t batches;
    int64_t range;

    CATLASS_DEVICE bool Next(Task& task) {
      if (!tiles.Next(task)) return false;
      task.tile.batch = task.b_batch = task.target % batches;
      task.first_k = task.target / batches * range;
      task.end_k = Min(task.first_k + range, task.end_k);
      return true;
    }
  };

  struct Sink {
    const Matmul& matmul;
    Operand sums;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) const {
      Region part = task.tile;
      part.batch = task.target * F::kProducts + task.weight;
      part.column -= F::FirstColumn(matmul, task.weight);
      L0CToGm<Accumulator<T>>(sums, part, l0c, unit_flag);
    }
  };
};

}  // namespace npu_inductor::gemm
