// The tasks of a kernel with several weights. Each is a tile of one product.
#pragma once

#include "kernels/fusion/form.h"
#include "kernels/grouped_scheduler.h"
#include "kernels/scheduler.h"

namespace npu_inductor::fusion {

// The outputs that lie side by side as one matrix, in which each starts a new tile.
template <class F>
CATLASS_HOST_DEVICE Operand AllColumns(const Matmul& matmul) {
  Operand all = matmul.out;
  for (uint32_t index = 1; F::kIsSideBySide && index < F::kOutputs; ++index) {
    all.columns = RoundUp(all.columns, int64_t{Tiling::Of(matmul).n});
    all.columns += F::NthOutput(matmul, index).columns;
  }
  return all;
}

// One of the biases that the cube adds, for the block loop to make room for. It may be absent.
template <class F>
CATLASS_HOST_DEVICE const Operand& BiasOnCube(const Matmul& matmul) {
  for (uint32_t weight = 0; !F::kIsInt8 && weight < F::kWeights; ++weight) {
    if (F::Bias(matmul, weight).Exists()) return F::Bias(matmul, weight);
  }
  return matmul.extras[kNowhere];
}

// Whether a scale keeps only the 19 bits that npu_trans_quant_param would encode, as it does in
// npu_quant_matmul when it is the only one for a float16 output.
template <class F>
CATLASS_HOST_DEVICE bool Encodes(const Matmul& matmul) {
  return std::is_same_v<typename F::Product, half> && !F::kIsGrouped && !F::kQuantises &&
         !matmul.extras[F::kTokens].Exists();
}

// Products that one epilogue joins follow each other, tile by tile. A task's columns are those of
// its weight, which for the first product are also the output's.
template <class F>
class WeightTasks {
 public:
  CATLASS_DEVICE explicit WeightTasks(const Matmul& matmul)
      : matmul_(matmul), tiles_(Tiles(matmul)) {}

  CATLASS_DEVICE bool Next(Task& task) {
    if (product_ == 0 && !tiles_.Next(first_)) return false;
    task = first_;
    task.weight = product_;
    product_ = (product_ + 1) % F::kProducts;
    if constexpr (F::kIsSideBySide) FindOutput(task);
    task.tile.column += F::FirstColumn(matmul_, task.weight);
    task.b = &F::B(matmul_, task.weight);
    if constexpr (!F::kIsInt8) task.bias = &F::Bias(matmul_, task.weight);
    return true;
  }

 private:
  using Each = std::conditional_t<F::kIsGrouped, GroupTasks<Axis::kM>, TileTasks>;

  CATLASS_DEVICE static Each Tiles(const Matmul& matmul) {
    if constexpr (F::kIsGrouped) {
      return Each(matmul);
    } else {
      return Each(matmul, AllColumns<F>(matmul));
    }
  }

  CATLASS_DEVICE void FindOutput(Task& task) const {
    const int64_t width = Tiling::Of(matmul_).n;
    int64_t columns = matmul_.out.columns;
    while (task.tile.column >= columns) {
      task.tile.column -= RoundUp(columns, width);
      columns = F::NthOutput(matmul_, ++task.weight).columns;
    }
    task.tile.columns = static_cast<uint32_t>(Min(width, columns - task.tile.column));
  }

  const Matmul& matmul_;
  Each tiles_;
  Task first_{};
  uint32_t product_ = 0;
};

}  // namespace npu_inductor::fusion
