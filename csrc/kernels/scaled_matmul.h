// alpha * a @ b + beta * bias, for any bias. The vector cores scale and add.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/ring.h"
#include "kernels/tiled_kernel.h"

namespace npu_inductor {

template <class T, class Finisher = Epilogue<T>>
struct ScaledMatmul : TiledKernel<T> {
  static constexpr bool kCrossCoreFlags = true;

  static const char* WhyNot(const Matmul& matmul) {
    const char* reason = WhyNotEpilogue(matmul);
    return reason ? reason : WhyNotTiling<T>(Tiling::Of(matmul), false);
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return Ring<T>::WorkspaceBytes(matmul, TileCount(matmul));
  }

  static aclError Launch(const Call& call) {
    return Enqueue<ScaledMatmul>(call, TileCount(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    Ring<T>::template Run<Finisher>(matmul, Operand{}, TileTasks(matmul));
  }
};

}  // namespace npu_inductor
