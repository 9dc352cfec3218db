// a @ b, plus a row of bias, with no core idle in the last wave. The tiles that fill whole waves
// are computed as usual. The steps along k of the others are laid end to end and shared evenly;
// then each tile's parts are added in a fixed order, so results repeat bit for bit.
#pragma once

#include "kernels/cube_adder.h"
#include "kernels/cube_matmul.h"
#include "kernels/epilogue.h"
#include "kernels/phases.h"

namespace npu_inductor {

// A `Whole` takes over the whole waves. Its `Run(matmul, tiles, workspace)` is called on all cores.
template <class T, class Finisher = Epilogue<T>, class Whole = void>
class StreamKMatmul : public TiledKernel<T> {
 public:
  static constexpr bool kTakesWatcher = kSideOf<Finisher> == Side::kCube;

  static const char* WhyNot(const Matmul& matmul) {
    if (Tiling::Of(matmul).n > 512) return "its tiles are over 512 wide";
    return CubeMatmul<T>::WhyNot(matmul);
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return SpanBytes(Tail(matmul).Parts(matmul));
  }

  static aclError Launch(const Call& call) {
    const Tail tail(call.matmul);
    return Phases<Multiplication, Reduction>::Launch(call, Max(tail.first, tail.cores));
  }

  // As the launch above, within another that is in batch mode and has all the cores.
  template <class Watcher>
  CATLASS_DEVICE static void Run(const Matmul& matmul, Watcher& watcher) {
    Multiplication::Run(matmul, watcher);
    HandOver<Side::kCube, Side::kCube>();
    Reduction::Run(Reduction::Arguments(matmul));
  }

 private:
  static constexpr int64_t kMaxParts = 8;
  static constexpr bool kHasWhole = !std::is_void_v<Whole>;

  // The tiles from `first` on. Core c takes steps c * share to (c + 1) * share of them, and puts
  // its part of the t-th in matrix c + t, so that each tile's parts follow each other.
  struct Tail {
    CATLASS_HOST_DEVICE explicit Tail(const Matmul& matmul) {
      const Tiling tiling = Tiling::Of(matmul);
      const int64_t count = TileScheduler(matmul.out, tiling).Count(), all = matmul.cube_cores;
      tiles = count % all;
      first = count - tiles;
      steps = CeilDiv(matmul.a.columns, int64_t{tiling.k});
      share = Max(CeilDiv(tiles * steps, all), CeilDiv(steps, kMaxParts - 1));
      cores = CeilDiv(tiles * steps, share);
    }

    CATLASS_HOST_DEVICE Operand Parts(const Matmul& matmul) const {
      const Tiling tiling = Tiling::Of(matmul);
      const int64_t rows = Min(int64_t{tiling.m}, matmul.out.rows);
      if (kSideOf<Finisher> == Side::kCube) {
        return CubeAdder<T>::Interleaved(matmul.workspace, cores + tiles, rows, tiling.n);
      }
      return Operand::Dense<float>(matmul.workspace, cores + tiles, rows, tiling.n, tiling.n);
    }

    int64_t first;
    int64_t tiles;
    int64_t steps;
    int64_t share;
    int64_t cores;
  };

  // A target below 0 stands for a matrix of the parts.
  class Tasks {
   public:
    CATLASS_DEVICE Tasks(const Matmul& matmul, const Tail& tail)
        : whole_(matmul, kHasWhole ? 0 : tail.first),
          tail_(tail),
          k_(Tiling::Of(matmul).k),
          step_(CubeIndex() * tail.share),
          end_(Min(step_ + tail.share, tail.tiles * tail.steps)) {}

    CATLASS_DEVICE bool Next(Task& task) {
      if (whole_.Next(task)) return true;
      if (step_ >= end_) return false;
      const int64_t tile = step_ / tail_.steps, start = tile * tail_.steps;
      task = whole_.At(tail_.first + tile);
      task.first_k = (step_ - start) * k_;
      step_ = Min(start + tail_.steps, end_);
      task.end_k = Min((step_ - start) * k_, task.end_k);
      task.target = -1 - (CubeIndex() + tile);
      return true;
    }

   private:
    TileTasks whole_;
    Tail tail_;
    int64_t k_;
    int64_t step_;
    int64_t end_;
  };

  struct Sink {
    DirectSink<T> whole;
    Operand parts;

    CATLASS_DEVICE void Store(const Task& task, const Local<float>& l0c, UnitFlag unit_flag) const {
      if (task.target >= 0) return whole.Store(task, l0c, unit_flag);
      const Region part{-1 - task.target, 0, 0, task.tile.rows, task.tile.columns};
      L0CToGm<float>(parts, part, l0c, unit_flag);
    }
  };

  struct Multiplication : KernelBase<T> {
    static constexpr Side kSide = Side::kCube;
    static constexpr bool kWritesAllOfOut = false;
    static constexpr bool kCrossCoreFlags = kHasWhole;

    CATLASS_HOST_DEVICE static const Matmul& Arguments(const Matmul& matmul) { return matmul; }

    template <class Watcher = Unwatched>
    CATLASS_DEVICE static void Run(const Matmul& matmul, [[maybe_unused]] Watcher&& watcher = {}) {
      const Tail tail(matmul);
      if constexpr (kHasWhole) {
        const Operand parts = tail.Parts(matmul);
        Whole::Run(matmul, tail.first,
                   parts.data + parts.batches * parts.batch_stride * sizeof(float));
      }
      if constexpr (RunsOn(kSide)) {
        Sink sink{{matmul.out}, tail.Parts(matmul)};
        BlockLoop<T, Sink>(matmul, matmul.bias, sink).Run(watcher.Of(Tasks(matmul, tail)));
      }
    }
  };

  // `b` is the parts. The rows of the tail's tiles are laid end to end, and shared evenly too.
  struct Reduction : KernelBase<T> {
    static constexpr Side kSide = kSideOf<Finisher>;
    static constexpr bool kWritesAllOfOut = false;

    CATLASS_HOST_DEVICE static Matmul Arguments(Matmul matmul) {
      matmul.b = Tail(matmul).Parts(matmul);
      matmul.bias = Operand{};
      matmul.workspace_bytes = 0;
      return matmul;
    }

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      if constexpr (RunsOn(kSide)) {
        const Tail tail(matmul);
        const TileScheduler tiles(matmul.out, Tiling::Of(matmul));
        const int64_t height = matmul.b.rows, all = tail.tiles * height;
        const int64_t first = all * AscendC::GetBlockIdx() / CoresOfOwnSide();
        const int64_t end = all * (AscendC::GetBlockIdx() + 1) / CoresOfOwnSide();
        Finisher finisher(matmul);
        for (int64_t tile = first / height; tile * height < end; ++tile) {
          Region strip = tiles.Tile(tail.first + tile);
          const int64_t skipped = Max(first - tile * height, int64_t{0});
          const int64_t rows = Min(end - tile * height, int64_t{strip.rows}) - skipped;
          if (rows <= 0) continue;
          strip.row += skipped;
          strip.rows = static_cast<uint32_t>(rows);
          const int64_t first_core = tile * tail.steps / tail.share;
          const int64_t last_core = ((tile + 1) * tail.steps - 1) / tail.share;
          const Region source{first_core + tile, skipped, 0, strip.rows, strip.columns};
          finisher.Run(strip, matmul.b, source, static_cast<uint32_t>(last_core - first_core + 1),
                       1);
        }
        finisher.Finish();
      }
    }
  };
};

}  // namespace npu_inductor
