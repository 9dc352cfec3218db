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

// For a mixed kernel with cross-core flags. `T` is multiplied, and the slots hold `Sum`.
template <class T, class Sum = Accumulator<T>>
class Ring {
 public:
  static int64_t WorkspaceBytes(const Matmul& matmul, int64_t blocks) {
    return Min(blocks, int64_t{matmul.cube_cores}) * CoreBytes(Tiling::Of(matmul));
  }

  // Every core calls it, with the same `tasks` as its cube core. The cube adds `bias`, if it
  // exists. Each vector core makes an `Epilogue(matmul)` and calls `Run(task, sums, source)` on it
  // with `task.tile` cut down to its share, which may have no rows. That must read `source` of
  // `sums` on MTE2. `Finish()` comes last. If there is a `Prepare(task)`, it is called before the
  // wait for that task's sums.
  template <class Epilogue, class Tasks>
  CATLASS_DEVICE static void Run(const Matmul& matmul, const Operand& bias, Tasks tasks) {
    const Tiling tiling = Tiling::Of(matmul);
    GM_ADDR first = matmul.workspace + (CubeIndex() * CoreBytes(tiling));
    const Operand slots = Operand::Dense<Sum>(first, kSlots, tiling.m, tiling.n, tiling.n);
    if constexpr (g_coreType == AscendC::AIC) {
      Sink sink{slots};
      BlockLoop<T, Sink>(matmul, bias, sink).Run(tasks);
      // A flag that nobody waits for would be left over for the next kernel.
      for (int64_t slot = 0; slot < kSlots && slot < sink.turn; ++slot) {
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_FIX>(kSlotFree);
      }
    } else if constexpr (g_coreType == AscendC::AIV) {
      Epilogue epilogue(matmul);
      Task task;
      for (int64_t turn = 0; tasks.Next(task); ++turn) {
        // The first vector core takes the upper half of the rows, and the second the rest.
        Region& share = task.tile;
        const uint32_t upper = CeilDiv<2>(share.rows);
        const uint32_t skipped = AscendC::GetSubBlockIdx() == 0 ? 0 : upper;
        share.row += skipped;
        share.rows = Min(upper, share.rows - skipped);
        if constexpr (kPrepares<Epilogue>) epilogue.Prepare(task);
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_MTE2>(kSlotFull);
        epilogue.Run(task, slots, Region{turn % kSlots, skipped, 0, share.rows, share.columns});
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

  CATLASS_HOST_DEVICE static int64_t CoreBytes(const Tiling& tiling) {
    return kSlots * tiling.m * tiling.n * int64_t{sizeof(Sum)};
  }

  struct Sink {
    Operand slots;
    int64_t turn = 0;

    CATLASS_DEVICE void Store(const Task& task, const Local<Accumulator<T>>& l0c,
                              UnitFlag unit_flag) {
      if (turn >= kSlots) {
        AscendC::CrossCoreWaitFlag<kCubeAndVectors, PIPE_FIX>(kSlotFree);
      }
      L0CToGm<Sum>(slots, {turn % kSlots, 0, 0, task.tile.rows, task.tile.columns}, l0c, unit_flag);
      AscendC::CrossCoreSetFlag<kCubeAndVectors, PIPE_FIX>(kSlotFull);
      ++turn;
    }
  };
};

}  // namespace npu_inductor
