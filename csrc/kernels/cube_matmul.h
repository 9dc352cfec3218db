// a @ b, plus a row of bias, on the cube cores alone.
#pragma once

#include "kernels/block_loop.h"
#include "kernels/scheduler.h"
#include "kernels/tiled_kernel.h"

namespace npu_inductor {

// For many small matrices: each core takes a run of them, several to a task, since a load costs
// about the same for one as for dozens.
class BatchTasks {
 public:
  // They must each fit one step, and share their bias.
  CATLASS_DEVICE static bool Apply(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    return tiling.matrices > 1 && matmul.out.rows <= tiling.m && matmul.out.columns <= tiling.n &&
           matmul.a.columns <= tiling.k && matmul.bias.batch_stride == 0;
  }

  CATLASS_DEVICE explicit BatchTasks(const Matmul& matmul)
      : tiles_(matmul),
        most_(Apply(matmul) ? Tiling::Of(matmul).matrices : 1),
        batch_(matmul.out.batches * CubeIndex() / AscendC::GetBlockNum()),
        end_(matmul.out.batches * (CubeIndex() + 1) / AscendC::GetBlockNum()) {}

  // Where batching does not apply, these are the usual tasks.
  CATLASS_DEVICE bool Next(Task& task) {
    if (most_ == 1) return tiles_.Next(task);
    if (batch_ >= end_) return false;
    task = tiles_.At(batch_);
    task.matrices = static_cast<uint32_t>(Min(most_, end_ - batch_));
    batch_ += task.matrices;
    return true;
  }

 private:
  TileTasks tiles_;
  int64_t most_;
  int64_t batch_;
  int64_t end_;
};

// A kernel that `kTakesWatcher` runs on cube cores alone, and passes its tasks through a watcher,
// which may change the operands between two of them.
struct Unwatched {
  template <class Tasks>
  CATLASS_DEVICE Tasks Of(Tasks tasks) const {
    return tasks;
  }
};

template <class T>
struct CubeMatmul : TiledKernel<T> {
  static constexpr bool kTakesWatcher = true;

  static const char* WhyNot(const Matmul& matmul) {
    const Operand& bias = matmul.bias;
    if (matmul.alpha != 1 || (bias.Exists() && matmul.beta != 1)) return "alpha or beta is not 1";
    if (bias.Exists() && (bias.row_stride != 0 || (bias.columns > 1 && bias.column_stride != 1))) {
      return "the bias is not one contiguous row";
    }
    return WhyNotTiling<T>(Tiling::Of(matmul), bias.Exists());
  }

  static aclError Launch(const Call& call) {
    return Enqueue<CubeMatmul>(call, TileCount(call.matmul));
  }

  template <class Watcher = Unwatched>
  CATLASS_DEVICE static void Run(const Matmul& matmul, Watcher&& watcher = {}) {
    if constexpr (g_coreType == AscendC::AIC) {
      DirectSink<T> sink{matmul.out};
      BlockLoop<T, DirectSink<T>>(matmul, matmul.bias, sink).Run(watcher.Of(BatchTasks(matmul)));
    }
  }
};

}  // namespace npu_inductor
