// The tasks of a kernel with several weights. Each is a tile of one product.
#pragma once

#include "kernels/form.h"
#include "kernels/scheduler.h"

namespace npu_inductor::gemm {

// The outputs that lie side by side as one matrix, in which each starts a new tile.
template <class F>
CATLASS_HOST_DEVICE Operand AllColumns(const Matmul& matmul) {
  Operand all = matmul.out;
  for (uint32_t index = 1; F::kIsSideBySide && index < F::kOutputs; ++index) {
    all.columns = RoundUp(all.columns, int64_t{Tiling::Of(matmul).n});
    all.columns += F::template Get<Role::kOutput>(matmul, index).columns;
  }
  return all;
}

// Products that one epilogue joins follow each other, for each of the `Tasks`. A task's columns are
// those of its weight, which for the first product are also the output's.
template <class F, class Tasks>
class Products {
 public:
  CATLASS_DEVICE Products(const Matmul& matmul, Tasks tasks) : matmul_(matmul), tasks_(tasks) {}

  CATLASS_DEVICE bool Next(Task& task) {
    if (product_ == 0 && !tasks_.Next(first_)) return false;
    task = first_;
    task.weight = product_;
    product_ = (product_ + 1) % F::kProducts;
    if constexpr (F::kIsSideBySide) FindOutput(task);
    task.tile.column += F::FirstColumn(matmul_, task.weight);
    if constexpr (F::kAreApart) task.a = &F::template Get<Role::kA>(matmul_, task.weight);
    if constexpr (F::kWeights > 1) {
      task.b = &F::template Get<Role::kWeight>(matmul_, task.weight);
      if (!F::kIsInt8) task.bias = &F::template Get<Role::kBias>(matmul_, task.weight);
    }
    task.a_scales = &F::template Get<Role::kTokenScale>(matmul_);
    task.b_scales = &F::template Get<Role::kScale>(matmul_, task.weight);
    return true;
  }

 private:
  CATLASS_DEVICE void FindOutput(Task& task) const {
    const int64_t width = Tiling::Of(matmul_).n;
    int64_t columns = matmul_.out.columns;
    while (task.tile.column >= columns) {
      task.tile.column -= RoundUp(columns, width);
      columns = F::template Get<Role::kOutput>(matmul_, ++task.weight).columns;
    }
    task.tile.columns = static_cast<uint32_t>(Min(width, columns - task.tile.column));
  }

  const Matmul& matmul_;
  Tasks tasks_;
  Task first_{};
  uint32_t product_ = 0;
};

}  // namespace npu_inductor::gemm
