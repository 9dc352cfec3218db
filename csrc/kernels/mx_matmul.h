// MXFP8 on Ascend 950, as torch_npu's npu_quant_matmul and npu_grouped_matmul compute it. The cube
// applies the scales itself, so no vector core starts.
#pragma once

#include "kernels/cube_matmul.h"
#include "kernels/grouped_scheduler.h"
#include "kernels/mx_scales.h"

namespace npu_inductor {

// With `kGrouped`, the rows of `a` are in groups, and `b` and its scales have a matrix for each.
template <class T, class Out, bool kGrouped>
struct MxMatmul : TiledKernel<T, Out> {
  static constexpr bool kWritesAllOfOut = !kGrouped;
  static constexpr bool kTakesFractals = false;

  static bool TakesTypes(const Matmul& matmul) {
    constexpr DType kFp8 =
        std::is_same_v<T, float8_e4m3_t> ? DType::kFloat8E4M3 : DType::kFloat8E5M2;
    const Operand* scales = matmul.extras + kGrouped;
    return matmul.a.dtype == kFp8 && matmul.b.dtype == kFp8 && matmul.out.dtype == kDTypeOf<Out> &&
           (!matmul.bias.Exists() || (!kGrouped && matmul.bias.dtype == DType::kFloat32)) &&
           (!kGrouped || IsGroupList(matmul.extras[0])) && scales[0].dtype == DType::kScalePair &&
           scales[1].dtype == DType::kScalePair && !scales[2].Exists();
  }

  static bool TakesShapes(Matmul& matmul) {
    const Operand &out = matmul.out, &a = matmul.a, &b = matmul.b, &list = matmul.extras[0];
    const int64_t pairs = CeilDiv<kPairDepth>(a.columns);
    const auto has_shape = [](const Operand& x, int64_t batches, int64_t rows, int64_t columns) {
      return x.batches == batches && x.rows == rows && x.columns == columns;
    };
    EvenRows(matmul);
    matmul.parameters[0] = RoundUp<kTileStep<T>>(matmul.parameters[0]);
    const int64_t groups = kGrouped ? list.columns : 1;
    return has_shape(out, 1, a.rows, b.columns) && a.batches == 1 &&
           has_shape(b, groups, a.columns, b.columns) &&
           (!kGrouped || has_shape(list, 1, 1, groups)) &&
           has_shape(matmul.extras[kGrouped], groups, pairs, b.columns) &&
           has_shape(matmul.extras[kGrouped + 1], 1, a.rows, pairs) &&
           BroadcastTo(matmul.bias, out);
  }

  static const char* WhyNot(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    const Operand &a = matmul.a, &b = matmul.b;
    if (a.columns % kPairDepth != 0) return "k is not a multiple of 64";
    if (a.Transposed()) return "a is transposed";
    if (!b.Transposed() && b.columns % kTileStep<T> != 0) {
      return "b is not transposed, and n is not a multiple of 32";
    }
    for (const Operand& x : {matmul.extras[kGrouped], matmul.extras[kGrouped + 1]}) {
      if (Min(x.row_stride, x.column_stride) != 1) return "a scale has no unit stride";
      if (Address(x) % x.element_bytes != 0) return "a scale starts within a pair";
    }
    if (const char* reason = CubeMatmul<T>::WhyNot(matmul)) return reason;
    if (tiling.k % kPairDepth != 0 || tiling.l0_k % kPairDepth != 0 || tiling.matrices > 1 ||
        tiling.options & kStagger) {
      return "the tiles' depths are not multiples of 64, or they stagger or take several matrices";
    }
    if (matmul.bias.Exists() && tiling.n * sizeof(float) > Arch::BIAS_SIZE)
      return "the bias does not fit its table";
    const uint32_t start = L1Plan<T>(tiling, matmul.bias.Exists()).bias.End();
    return ScalePlan(tiling, start).b.End() > Arch::L1_SIZE ? "the scales do not fit L1" : nullptr;
  }

  static aclError Launch(const Call& call) {
    // Each group may end in a partial tile.
    const Matmul& matmul = call.matmul;
    return Enqueue<MxMatmul>(call, TileCount(matmul) * Min(matmul.b.batches, matmul.a.rows));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    if constexpr (g_coreType == AscendC::AIC) {
      using Tasks = std::conditional_t<kGrouped, GroupTasks<Axis::kM>, TileTasks>;
      DirectSink<Out> sink{matmul.out};
      BlockLoop<T, DirectSink<Out>>(matmul, matmul.bias, sink).Run(Tasks(matmul));
    }
  }
};

}  // namespace npu_inductor
