// For outputs too small to occupy every core: the cube cores sum separate ranges of k into the
// workspace, and then those are added up in a fixed order, so results repeat bit for bit.
#pragma once

#include "kernels/cube_adder.h"
#include "kernels/cube_matmul.h"
#include "kernels/epilogue.h"
#include "kernels/phases.h"

namespace npu_inductor {

// A `Finisher` on the vector cores applies alpha and the bias. With `CubeAdder` the kernel takes
// what CubeMatmul takes, and the first range starts from the bias.
template <class T, class Finisher = Epilogue<T>>
class SplitKMatmul : public TiledKernel<T> {
 public:
  static const char* WhyNot(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    if (tiling.splits > kMaxSplits) return "k is split more than 16 ways";
    if (matmul.out.columns >= kRowStrideLimit) return "n is 2^30 or more";
    if constexpr (kOnCube) {
      if (matmul.out.batches * RoundUp<kFractal>(matmul.out.columns) * kMaxSplits >=
          kRowStrideLimit) {
        return "the batches have 2^26 columns or more";
      }
      return CubeMatmul<T>::WhyNot(matmul);
    }
    const char* reason = WhyNotEpilogue(matmul);
    return reason ? reason : WhyNotTiling<T>(tiling, false);
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    const Operand sums = Sums(matmul);
    return sums.batches * sums.rows * RoundUp<kFractal>(sums.columns) * sums.element_bytes;
  }

  static aclError Launch(const Call& call) {
    const int64_t tasks = TileCount(Multiplication::Arguments(call.matmul));
    return Phases<Multiplication, Reduction>::Launch(call, tasks);
  }

 private:
  static constexpr bool kOnCube = kSideOf<Finisher> == Side::kCube;
  static constexpr uint32_t kChunkColumns = kOnCube ? CubeAdder<T>::kMostColumns : 256;
  static constexpr uint32_t kMaxSplits = CubeAdder<T>::kMostParts;

  // The length of a range of k, in whole L1 tiles.
  CATLASS_HOST_DEVICE static int64_t Range(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    return RoundUp(CeilDiv(matmul.a.columns, int64_t{tiling.splits}), int64_t{tiling.k});
  }

  // The batches of the output, once for each range.
  CATLASS_HOST_DEVICE static Operand Sums(const Matmul& matmul) {
    const Operand& out = matmul.out;
    const int64_t matrices = CeilDiv(matmul.a.columns, Range(matmul)) * out.batches;
    if (kOnCube)
      return CubeAdder<T>::Interleaved(matmul.workspace, matrices, out.rows, out.columns);
    return Operand::Dense<Accumulator<T>>(matmul.workspace, matrices, out.rows, out.columns,
                                          RoundUp<kFractal>(out.columns));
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

  // `out` is the sums.
  struct Multiplication : KernelBase<T> {
    static constexpr Side kSide = Side::kCube;

    CATLASS_HOST_DEVICE static Matmul Arguments(Matmul matmul) {
      matmul.out = Sums(matmul);
      if (!kOnCube) matmul.bias = Operand{};
      matmul.workspace_bytes = 0;
      return matmul;
    }

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      if constexpr (RunsOn(kSide)) {
        using Sink = DirectSink<Accumulator<T>>;
        Sink sink{matmul.out};
        BlockLoop<T, Sink> loop(matmul, matmul.bias, sink);
        loop.Run(RangeTasks{TileTasks(matmul), matmul.a.batches, Range(matmul)});
      }
    }
  };

  // `a` is the sums.
  struct Reduction : KernelBase<T> {
    static constexpr Side kSide = kSideOf<Finisher>;

    CATLASS_HOST_DEVICE static Matmul Arguments(Matmul matmul) {
      matmul.a = Sums(matmul);
      matmul.b = Operand{};
      matmul.workspace_bytes = 0;
      return matmul;
    }

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      if constexpr (RunsOn(kSide)) {
        const Operand& out = matmul.out;
        const int64_t cores = CoresOfOwnSide();
        const int64_t strips = out.batches * CeilDiv<kChunkColumns>(out.columns);
        const int64_t even = CeilDiv(out.rows, Max(cores / strips, int64_t{1}));
        const TileScheduler chunks(out,
                                   {static_cast<uint32_t>(Min(even, int64_t{64})), kChunkColumns});
        const auto parts = static_cast<uint32_t>(matmul.a.batches / out.batches);
        Finisher finisher(matmul);
        for (int64_t i = AscendC::GetBlockIdx(); i < chunks.Count(); i += cores) {
          const Region chunk = chunks.Tile(i);
          finisher.Run(chunk, matmul.a, chunk, parts, out.batches);
        }
        finisher.Finish();
      }
    }
  };
};

}  // namespace npu_inductor
