// Grouped matmuls, as a mixture of experts calls them. The first extra is the group list.
#pragma once

#include "kernels/cube_matmul.h"
#include "kernels/epilogue.h"
#include "kernels/grouped_scheduler.h"
#include "kernels/launch.h"

namespace npu_inductor {

// What the kernels with groups along m share: a [m, k], b [groups, k, n] and out [m, n]. Rows after
// the last group are left as they are.
template <class T>
struct AlongM : KernelBase<T> {
  static constexpr bool kWritesAllOfOut = false;
  static constexpr bool kTakesFractals = true;

  static bool TakesProduct(const Matmul& matmul) {
    const Operand &out = matmul.out, &a = matmul.a, &b = matmul.b, &list = matmul.extras[0];
    return out.batches == 1 && a.batches == 1 && a.rows == out.rows && b.columns == out.columns &&
           a.columns == b.rows && list.batches * list.rows == 1 && list.columns == b.batches;
  }

  // Makes [groups, n] a batch of rows.
  static bool OneRowForEachGroup(Operand& x) {
    if (!x.Exists()) return true;
    std::swap(x.batches, x.rows);
    std::swap(x.batch_stride, x.row_stride);
    return x.rows == 1;
  }

  // Each group may end in a partial tile.
  static int64_t MostTiles(const Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    const int64_t rows = matmul.out.rows, down = Min(rows, rows / tiling.m + matmul.b.batches);
    return Max(down, int64_t{1}) * CeilDiv(matmul.out.columns, int64_t{tiling.n});
  }
};

// The dtypes of a floating-point grouped matmul.
template <class T>
bool TakesGroupsOf(Matmul matmul) {
  const bool listed = IsGroupList(matmul.extras[0]);
  matmul.extras[0] = {};
  return listed && KernelBase<T>::TakesTypes(matmul);
}

// out[rows of group g] = a[rows of group g] @ b[g] + bias[g], on the cube cores alone.
template <class T>
struct GroupedMatmul : AlongM<T> {
  static bool TakesTypes(const Matmul& matmul) { return TakesGroupsOf<T>(matmul); }

  static bool TakesShapes(Matmul& matmul) {
    const Operand rows = Operand::Dense<T>(nullptr, matmul.b.batches, 1, matmul.b.columns, 0);
    return AlongM<T>::TakesProduct(matmul) && AlongM<T>::OneRowForEachGroup(matmul.bias) &&
           BroadcastTo(matmul.bias, rows);
  }

  static const char* WhyNot(const Matmul& matmul) { return CubeMatmul<T>::WhyNot(matmul); }

  static aclError Launch(const Call& call) {
    return Enqueue<GroupedMatmul>(call, AlongM<T>::MostTiles(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    if constexpr (g_coreType == AscendC::AIC) {
      DirectSink<T> sink{matmul.out};
      BlockLoop<T, DirectSink<T>>(matmul, matmul.bias, sink).Run(GroupTasks<Axis::kM>(matmul));
    }
  }
};

// out[g] = a[:, columns of group g] @ b[rows of group g]: the gradient of the experts' weights.
// The vector cores meanwhile write zeros for the empty groups.
template <class T>
struct GroupedAlongK : KernelBase<T> {
  static bool TakesTypes(const Matmul& matmul) {
    return TakesGroupsOf<T>(matmul) && !matmul.bias.Exists();
  }

  static bool TakesShapes(Matmul& matmul) {
    const Operand& list = matmul.extras[0];
    return matmul.a.batches == 1 && matmul.b.batches == 1 && list.batches * list.rows == 1 &&
           list.columns == matmul.out.batches && BroadcastProduct(matmul);
  }

  static const char* WhyNot(const Matmul& matmul) { return CubeMatmul<T>::WhyNot(matmul); }

  static aclError Launch(const Call& call) {
    return Enqueue<GroupedAlongK>(call, TileCount(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    if constexpr (g_coreType == AscendC::AIC) {
      DirectSink<T> sink{matmul.out};
      BlockLoop<T, DirectSink<T>>(matmul, Operand{}, sink).Run(GroupTasks<Axis::kK>(matmul));
    } else if constexpr (g_coreType == AscendC::AIV) {
      ZeroEmptyGroups(matmul);
    }
  }

 private:
  CATLASS_DEVICE static void ZeroEmptyGroups(const Matmul& matmul) {
    constexpr uint32_t kRows = 16, kColumns = 1024;
    const Buffers buffers;
    const Local<T> zeros = buffers.ubBuf.template GetBufferByByte<T>(0);
    AscendC::Duplicate(zeros.template ReinterpretCast<uint32_t>(), 0u,
                       kRows * kColumns * sizeof(T) / sizeof(uint32_t));
    AscendC::SetFlag<HardEvent::V_MTE3>(0);
    AscendC::WaitFlag<HardEvent::V_MTE3>(0);
    Operand matrix = matmul.out;
    matrix.batches = 1;
    const TileScheduler blocks(matrix, {kRows, kColumns});
    const int64_t cores = AscendC::GetBlockNum() * AscendC::GetSubBlockNum();
    int64_t turn = AscendC::GetBlockIdx();
    for (Groups groups(matmul, matmul.a.columns); groups.Next();) {
      if (groups.end > groups.first) continue;
      for (; turn < blocks.Count(); turn += cores) {
        Region block = blocks.Tile(turn);
        block.batch = groups.index;
        UbToGm(matmul.out, block, zeros);
      }
      turn -= blocks.Count();
    }
  }
};

}  // namespace npu_inductor
