// What the kernels that run the block loop have in common on the host.
#pragma once

#include "kernels/launch.h"
#include "kernels/scheduler.h"

namespace npu_inductor {

// Leaves the kernel only the cores that its tiling asks for, and makes the tiles as short as they
// can be without another wave. With a dynamic m, this keeps every core busy on fewer rows than the
// tiling was tuned for.
inline void EvenRows(Matmul& matmul) {
  const Tiling tiling = Tiling::Of(matmul);
  if (const uint32_t most = tiling.options >> kCoresShift) {
    matmul.cube_cores = Min(matmul.cube_cores, most);
  }
  const Operand& out = matmul.out;
  if (!(tiling.options & kEvenRows) || tiling.m == 0 || tiling.n == 0 || IsEmpty(out)) return;
  const int64_t beside = out.batches * CeilDiv(out.columns, int64_t{tiling.n});
  const int64_t down = RoundUp(TileCount(matmul), int64_t{matmul.cube_cores}) / beside;
  matmul.parameters[0] = static_cast<uint32_t>(RoundUp<kFractal>(CeilDiv(out.rows, down)));
}

template <class T, class Out = T, class... Extras>
struct TiledKernel : KernelBase<T, Out, Extras...> {
  static constexpr bool kTakesFractals = true;
  static constexpr bool kTakesWatcher = false;

  static bool TakesShapes(Matmul& matmul) {
    EvenRows(matmul);
    return Broadcast(matmul);
  }
};

}  // namespace npu_inductor
