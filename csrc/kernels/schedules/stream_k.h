// Leaves no core idle in the last wave. The tiles that fill whole waves are computed as usual. The
// steps along k of the others are laid end to end and shared evenly; then each tile's parts are
// added in a fixed order, so results repeat bit for bit.
#pragma once

#include "kernels/schedules/tiles.h"

namespace npu_inductor::gemm {

template <class F, class Epilogue>
class StreamK : public Tiles<F, Epilogue> {
 public:
  static constexpr bool kHasRanges = true;

  static const char* WhyNot(const Matmul& matmul) {
    return Tiling::Of(matmul).n > 512 ? "its tiles are over 512 wide" : nullptr;
  }

  static int64_t Blocks(const Matmul& matmul) {
    const Tail tail(matmul);
    return Max(tail.first, tail.cores);
  }

  static int64_t WorkspaceBytes(const Matmul& matmul, int64_t) {
    return PartsAt(matmul) + SpanBytes(PartsOf(matmul, Tail(matmul)));
  }

  template <class Gate>
  CATLASS_DEVICE static void Multiply(const Matmul& matmul, [[maybe_unused]] Gate&& gate) {
    const Tail tail(matmul);
    if constexpr (Epilogue::kUsesRing) {
      const Products<F, TileTasks> whole(matmul, TileTasks(matmul, tail.first));
      if (tail.first > 0) Epilogue::Run(matmul, gate.Of(whole));
    }
    if constexpr (RunsOn(Side::kCube)) {
      Sink sink{matmul, PartsOf(matmul, tail)};
      BlockLoop<T, Sink, TermsOf<F>> loop(matmul, Epilogue::BiasOnCube(matmul), sink);
      loop.Run(gate.Of(Products<F, Tasks>(matmul, {matmul, tail})));
    }
  }

  // The rows of the tail's tiles are laid end to end, and shared evenly too. A reduction takes
  // them in halves of tiles, which it sees as two rows.
  CATLASS_DEVICE static void Add(const Matmul& matmul) {
    const Tail tail(matmul);
    const Operand parts = PartsOf(matmul, tail);
    const TileScheduler tiles(matmul.out, Tiling::Of(matmul));
    constexpr bool kInHalves = Epilogue::Adder::kReduces;
    const int64_t height = kInHalves ? 2 : Height(matmul), all = tail.tiles * height;
    const int64_t first = all * AscendC::GetBlockIdx() / CoresOfOwnSide();
    const int64_t end = all * (AscendC::GetBlockIdx() + 1) / CoresOfOwnSide();
    typename Epilogue::Adder adder(matmul);
    for (int64_t tile = first / height; tile * height < end; ++tile) {
      const Region whole = tiles.Tile(tail.first + tile);
      const int64_t first_core = tile * tail.steps / tail.share;
      const int64_t last_core = ((tile + 1) * tail.steps - 1) / tail.share;
      const auto count = static_cast<uint32_t>(last_core - first_core + 1);
      const int64_t stop = Min(end - tile * height, kInHalves ? 2 : int64_t{whole.rows});
      for (int64_t row = Max(first - tile * height, int64_t{0}); row < stop;
           row = kInHalves ? row + 1 : stop) {
        const Region rows{whole.batch, whole.row + row, whole.column,
                          static_cast<uint32_t>(stop - row), whole.columns};
        const Region strip = kInHalves ? HalfOf(whole, row) : rows;
        const Region source{(first_core + tile) * F::kProducts, strip.row - whole.row, 0,
                            strip.rows, strip.columns};
        adder.Run(strip, parts, source, count, F::kProducts);
      }
    }
    adder.Finish();
  }

 private:
  using T = typename F::Element;
  static constexpr int64_t kMaxParts = 8;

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

    int64_t first, tiles, steps, share, cores;
  };

  CATLASS_HOST_DEVICE static int64_t Height(const Matmul& matmul) {
    return Min(int64_t{Tiling::Of(matmul).m}, matmul.out.rows);
  }

  CATLASS_HOST_DEVICE static int64_t PartsAt(const Matmul& matmul) {
    return Epilogue::WorkspaceBytes(matmul, matmul.cube_cores);
  }

  CATLASS_HOST_DEVICE static Operand PartsOf(const Matmul& matmul, const Tail& tail) {
    return StreamK::Parts(matmul.workspace + PartsAt(matmul), tail.cores + tail.tiles,
                          Height(matmul), Tiling::Of(matmul).n);
  }

  // A target below 0 stands for a matrix of the parts.
  class Tasks {
   public:
    CATLASS_DEVICE Tasks(const Matmul& matmul, const Tail& tail)
        : whole_(matmul, Epilogue::kUsesRing ? 0 : tail.first),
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
    const Matmul& matmul;
    Operand parts;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) const {
      if constexpr (!Epilogue::kUsesRing) {
        if (task.target >= 0) return typename Epilogue::Sink{matmul}.Store(task, l0c, unit_flag);
      }
      const int64_t matrix = (-1 - task.target) * F::kProducts + task.weight;
      L0CToGm<Accumulator<T>>(parts, {matrix, 0, 0, task.tile.rows, task.tile.columns}, l0c,
                              unit_flag);
    }
  };
};

}  // namespace npu_inductor::gemm
