// The matmul schedules, each with an epilogue tree. `Tree` is a Driver, and `Types` a TiledKernel
// that names the dtypes of the output and of the extras.
#pragma once

#include "kernels/cube_matmul.h"
#include "kernels/fusion/driver.h"
#include "kernels/ring.h"
#include "kernels/scaled_matmul.h"
#include "kernels/split_k_matmul.h"
#include "kernels/stream_k_matmul.h"

namespace npu_inductor::fusion {

// What `Plain` refuses is refused, and so are extras that MTE2 cannot read by rows.
template <class Plain>
const char* WhyNotFused(const Matmul& matmul) {
  for (const Operand& extra : matmul.extras) {
    if (extra.column_stride > 1) return "an extra's rows are neither contiguous nor constant";
  }
  return Plain::WhyNot(matmul);
}

// With `kOnCube`, the cube cores finish the product as in CubeMatmul and pass it on rounded, in
// half the bytes. Without, they pass on float sums as in ScaledMatmul.
template <class T, class Types, class Tree, bool kOnCube>
struct RingMatmul : Types {
  using Slots = Ring<T, std::conditional_t<kOnCube, T, float>>;
  static constexpr bool kCrossCoreFlags = true;

  static const char* WhyNot(const Matmul& matmul) {
    return WhyNotFused<std::conditional_t<kOnCube, CubeMatmul<T>, ScaledMatmul<T>>>(matmul);
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    return Slots::WorkspaceBytes(matmul, TileCount(matmul));
  }

  static aclError Launch(const Call& call) {
    return Enqueue<RingMatmul>(call, TileCount(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    using Tasks = std::conditional_t<kOnCube, BatchTasks, TileTasks>;
    Slots::template Run<Tree>(matmul, kOnCube ? matmul.bias : Operand{}, Tasks(matmul));
  }
};

template <class T, class Types, class Tree>
using FusedCubeMatmul = RingMatmul<T, Types, Tree, true>;

template <class T, class Types, class Tree>
using FusedScaledMatmul = RingMatmul<T, Types, Tree, false>;

template <class T, class Types, class Tree>
struct FusedSplitKMatmul : SplitKMatmul<T, Tree> {
  static bool TakesTypes(const Matmul& matmul) { return Types::TakesTypes(matmul); }

  static const char* WhyNot(const Matmul& matmul) { return WhyNotFused<SplitKMatmul<T>>(matmul); }
};

// The whole waves of stream-K pass through a ring as float sums, to which the cube adds the bias.
template <class T, class Tree>
struct WholeWaves {
  CATLASS_DEVICE static void Run(const Matmul& matmul, int64_t tiles, GM_ADDR workspace) {
    if (tiles == 0) return;
    Matmul own = matmul;
    own.bias = Operand{};
    own.workspace = workspace;
    Ring<T>::template Run<Tree>(own, matmul.bias, TileTasks(own, tiles));
  }
};

template <class T, class Types, class Tree>
struct FusedStreamKMatmul : StreamKMatmul<T, Tree, WholeWaves<T, Tree>> {
  static bool TakesTypes(const Matmul& matmul) { return Types::TakesTypes(matmul); }

  static const char* WhyNot(const Matmul& matmul) { return WhyNotFused<StreamKMatmul<T>>(matmul); }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    const int64_t parts = StreamKMatmul<T>::WorkspaceBytes(matmul);
    return parts + Ring<T>::WorkspaceBytes(matmul, matmul.cube_cores);
  }
};

// A kernel whose tree also writes the extras that have a bit in `kOutputs`.
template <uint32_t kOutputs, class Kernel>
struct Saving : Kernel {
  static constexpr uint32_t kOutputExtras = kOutputs;
};

template <uint32_t kIndex>
struct SavedIn {
  CATLASS_DEVICE static const Operand& Of(const Chunk& chunk) {
    return chunk.matmul.extras[kIndex];
  }
};

// For a tree that only rounds the product, which the fixpipe does with no vector core.
template <class T, class Out, class... Extras>
struct RoundedMatmul : TiledKernel<T, Out, Extras...> {
  static const char* WhyNot(const Matmul& matmul) { return WhyNotFused<CubeMatmul<T>>(matmul); }

  static aclError Launch(const Call& call) {
    return Enqueue<RoundedMatmul>(call, TileCount(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    DirectSink<Out> sink{matmul.out};
    BlockLoop<T, DirectSink<Out>>(matmul, matmul.bias, sink).Run(BatchTasks(matmul));
  }
};

}  // namespace npu_inductor::fusion
