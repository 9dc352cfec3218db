// The piece of the output that a vector core works on, and where it lies in the unified buffer.
#pragma once

#include "kernels/matmul.h"
#include "kernels/tiles.h"

namespace npu_inductor::gemm {

// The most columns and rows of a chunk, in a tree whose steps keep a row or a column of their own.
constexpr uint32_t kLongestRow = 512;
constexpr uint32_t kLongestColumn = 256;

// The floats that an instruction takes in one repeat, and that make one block.
constexpr uint32_t kLanes = 64;
constexpr uint32_t kBlockFloats = 8;

// A chunk is loaded and stored whole, and computed a few rows, a strip, at a time.
//
// UB holds areas, each with a float for every element of a strip. The first three are scratch
// within one step. Staging areas follow, each with four bytes for every element of a chunk.
// The steps' own rows lie at the end.
struct Chunk {
  Buffers& buffers;
  const Matmul& matmul;
  const Operand& sums;
  uint32_t parts;
  int64_t part_step;
  uint32_t areas;
  uint32_t strip_capacity;
  uint32_t capacity;
  uint32_t first_row;  // In floats.
  uint32_t slot;
  Region region;  // Of the output.
  Region source;  // Of `sums`.
  int64_t b_batch;
  uint32_t weight;  // Of its first product.
  Region whole;     // What it is a chunk of.
  uint32_t strip_row = 0;
  uint32_t strip_rows = 0;

  // What lies in the padding of a row never reaches the output.
  CATLASS_DEVICE uint32_t Pitch() const { return RoundUp<kFractal>(region.columns); }
  CATLASS_DEVICE uint32_t StripStart() const { return strip_row * Pitch(); }
  CATLASS_DEVICE uint32_t Count() const { return strip_rows * Pitch(); }

  // Of `whole`.
  CATLASS_DEVICE bool IsLast() const { return region.row + region.rows == whole.row + whole.rows; }
  CATLASS_DEVICE bool IsFirstStrip() const { return region.row + strip_row == whole.row; }
  CATLASS_DEVICE bool IsLastStrip() const {
    return IsLast() && strip_row + strip_rows == region.rows;
  }

  // The products of a tile are matrices that follow each other.
  CATLASS_DEVICE Region SourceOf(uint32_t product) const {
    return {source.batch + product, source.row, source.column, source.rows, source.columns};
  }

  template <class T>
  CATLASS_DEVICE Local<T> Row(uint32_t place) const {
    return buffers.ubBuf.template GetBufferByByte<T>((first_row + place) * sizeof(float));
  }

  template <class T = float>
  CATLASS_DEVICE Local<T> Area(uint32_t index) const {
    return buffers.ubBuf.template GetBufferByByte<T>(index * strip_capacity * sizeof(float));
  }

  // What MTE2 fills or MTE3 empties has two slots: in one staging area, or in two for floats.
  template <class T>
  CATLASS_DEVICE Local<T> Staged(uint32_t index) const {
    const uint32_t offset = (index * sizeof(float) + slot * sizeof(T)) * capacity;
    return Area<T>(areas)[offset / sizeof(T)];
  }
};

// Between vector instructions that share memory. Ascend 950 keeps them in order by itself.
CATLASS_DEVICE void InOrder() {
  if constexpr (CATLASS_ARCH == 2201) {
    AscendC::PipeBarrier<PIPE_V>();
  }
}

template <bool kLargest, class... Arguments>
CATLASS_DEVICE void MaxOrAdd(const Arguments&... arguments) {
  if constexpr (kLargest) {
    AscendC::Max(arguments...);
  } else {
    AscendC::Add(arguments...);
  }
  InOrder();
}

}  // namespace npu_inductor::gemm
