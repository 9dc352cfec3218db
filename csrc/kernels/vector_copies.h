// Copies between global memory and a vector core's unified buffer.
#pragma once

#include "catlass/epilogue/tile/copy_gm_to_ub.hpp"
#include "catlass/epilogue/tile/copy_ub_to_gm.hpp"
#include "kernels/matmul.h"
#include "kernels/operands.h"
#include "kernels/tiles.h"

namespace npu_inductor {

template <class T>
using InRows = Catlass::Gemm::GemmType<T, Catlass::layout::RowMajor>;

// MTE2: a region of `from`, whose rows must be contiguous. In UB each is padded to 16 elements.
template <class T>
CATLASS_DEVICE void GmToUb(const Local<T>& to, const Operand& from, const Region& region) {
  using Catlass::layout::RowMajor;
  Catlass::Epilogue::Tile::CopyGm2Ub<Arch, InRows<T>> load;
  const uint32_t columns = region.columns, pitch = RoundUp<kFractal>(columns);
  const auto first = from.At<T>(region);
  if (from.row_stride >= columns && from.row_stride < kRowStrideLimit) {
    load(to, first, RowMajor(region.rows, columns, pitch),
         RowMajor(region.rows, columns, from.row_stride));
    return;
  }
  // The instruction takes the gap between rows, which must be neither negative nor too wide.
  for (uint32_t row = 0; row < region.rows; ++row) {
    load(to[row * pitch], first[row * from.row_stride], RowMajor(1, columns, pitch),
         RowMajor(1, columns, columns));
  }
}

// MTE3: the way back.
template <class T>
CATLASS_DEVICE void UbToGm(const Operand& to, const Region& region, const Local<T>& from) {
  using Catlass::layout::RowMajor;
  Catlass::Epilogue::Tile::CopyUb2Gm<Arch, InRows<T>> store;
  const int64_t stride = region.rows > 1 ? to.row_stride : region.columns;
  store(to.At<T>(region), from, RowMajor(region.rows, region.columns, stride),
        RowMajor(region.rows, region.columns, RoundUp<kFractal>(region.columns)));
}

// MTE2: `parts` regions, `part_step` matrices apart, one after the other.
template <class T>
CATLASS_DEVICE void PartsToUb(const Local<T>& to, const Operand& sums, Region source,
                              uint32_t parts, int64_t part_step) {
  const uint32_t pitch = RoundUp<kFractal>(source.columns);
  if (parts == 1 || (source.rows > 1 && sums.row_stride != pitch)) {
    for (uint32_t part = 0; part < parts; ++part, source.batch += part_step) {
      GmToUb(to[part * source.rows * pitch], sums, source);
    }
    return;
  }
  // Each part is one stretch of memory, so a single copy takes them all as its rows.
  const uint32_t stretch = (source.rows - 1) * pitch + source.columns;
  GM_ADDR first = sums.data + sums.Offset(source) * sizeof(T);
  GmToUb(to, Operand::Dense<T>(first, 1, parts, stretch, part_step * sums.batch_stride),
         {0, 0, 0, parts, stretch});
}

}  // namespace npu_inductor
