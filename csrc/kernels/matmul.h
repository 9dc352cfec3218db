// The arguments of every kernel. toolchain/arguments.py packs them in this order.
#pragma once

#include <cstdint>
#include <type_traits>

#include "catlass/arch/arch.hpp"
#include "catlass/catlass.hpp"

namespace npu_inductor {

#if CATLASS_ARCH == 2201
using Arch = Catlass::Arch::AtlasA2;
#else
using Arch = Catlass::Arch::Ascend950;
#endif

// The cube works on blocks of 16 rows.
constexpr uint32_t kFractal = 16;

constexpr uint32_t kMaxExtras = 14;

// CATLASS's copy from FRACTAL_NZ counts the elements between a tile's panels in 32 bits.
constexpr int64_t kPanelLinesLimit = int64_t{1} << 20;

// A tensor of MXFP8's scales ends in an axis of two. Each such pair is an element of its operand.
enum class DType : int16_t {
  kAbsent,
  kFloat16,
  kBFloat16,
  kFloat32,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat8E5M2,
  kScalePair
};

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, half>         ? DType::kFloat16
                           : std::is_same_v<T, bfloat16_t> ? DType::kBFloat16
                           : std::is_same_v<T, float>      ? DType::kFloat32
                           : std::is_same_v<T, int8_t>     ? DType::kInt8
                           : std::is_same_v<T, int32_t>    ? DType::kInt32
                           : std::is_same_v<T, int64_t>    ? DType::kInt64
                                                           : DType::kAbsent;

// A block of one matrix of a batch.
struct Region {
  int64_t batch;
  int64_t row;
  int64_t column;
  uint32_t rows;
  uint32_t columns;
};

// A batch of matrices in global memory. Strides count elements; a broadcast axis has stride 0.
//
// Unless `panel` is 0, it is in FRACTAL_NZ: each matrix is cut across its lines (rows, or columns
// if it is transposed) into panels of that many elements, which make 32 bytes. They are stored one
// after another, each with a multiple of 16 lines, and the strides hold within a panel.
struct Operand {
  GM_ADDR data;
  DType dtype;
  int16_t element_bytes;
  int32_t panel;
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;

  // Matrices that follow each other, with rows `pitch` elements apart.
  template <class T>
  CATLASS_HOST_DEVICE static Operand Dense(GM_ADDR data, int64_t batches, int64_t rows,
                                           int64_t columns, int64_t pitch) {
    return {data, kDTypeOf<T>, sizeof(T), 0, batches, rows, columns, rows * pitch, pitch, 1};
  }

  CATLASS_HOST_DEVICE bool Exists() const { return dtype != DType::kAbsent; }

  // Whether copies must run down the columns.
  CATLASS_HOST_DEVICE bool Transposed() const {
    return columns > 1 ? column_stride != 1 : row_stride == 1;
  }

  // The same memory, with the lines as its rows.
  CATLASS_HOST_DEVICE Operand InLines() const {
    if (!Transposed()) return *this;
    return {data,    dtype, element_bytes, panel,         batches,
            columns, rows,  batch_stride,  column_stride, row_stride};
  }

  CATLASS_HOST_DEVICE int64_t PanelLines() const {
    return RoundUp<kFractal>(Transposed() ? columns : rows);
  }

  // The size of one matrix in panels.
  CATLASS_HOST_DEVICE int64_t PanelledElements() const {
    return PanelLines() * RoundUp(Transposed() ? rows : columns, int64_t{panel});
  }

  CATLASS_HOST_DEVICE int64_t Offset(const Region& region) const {
    const int64_t offset =
        region.batch * batch_stride + region.row * row_stride + region.column * column_stride;
    if (panel == 0) return offset;
    return offset +
           (Transposed() ? region.row : region.column) / panel * panel * (PanelLines() - 1);
  }

  template <class T>
  CATLASS_DEVICE AscendC::GlobalTensor<T> At(const Region& region) const {
    AscendC::GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data) + Offset(region));
    return tensor;
  }
};

// out = alpha * a @ b + beta * bias. A kernel sees `a` and `b` broadcast to the batches of `out`,
// `bias` and `extras` broadcast to its shape, and no empty operand.
struct Matmul {
  Operand out;
  Operand a;
  Operand b;
  Operand bias;
  GM_ADDR workspace;
  int64_t workspace_bytes;
  float alpha;
  float beta;
  uint32_t allow_hf32;
  uint32_t cube_cores;
  uint32_t parameters[16];  // KernelSource.parameters
  Operand extras[kMaxExtras];
  GM_ADDR copies;  // The prologue's share of the workspace. Packed as 0, and set by the launch.
};

}  // namespace npu_inductor
