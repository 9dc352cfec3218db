// The scales of MXFP8 on their way through a cube core of Ascend 950. CATLASS's tiles for them
// reach past Ascend C's reference, so these are the instructions that it documents.
#pragma once

#include "kernels/block_loop.h"

namespace npu_inductor {

// Each 32 elements along k share a scale. Memory holds the scales in pairs, an operand's elements.
constexpr uint32_t kPairDepth = 64;

// A step's scales are a few bytes of each line, which cost as much to ask for as its whole tile.
// So one load takes those of several steps. The slots follow the rest of L1.
struct ScalePlan {
  CATLASS_HOST_DEVICE ScalePlan(const Tiling& tiling, uint32_t start)
      : depth(Max(1024 / tiling.k, 1u) * tiling.k),
        a{start, tiling.m * (depth / kPairDepth) * 2, tiling.stages},
        b{a.End(), tiling.n * (depth / kPairDepth) * 2, tiling.stages} {}

  uint32_t depth;
  Slots a;
  Slots b;
};

// Its tasks take their steps in order. Like TileLoader, it needs no flags of its own.
template <class T>
class TileScales<T, std::enable_if_t<kIsMx<T>>> {
 public:
  // A step's scales: from pair `first` on, of the `pairs` that each line has in L1.
  struct Held {
    uint32_t slot;
    uint32_t pairs;
    uint32_t first;
  };

  CATLASS_DEVICE TileScales(const Tiling& tiling, uint32_t start) : plan_(tiling, start) {}

  // MTE2. The scales of `a` are [m, k / 64], and those of `b` [k / 64, n].
  CATLASS_DEVICE Held Load(const Buffers& buffers, const Task& task, int64_t first_k) {
    held_.first = static_cast<uint32_t>((first_k - task.first_k) % plan_.depth / kPairDepth);
    if (held_.first != 0) return held_;
    held_.slot = held_.slot + 1 < plan_.a.count ? held_.slot + 1 : 0;
    held_.pairs =
        static_cast<uint32_t>(Min(int64_t{plan_.depth}, task.end_k - first_k) / kPairDepth);
    const Region& tile = task.tile;
    const Operand &of_a = *task.a_scales, &of_b = *task.b_scales;
    const int64_t pair = first_k / kPairDepth;
    PairsToL1(InL1<half>(buffers, plan_.a, held_),
              of_a.At<half>({tile.batch, tile.row, pair, 0, 0}), tile.rows, of_a.row_stride,
              of_a.column_stride);
    PairsToL1(InL1<half>(buffers, plan_.b, held_),
              of_b.At<half>({task.b_batch, pair, tile.column, 0, 0}), tile.columns,
              of_b.column_stride, of_b.row_stride);
    return held_;
  }

  // MTE1: a slice of each tile, with its scales.
  CATLASS_DEVICE void ToL0(const Buffers& buffers, const Held& held, const Local<T>& l0a,
                           const L1Tile<T>& a, const Local<T>& l0b, const L1Tile<T>& b,
                           uint32_t first_k, uint32_t k) const {
    const uint32_t pair = held.first + first_k / kPairDepth;
    AscendC::LoadData(l0a, a.data, InL1<float8_e8m0_t>(buffers, plan_.a, held),
                      AlongLines(a.rows, first_k, k), OfPairs(a.rows, held.pairs, pair, k));
    AscendC::LoadData(l0b, b.data, InL1<float8_e8m0_t>(buffers, plan_.b, held),
                      b.transposed ? AlongLines(b.columns, first_k, k) : AcrossLines(b, first_k, k),
                      OfPairs(b.columns, held.pairs, pair, k));
  }

  // M: as `Multiply`.
  template <class... BiasTable>
  CATLASS_DEVICE static void Multiply(const Local<float>& l0c, const Local<T>& l0a,
                                      const Local<T>& l0b, const Product& product,
                                      const BiasTable&... table) {
    AscendC::MmadParams params;
    params.m = product.m;
    params.n = product.n;
    params.k = product.k;
    params.unitFlag = product.unit_flag;
    params.cmatrixInitVal = product.first && sizeof...(table) == 0;
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510  // The host's pass has no such field.
    params.disableGemv = true;
#endif
    AscendC::MmadMx(l0c, l0a, l0b, table..., params);
    // With so few fractals, the next product could read a sum before this one has written it.
    if (product.m / kFractal * (product.n / kFractal) < 10) {
      AscendC::PipeBarrier<PIPE_M>();
    }
  }

 private:
  static constexpr uint32_t kBlock = Catlass::BYTE_PER_C0;

  template <class U>
  CATLASS_DEVICE static Local<U> InL1(const Buffers& buffers, const Slots& slots,
                                      const Held& held) {
    return buffers.l1Buf.template GetBufferByByte<U>(slots.At(held.slot));
  }

  // In L1, each 16 lines have their pairs together, one pair after the other.
  CATLASS_DEVICE void PairsToL1(const Local<half>& l1, const AscendC::GlobalTensor<half>& from,
                                uint32_t lines, int64_t line_stride, int64_t pair_stride) const {
    if (pair_stride != 1) {
      return AscendC::DataCopy(l1, from,
                               detail::NdToNz(held_.pairs, lines, pair_stride, held_.pairs));
    }
    AscendC::Dn2NzParams copy;
    copy.dnNum = 1;
    copy.nValue = held_.pairs;
    copy.dValue = lines;
    copy.srcDnMatrixStride = 0;
    copy.srcDValue = line_stride;
    copy.dstNzC0Stride = held_.pairs;
    copy.dstNzNStride = 1;
    copy.dstNzMatrixStride = 0;
    AscendC::DataCopy(l1, from, copy);
  }

  CATLASS_DEVICE static AscendC::LoadData2DParamsV2 AlongLines(uint32_t lines, uint32_t first_k,
                                                               uint32_t k) {
    AscendC::LoadData2DParamsV2 load;
    load.mStartPosition = 0;
    load.kStartPosition = first_k / kBlock;
    load.mStep = CeilDiv<kFractal>(lines);
    load.kStep = k / kBlock;
    load.srcStride = RoundUp<kTileStep<T>>(lines) / kFractal;
    load.dstStride = CeilDiv<kFractal>(lines);
    load.ifTranspose = false;
    return load;
  }

  CATLASS_DEVICE static AscendC::LoadData2DParamsV2 AcrossLines(const L1Tile<T>& b,
                                                                uint32_t first_k, uint32_t k) {
    AscendC::LoadData2DParamsV2 load;
    load.mStartPosition = first_k / kFractal;
    load.kStartPosition = 0;
    load.mStep = k / kFractal;
    load.kStep = b.columns / kBlock;
    load.srcStride = b.rows / kFractal;
    load.dstStride = b.columns / kFractal;
    load.ifTranspose = true;
    return load;
  }

  CATLASS_DEVICE static AscendC::LoadData2DMxParams OfPairs(uint32_t lines, uint32_t pairs,
                                                            uint32_t first, uint32_t k) {
    AscendC::LoadData2DMxParams load;
    load.xStartPosition = 0;
    load.yStartPosition = first;
    load.xStep = CeilDiv<kFractal>(lines);
    load.yStep = k / kPairDepth;
    load.srcStride = pairs;
    load.dstStride = k / kPairDepth;
    return load;
  }

  const ScalePlan plan_;
  Held held_{};
};

}  // namespace npu_inductor
