// Hands each of a cube core's tiles to its two vector cores, through two slots in the workspace,
// so that they finish one tile while it multiplies the next.
#pragma once

#include "kernels/block_loop.h"
#include "kernels/scheduler.h"

namespace npu_inductor {

template <class Epilogue, class = void>
constexpr bool kPrepares = false;
template <class Epilogue>
constexpr bool kPrepares<Epilogue, std::void_t<decltype(&Epilogue::Prepare)>> = true;

// For a mixed kernel with cross-core flags. `T` is multiplied, and the slots hold `Sum`. Each slot
// takes `kProducts` tasks in a row, and the vector cores are given the first of them.
template <class T, class Sum = Accumulator<T>, uint32_t kProducts = 1>
class Ring {
 public:
  CATLASS_HOST_DEVICE static int64_t WorkspaceBytes(const Matmul& matmul, int64_t blocks) {
    return Min(blocks, int64_t{matmul.cube_cores}) * CoreBytes(Tiling::Of(matmul));
  }

  // Every core calls it, with the same `tasks` as its cube core. The cube adds `bias`, if it
  // exists. Each vector core makes an `Epilogue(matmul)` and calls `Run(task, sums, source)` on it
  // with `task.tile` cut down to its share, which may have no rows. That must read `source` of
  // `sums` on MTE2. `Finish()` comes last. If there is a `Prepare`, it is called with the same
  // arguments before the wait for those sums.
  template <class Epilogue, class Terms = NoTerms, class Tasks>
  CATLASS_DEVICE static void Run(const Matmul& matmul, const Operand& bias, Tasks tasks) {
    const Tiling tiling = Tiling::Of(matmul);
    GM_ADDR first = matmul.workspace + (CubeIndex() * CoreBytes(tiling));
    const Operand slots =
        Operand::Dense<Sum>(first, kSlots * TilesInSlot(tiling), tiling.m, tiling.n, tiling.n);
    if constexpr (g_coreType == AscendC::AIC) {
      Sink sink{slots};
      BlockLoop<T, Sink, Terms>(matmul, bias, sink).Run(tasks);
      // A flag that nobody waits for would be left over for the next kernel.
      for (int64_t slot = 0; slot < kSlots && slot < sink.turn; ++slot) {
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_FIX>(kSlotFree);
      }
    } else if constexpr (g_coreType == AscendC::AIV) {
      Epilogue epilogue(matmul);
      Task task, other;
      for (int64_t turn = 0; tasks.Next(task); ++turn) {
        for (uint32_t product = 1; product < kProducts; ++product) tasks.Next(other);
        Region& share = task.tile;
        Region source{turn % kSlots * TilesInSlot(tiling), 0, 0, share.rows, share.columns};
        // The two vector cores take the matrices in turn. Of one, each takes half of the rows.
        const auto own = static_cast<uint32_t>(AscendC::GetSubBlockIdx());
        const int64_t end = share.batch + task.matrices;
        if (task.matrices > 1) {
          share.batch += own, source.batch += own;
        } else {
          share = HalfOf(share, own), source = HalfOf(source, own);
        }
        if constexpr (kPrepares<Epilogue>) epilogue.Prepare(task, slots, source);
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_MTE2>(kSlotFull);
        for (; share.batch < end; share.batch += 2, source.batch += 2) {
          epilogue.Run(task, slots, source);
        }
        AscendC::CrossCoreSetFlag<kCubeAndVectors, PIPE_MTE2>(kSlotFree);
      }
      epilogue.Finish();
    }
  }

 private:
  static constexpr int64_t kSlots = 2;
  static constexpr uint8_t kCubeAndVectors = 2;  // The mode of a cross-core flag.
  static constexpr uint16_t kSlotFull = 0;
  static constexpr uint16_t kSlotFree = 1;

  CATLASS_HOST_DEVICE static int64_t TilesInSlot(const Tiling& tiling) {
    return kProducts * Max(tiling.matrices, 1u);
  }

  CATLASS_HOST_DEVICE static int64_t CoreBytes(const Tiling& tiling) {
    return kSlots * TilesInSlot(tiling) * tiling.m * tiling.n * int64_t{sizeof(Sum)};
  }

  struct Sink {
    Operand slots;
    int64_t turn = 0;
    uint32_t product = 0;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) {
      if (turn >= kSlots && product == 0) {
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_FIX>(kSlotFree);
      }
      const int64_t matrix = turn % kSlots * (slots.batches / kSlots) + product;
      L0CToGm<Sum>(slots, {matrix, 0, 0, task.tile.rows, task.tile.columns}, l0c, unit_flag);
      if (++product < kProducts * task.matrices) return;
      AscendC::CrossCoreSetFlag<kCubeAndVectors, PIPE_FIX>(kSlotFull);
      ++turn;
      product = 0;
    }
  };
};

}  // namespace npu_inductor
