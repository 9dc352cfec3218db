// The plainest schedule: each core takes whole tiles. The others derive from it.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/schedules/products.h"

namespace npu_inductor::gemm {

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

  CATLASS_DEVICE BatchTasks(const Matmul& matmul, const Operand& tiled)
      : tiles_(matmul, tiled),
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

template <class F, class Epilogue>
struct Tiles {
  using T = typename F::Element;
  static constexpr bool kGroupsRows = false;
  // Whether `Multiply` leaves sums in parts. There is then an `Add(matmul)` for the adder's cores.
  static constexpr bool kHasRanges = false;

  static bool TakesGroups(const Matmul&) { return true; }

  static void LimitCores(Matmul& matmul) {
    if (const uint32_t most = Tiling::Of(matmul).options >> kCoresShift) {
      matmul.cube_cores = Min(matmul.cube_cores, most);
    }
  }

  // Leaves the kernel only the cores that its tiling asks for, and makes the tiles as short as they
  // can be without another wave. With a dynamic m, this keeps every core busy on fewer rows than
  // the tiling was tuned for.
  static void FitTiling(Matmul& matmul) {
    const Tiling tiling = Tiling::Of(matmul);
    LimitCores(matmul);
    if (!(tiling.options & kEvenRows) || tiling.m == 0 || tiling.n == 0) return;
    const Operand out = AllColumns<F>(matmul);
    if (IsEmpty(out)) return;
    const int64_t beside = out.batches * CeilDiv(out.columns, int64_t{tiling.n});
    const int64_t down = RoundUp(Blocks(matmul), int64_t{matmul.cube_cores}) / beside;
    matmul.parameters[0] = static_cast<uint32_t>(RoundUp<kTileStep<T>>(CeilDiv(out.rows, down)));
  }

  static const char* WhyNot(const Matmul&) { return nullptr; }

  static int64_t Blocks(const Matmul& matmul) {
    return TileScheduler(AllColumns<F>(matmul), Tiling::Of(matmul)).Count();
  }

  static int64_t WorkspaceBytes(const Matmul& matmul, int64_t blocks) {
    return Epilogue::WorkspaceBytes(matmul, blocks);
  }

  // Room for partial sums, in the order that the adder reads fastest. int8 needs whole squares.
  CATLASS_HOST_DEVICE static Operand Parts(GM_ADDR data, int64_t count, int64_t rows,
                                           int64_t columns) {
    const int64_t matrices = count * F::kProducts;
    if (Epilogue::Adder::kSide == Side::kCube) {
      return CubeAdder<float>::Interleaved(data, matrices, rows, columns);
    }
    return Operand::Dense<Accumulator<T>>(data, matrices,
                                          sizeof(T) > 1 ? rows : RoundUp<kTileStep<T>>(rows),
                                          columns, RoundUp<kTileStep<T>>(columns));
  }

  // Every core calls it. The tasks pass through `gate`, which may change the operands between two.
  template <class Gate>
  CATLASS_DEVICE static void Multiply(const Matmul& matmul, Gate&& gate) {
    constexpr bool kBatches = F::kWeights * F::kProducts == 1 && sizeof(T) > 1;
    using Tasks = std::conditional_t<kBatches, BatchTasks, TileTasks>;
    Epilogue::Run(matmul, gate.Of(Products<F, Tasks>(matmul, {matmul, AllColumns<F>(matmul)})));
  }
};

}  // namespace npu_inductor::gemm
