// One tile's way through a cube core, on CATLASS's tile copies and Mmad, for both architectures:
//
//   global memory -MTE2-> L1 -MTE1-> L0A, L0B -M-> L0C -FIX-> global memory
//
// Each function issues to the one pipe shown and sets no flag. Tiles on chip are packed, with
// their sides rounded up to whole fractals.
#pragma once

#include "catlass/arch/resource.hpp"
#include "catlass/gemm/tile/tile_copy.hpp"
#include "catlass/gemm/tile/tile_mmad.hpp"
#include "kernels/matmul.h"
#include "tla/tensor.hpp"

namespace npu_inductor {

using AscendC::HardEvent;
using Buffers = Catlass::Arch::Resource<Arch>;
template <class T>
using Local = AscendC::LocalTensor<T>;

// What L0C holds for products of `T`.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

// The float8 types, whose products take MXFP8's scales.
template <class T>
constexpr bool kIsMx = sizeof(T) == 1 && !std::is_integral_v<T>;

template <class T>
using BiasOf = std::conditional_t<kIsMx<T>, float, T>;

// What a tile's sides are multiples of. An int8 fractal is 16 by 32, and is transposed in pairs.
template <class T>
constexpr uint32_t kTileStep = sizeof(T) == 1 ? 2 * kFractal : kFractal;

// Of the elements from one line to the next, in a copy from ND to NZ.
constexpr int64_t kStrideLimit = int64_t{1} << (CATLASS_ARCH == 2201 ? 16 : 32);

// With unit flags, Mmad and the fixpipe hand L0C to each other fractal by fractal.
enum UnitFlag : uint8_t { kNoUnitFlag = 0, kKeepUnit = 2, kPassUnit = 3 };

// What is read only once comes faster straight from HBM, and then evicts nothing from L2.
enum class Via : bool { kL2, kHbm };

template <class T>
struct L1Tile {
  Local<T> data;
  uint32_t rows;
  uint32_t columns;
  bool transposed;
};

namespace detail {

namespace layout = Catlass::layout;
namespace tile = Catlass::Gemm::Tile;

template <class To, class From>
CATLASS_DEVICE void Copy(const To& to, const From& from) {
  tile::TileCopyTla<Arch, From, To> copy;
  copy(to, from);
}

template <class T>
CATLASS_DEVICE AscendC::GlobalTensor<T> Source(const Operand& from, const Region& region, Via via) {
  AscendC::GlobalTensor<T> first = from.At<T>(region);
  if (via == Via::kHbm) first.SetL2CacheHint(AscendC::CacheMode::CACHE_MODE_DISABLE);
  return first;
}

template <class T>
CATLASS_DEVICE auto RowMajor(const AscendC::GlobalTensor<T>& data, uint32_t rows, uint32_t columns,
                             int64_t stride) {
  const auto shape = tla::MakeShape(rows, columns);
  return tla::MakeTensor(data,
                         tla::MakeLayout(shape, tla::MakeStride(stride, tla::Int<1>{}), shape),
                         Catlass::Arch::PositionGM{});
}

template <class Order, class T>
CATLASS_DEVICE auto InL1(const Local<T>& data, uint32_t rows, uint32_t columns) {
  constexpr uint32_t kStep = kTileStep<T>;
  return tla::MakeTensor(data,
                         tla::MakeLayout<T, Order>(RoundUp<kStep>(rows), RoundUp<kStep>(columns)),
                         Catlass::Arch::PositionL1{});
}

template <class Order, class Position, class T>
CATLASS_DEVICE void L1ToL0(const Local<T>& l0, const L1Tile<T>& from, uint32_t row, uint32_t column,
                           uint32_t rows, uint32_t columns) {
  const auto to = tla::MakeTensor(l0, tla::MakeLayout<T, Order>(rows, columns), Position{});
  const auto corner = tla::MakeCoord(row, column);
  const auto shape = tla::MakeShape(rows, columns);
  if (from.transposed) {
    Copy(to, tla::GetTile(InL1<layout::nZ>(from.data, from.rows, from.columns), corner, shape));
  } else {
    Copy(to, tla::GetTile(InL1<layout::zN>(from.data, from.rows, from.columns), corner, shape));
  }
}

template <class T>
CATLASS_DEVICE uint32_t PaddedElements(uint32_t rows, uint32_t columns) {
  return RoundUp<kTileStep<T>>(rows) * RoundUp<kTileStep<T>>(columns);
}

// For the two copies that CATLASS has no tile for on both architectures.
CATLASS_DEVICE AscendC::Nd2NzParams NdToNz(uint32_t lines, uint32_t length, int64_t stride,
                                           uint32_t lines_in_l1) {
  AscendC::Nd2NzParams copy;
  copy.ndNum = 1;
  copy.nValue = lines;
  copy.dValue = length;
  copy.srcNdMatrixStride = 0;
  copy.srcDValue = stride;
  copy.dstNzC0Stride = lines_in_l1;
  copy.dstNzNStride = 1;
  copy.dstNzMatrixStride = 0;
  return copy;
}

// One row would put Mmad on Atlas A2 in a mode that reads L0A in another layout.
CATLASS_DEVICE uint32_t MmadRows(uint32_t m) {
  return CATLASS_ARCH == 2201 && m == 1 ? kFractal : m;
}

template <class T>
using AsVector = Catlass::Gemm::GemmType<T, layout::VectorLayout, AscendC::TPosition::A1>;
template <class T, class Order>
using Mmad = tile::TileMmad<Arch, Catlass::Gemm::GemmType<T, Order>,
                            Catlass::Gemm::GemmType<T, layout::RowMajor>, void>;

}  // namespace detail

// MTE2: a region of `from`, which must have a unit stride.
template <class T>
CATLASS_DEVICE L1Tile<T> GmToL1(const Local<T>& l1, const Operand& from, const Region& region,
                                Via via = Via::kL2) {
  constexpr uint32_t kBlock = Catlass::BYTE_PER_C0 / sizeof(T), kFewLines = 3;
  constexpr uint32_t kInWord = sizeof(uint32_t) / sizeof(T);
  // A column-major tile in nZ order has the same bytes as its transpose in zN order.
  const bool transposed = from.Transposed();
  const uint32_t lines = transposed ? region.columns : region.rows;
  const uint32_t length = transposed ? region.rows : region.columns;
  const int64_t stride = transposed ? from.column_stride : from.row_stride;
  const auto to = detail::InL1<detail::layout::zN>(l1, lines, length);
  const auto first = detail::Source<T>(from, region, via);
  if (from.panel != 0) {
    const auto all_lines = static_cast<uint32_t>(from.PanelLines());
    const auto fractals =
        tla::MakeTensor(first, tla::MakeLayout<T, detail::layout::zN>(all_lines, length),
                        Catlass::Arch::PositionGM{});
    detail::Copy(to, tla::GetTile(fractals, tla::MakeCoord(0u, 0u), tla::MakeShape(lines, length)));
  } else if (CATLASS_ARCH == 2201 && lines <= kFewLines && length % kBlock == 0) {
    // However little it moves, a copy from ND to NZ takes as long as several plain ones.
    const AscendC::DataCopyParams scatter(static_cast<uint16_t>(length / kBlock), 1, 0,
                                          RoundUp<kTileStep<T>>(kFewLines) - 1);
    for (uint32_t line = 0; line < lines; ++line) {
      AscendC::DataCopy(l1[line * kBlock], first[line * stride], scatter);
    }
  } else if (stride >= length && stride < kStrideLimit) {
    detail::Copy(to, detail::RowMajor(first, lines, length, stride));
  } else if (GM_ADDR start = from.data + from.Offset(region) * sizeof(T);
             stride >= length && stride < kStrideLimit * kInWord &&
             (reinterpret_cast<uint64_t>(start) / sizeof(T) | stride | length) % kInWord == 0) {
    // The stride's field counts elements, and a panel has the same bytes whatever their type.
    const Operand words =
        Operand::Dense<uint32_t>(start, 1, lines, length / kInWord, stride / kInWord);
    AscendC::DataCopy(
        l1.template ReinterpretCast<uint32_t>(), detail::Source<uint32_t>(words, {}, via),
        detail::NdToNz(lines, words.columns, words.row_stride, RoundUp<kTileStep<T>>(lines)));
  } else {
    // The instruction's stride field cannot hold this stride, so go line by line.
    for (uint32_t line = 0; line < lines; ++line) {
      detail::Copy(tla::GetTile(to, tla::MakeCoord(line, 0u), tla::MakeShape(1u, length)),
                   detail::RowMajor(first[line * stride], 1, length, length));
    }
  }
  return {l1, region.rows, region.columns, transposed};
}

// The `index`-th of the tiles that MatricesToL1 has loaded.
template <class T>
CATLASS_DEVICE L1Tile<T> NthMatrix(L1Tile<T> first, uint32_t index) {
  first.data = first.data[index * detail::PaddedElements<T>(first.rows, first.columns)];
  return first;
}

// MTE2: the same region of `count` matrices in a row, in one instruction if its fields allow.
template <class T>
CATLASS_DEVICE void MatricesToL1(const Local<T>& l1, const Operand& from, Region region,
                                 uint32_t count, Via via = Via::kL2) {
  constexpr uint32_t kMostElements = 16384;
  const uint32_t elements = detail::PaddedElements<T>(region.rows, region.columns);
  if (count > 1 && from.panel == 0 && elements <= kMostElements &&
      from.batch_stride < Catlass::STRIDE_LIMIT) {
    const bool transposed = from.Transposed();
    const uint32_t lines = transposed ? region.columns : region.rows;
    const uint32_t length = transposed ? region.rows : region.columns;
    const int64_t stride = lines == 1 ? length : from.InLines().row_stride;
    if (stride >= length && stride < Catlass::STRIDE_LIMIT) {
      AscendC::Nd2NzParams copy =
          detail::NdToNz(lines, length, stride, RoundUp<kTileStep<T>>(lines));
      copy.ndNum = count;
      copy.srcNdMatrixStride = from.batch_stride;
      copy.dstNzMatrixStride = elements;
      return AscendC::DataCopy(l1, detail::Source<T>(from, region, via), copy);
    }
  }
  for (uint32_t i = 0; i < count; ++i, ++region.batch) GmToL1(l1[i * elements], from, region, via);
}

// MTE1: `k` columns of `a`, from `first_k` (a multiple of 16) on.
template <class T>
CATLASS_DEVICE void L1ToL0A(const Local<T>& l0a, const L1Tile<T>& a, uint32_t first_k, uint32_t k) {
  using Order = typename Catlass::Gemm::helper::L0ALayoutSelector<Arch>::Layout;
  detail::L1ToL0<Order, Catlass::Arch::PositionL0A>(l0a, a, 0, first_k, RoundUp<kFractal>(a.rows),
                                                    k);
}

// MTE1: `k` rows of `b`, from `first_k` (a multiple of 16) on.
template <class T>
CATLASS_DEVICE void L1ToL0B(const Local<T>& l0b, const L1Tile<T>& b, uint32_t first_k, uint32_t k) {
  detail::L1ToL0<detail::layout::nZ, Catlass::Arch::PositionL0B>(l0b, b, first_k, 0, k,
                                                                 RoundUp<kFractal>(b.columns));
}

// What one Mmad multiplies. The first product of a tile starts L0C afresh.
struct Product {
  uint32_t m;
  uint32_t n;
  uint32_t k;
  bool a_transposed;
  bool first;
  UnitFlag unit_flag = kNoUnitFlag;
};

// M: l0c += l0a @ l0b. Given a bias table, l0c starts from that row instead.
template <class T, class... BiasTable>
CATLASS_DEVICE void Multiply(const Local<Accumulator<T>>& l0c, const Local<T>& l0a,
                             const Local<T>& l0b, const Product& product,
                             const BiasTable&... table) {
  const uint32_t m = detail::MmadRows(product.m);
  if (product.a_transposed) {
    detail::Mmad<T, detail::layout::ColumnMajor> mmad;
    mmad(l0c, l0a, l0b, table..., m, product.n, product.k, product.first, product.unit_flag);
  } else {
    detail::Mmad<T, detail::layout::RowMajor> mmad;
    mmad(l0c, l0a, l0b, table..., m, product.n, product.k, product.first, product.unit_flag);
  }
}

// FIX: rounds L0C to `T` and writes it to a region of `to`, whose rows must be contiguous.
template <class T, class Sum>
CATLASS_DEVICE void L0CToGm(const Operand& to, const Region& region, const Local<Sum>& l0c,
                            UnitFlag unit_flag = kNoUnitFlag) {
  const auto from = tla::MakeTensor(l0c, tla::MakeLayoutL0C(region.rows, region.columns),
                                    Catlass::Arch::PositionL0C{});
  const int64_t stride = region.rows > 1 ? to.row_stride : region.columns;
  const auto out = detail::RowMajor(to.At<T>(region), region.rows, region.columns, stride);
  detail::tile::CopyL0CToGmTla<Arch, std::remove_const_t<decltype(from)>,
                               std::remove_const_t<decltype(out)>>
      copy;
  copy(out, from, unit_flag);
}

// The bias table holds floats, and on Atlas A2 it cannot convert bfloat16 on the way in.
template <class T>
constexpr bool kBiasTableTakes = std::is_same_v<T, half> || std::is_same_v<T, float> ||
                                 (std::is_same_v<T, bfloat16_t> && CATLASS_ARCH != 2201);

// MTE2: one contiguous row, as a plain vector. A block copy would read past the row's end.
template <class T>
CATLASS_DEVICE void GmRowToL1(const Local<T>& l1, const Operand& from, const Region& region) {
  AscendC::DataCopy(l1, from.At<T>(region), detail::NdToNz(1, region.columns, region.columns, 1));
}

// MTE1: a vector of `n` elements, in whole blocks of 64 bytes.
template <class T>
CATLASS_DEVICE void L1ToBiasTable(const Local<float>& table, const Local<T>& l1, uint32_t n) {
  using Vector = detail::layout::VectorLayout;
  const Vector length(RoundUp<Catlass::BYTE_PER_C2 / sizeof(T)>(n));
  detail::tile::CopyL1ToBT<Arch, detail::AsVector<T>,
                           Catlass::Gemm::GemmType<float, Vector, AscendC::TPosition::C2>>
      copy;
  copy(table, l1, length, length);
}

// MTE2: a column of `m` ones.
template <class T>
CATLASS_DEVICE void OnesToL1(const Local<T>& l1, uint32_t m) {
  AscendC::InitConstValueParams<uint32_t> fill;
  fill.repeatTimes = 1;
  fill.blockNum = RoundUp<kFractal>(m);
  fill.dstGap = 0;
  fill.initValue = std::is_same_v<T, float>  ? 0x3F800000
                   : std::is_same_v<T, half> ? 0x3C003C00
                                             : 0x3F803F80;
  AscendC::InitConstValue(l1.template ReinterpretCast<uint32_t>(), fill);
}

}  // namespace npu_inductor
