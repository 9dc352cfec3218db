// DataCopy, DataCopyPad, Fill and scalar accesses.
#include "elements.h"
#include "machine.h"

namespace AscendSim {
namespace {

using AscendC::DataCopyExtParams;
using AscendC::DataCopyParams;

constexpr int64_t kMost16 = 65535, kMostBlocks = 4095;

const uint8_t* ShadowAt(const View& view, uint64_t offset) {
  return view.shadow ? view.shadow + offset : nullptr;
}

pipe_t PipeOfCopy(const Core& core, Memory to, Memory from) {
  if (from == Memory::kGm && (to == Memory::kL1 || to == Memory::kUb)) return PIPE_MTE2;
  if (to == Memory::kGm && (from == Memory::kUb || (from == Memory::kL1 && core.atlas_a2)))
    return PIPE_MTE3;
  if (from == Memory::kUb && to == Memory::kUb) return PIPE_V;
  if (from == Memory::kUb && to == Memory::kL1 && !core.atlas_a2) return PIPE_MTE3;
  Fail("unsupported", "the simulator has no such copy from %s to %s", NameOf(from), NameOf(to));
}

void ChargeCopy(Core& core, Ref dst, const Shape& to, Ref src, const Shape& from) {
  const npu_sim::Rates& rates = core.rates;
  if (src.memory == Memory::kGm) {
    core.Charge(dst.memory == Memory::kL1 ? rates.to_l1 : rates.to_ub, src, from, false);
  } else if (dst.memory == Memory::kGm) {
    core.Charge(rates.from_ub, dst, to, false);
  } else {
    core.Charge((dst.memory == Memory::kUb ? rates.ub_to_ub : rates.ub_to_l1).Cycles(to.Total()),
                rates.vector_latency);
  }
}

void CopyRows(Core& core, Ref dst, uint64_t dst_stride, Ref src, uint64_t src_stride, uint64_t rows,
              uint64_t bytes) {
  const Shape from{bytes, {rows, src_stride}}, to{bytes, {rows, dst_stride}};
  const View source = core.Read(src, from);
  std::unique_lock lock(core.run.copy_mutex, std::defer_lock);
  if (core.checks && core.run_is_direct && dst.memory == Memory::kGm && !core.IsAtomic(dst)) {
    lock.lock();
    core.changes_nothing = core.IsAllocated(dst, to.Extent());
    for (uint64_t row = 0; row < rows && core.changes_nothing; ++row) {
      core.changes_nothing = !std::memcmp(reinterpret_cast<void*>(dst.address + row * dst_stride),
                                          source.data + row * src_stride, bytes);
    }
  }
  const View target = core.WriteOut(dst, to);
  core.changes_nothing = false;
  ChargeCopy(core, dst, to, src, from);
  if (!core.computes) return;
  if (dst.memory == src.memory && dst.address < src.address + from.Extent() &&
      src.address < dst.address + to.Extent()) {
    // Rows may interleave without sharing a byte, but no row may land on itself.
    if (std::max(dst.address, src.address) - std::min(dst.address, src.address) < bytes) {
      if (dst.address == src.address && (rows == 1 || dst_stride == src_stride)) return;
      throw Finding{"limit",
                    "its source and destination overlap in part",
                    {NameOf(dst.memory), int64_t(dst.address), int64_t(dst.address + bytes)}};
    }
  }
  for (uint64_t row = 0; row < rows; ++row) {
    core.Store(target, row * dst_stride, source.data + row * src_stride,
               ShadowAt(source, row * src_stride), bytes, core.IsAtomic(dst));
  }
}

void CopyToBiasTable(Core& core, Ref dst, Ref src, const DataCopyParams& p) {
  core.Start(PIPE_MTE1);
  RequireMemory("the source", src, Memory::kL1);
  const bool widens = src.type == Type::kF16 || (src.type == Type::kBf16 && !core.atlas_a2);
  if (widens ? dst.type != Type::kF32
             : dst.type != src.type || !IsOneOf(src.type, {Type::kF32, Type::kI32})) {
    Fail("unsupported", "the bias table takes no %s as %s here", NameOf(src.type),
         NameOf(dst.type));
  }
  if (p.blockCount > 1)
    Fail("unsupported", "the simulator copies one block at a time to the bias table");
  const uint64_t bytes = p.blockLen * (core.atlas_a2 ? 64 : 32), scale = widens ? 2 : 1;
  if (bytes * scale % 64 != 0) RequireMultiple("blockLen", p.blockLen, 2);
  const View source = core.Read(src, {bytes}), target = core.Write(dst, {bytes * scale});
  core.Charge(core.rates.to_bias_table.Cycles(bytes * scale));
  if (!core.computes) return;
  if (!widens) return core.Store(target, 0, source.data, source.shadow, bytes, false);
  for (uint64_t i = 0; i < bytes / 2; ++i) {
    const uint8_t* value = source.data + 2 * i;
    StoreAs<float>(target.data + 4 * i, src.type == Type::kF16 ? float(LoadAs<half>(value))
                                                               : float(LoadAs<bfloat16_t>(value)));
    if (core.checks)
      std::memset(target.shadow + 4 * i, source.shadow[2 * i] & source.shadow[2 * i + 1], 4);
  }
}

void CopyToFixpipe(Core& core, Ref dst, Ref src, const DataCopyParams& p) {
  constexpr uint64_t kUnit = 128;
  core.Start(PIPE_FIX);
  RequireMemory("the source", src, Memory::kL1);
  RequireRange("blockLen", p.blockLen, 0, kMost16);
  if (p.blockCount > 1 || !core.atlas_a2)
    Fail("unsupported",
         "the simulator copies one block at a time to the fixpipe buffer, on Atlas A2");
  if (p.blockCount == 0 || p.blockLen == 0) return;
  const uint64_t bytes = p.blockLen * kUnit;
  const View source = core.Read(src, {bytes}), target = core.Write(dst, {bytes});
  core.Charge(core.rates.to_bias_table.Cycles(bytes));
  if (core.computes) core.Store(target, 0, source.data, source.shadow, bytes, false);
}

void CopyInBlocks(Core& core, Ref dst, Ref src, const DataCopyParams& p) {
  if (dst.memory == Memory::kFixpipe) return CopyToFixpipe(core, dst, src, p);
  const bool to_table = dst.memory == Memory::kBiasTable;
  if (!to_table) {
    core.Start(PipeOfCopy(core, dst.memory, src.memory));
    if (dst.type != src.type) Fail("unsupported", "only a copy to the bias table converts");
  }
  RequireRange("blockCount", p.blockCount, 0, kMostBlocks);
  RequireRange("blockLen", p.blockLen, 0, kMost16);
  RequireStride(p.blockCount, "srcGap", p.srcGap, 0, kMost16);
  RequireStride(p.blockCount, "dstGap", p.dstGap, 0, kMost16);
  if (p.blockCount == 0 || p.blockLen == 0) return;
  if (to_table) return CopyToBiasTable(core, dst, src, p);
  CopyRows(core, dst, (p.blockLen + p.dstGap) * kBlockBytes, src,
           (p.blockLen + p.srcGap) * kBlockBytes, p.blockCount, p.blockLen * kBlockBytes);
}

void Repeat(uint8_t* to, uint64_t bytes, uint64_t bits, uint64_t size) {
  if (bits == 0) return void(std::memset(to, 0, bytes));
  for (uint64_t at = 0; at < bytes; at += size) std::memcpy(to + at, &bits, size);
}

void CopyInAndPad(Core& core, Ref dst, Ref src, const DataCopyExtParams& p, const Padding& pad) {
  const uint64_t size = SizeOf(src.type), bytes = p.blockLen;
  RequireRange("leftPadding in bytes", pad.left * size, 0, kBlockBytes);
  RequireRange("rightPadding in bytes", pad.right * size, 0, kBlockBytes);
  if (size == 8 && pad.bits != 0) Fail("limit", "paddingValue must be 0 for a 64-bit type");
  const uint64_t left = pad.left * size,
                 padded = RoundUp(left + bytes + pad.right * size, kBlockBytes);
  const Shape from{bytes, {uint64_t(p.blockCount), bytes + p.srcStride}};
  const Shape to{padded, {uint64_t(p.blockCount), padded + p.dstStride * kBlockBytes}};
  const View source = core.Read(src, from), target = core.Write(dst, to);
  ChargeCopy(core, dst, to, src, from);
  // Padding that was not asked for holds nothing that a kernel may rely on.
  const bool known = (pad.given || core.registers.pad_is_set) && pad.left + pad.right > 0;
  const uint64_t bits = pad.given ? pad.bits : core.registers.pad_bits;
  for (uint64_t row = 0; core.computes && row < to.inner.count; ++row) {
    const uint64_t at = row * to.inner.stride, from_at = row * from.inner.stride;
    for (auto [start, end] :
         {std::pair(at, at + left), std::pair(at + left + bytes, at + padded)}) {
      Repeat(target.data + start, end - start, known ? bits : ~uint64_t{0}, size);
      if (core.checks) std::memset(target.shadow + start, known ? kKnown : kUnknown, end - start);
    }
    core.Store(target, at + left, source.data + from_at, ShadowAt(source, from_at), bytes, false);
  }
}

// Lays one matrix out in columns of 32 bytes. A null `from` stands for bytes that are all known.
void ToFractals(uint8_t* to, const uint8_t* from, uint8_t padding, const Shape& columns,
                uint64_t row_bytes, uint64_t row_stride) {
  const uint64_t whole = from ? row_bytes / kBlockBytes : 0, tail = row_bytes % kBlockBytes;
  if (!from)
    return Shape{columns.bytes, columns.inner, columns.middle}.ForEachRun(
        [&](uint64_t at, uint64_t bytes) { std::memset(to + at, kKnown, bytes); });
  const uint64_t step = columns.inner.stride, column_step = columns.middle.stride;
  // Several rows at a time: the columns' stride is often one that fills a single cache set.
  for (uint64_t first = 0; first < columns.inner.count; first += 8) {
    const uint64_t end = std::min(first + 8, columns.inner.count);
    for (uint64_t column = 0; column < whole; ++column) {
      for (uint64_t row = first; row < end; ++row) {
        __builtin_prefetch(from + (row + 8) * row_stride + column * kBlockBytes);
        std::memcpy(to + column * column_step + row * step,
                    from + row * row_stride + column * kBlockBytes, kBlockBytes);
      }
    }
    for (uint64_t row = first; tail && row < end; ++row) {
      uint8_t* const block = to + whole * column_step + row * step;
      std::memset(block, padding, kBlockBytes);
      std::memcpy(block, from + row * row_stride + whole * kBlockBytes, tail);
    }
  }
}

void ColumnsToFractals(uint8_t* to, const uint8_t* from, uint8_t padding, const Shape& columns,
                       uint64_t depth, uint64_t stride, uint64_t size) {
  for (uint64_t d = 0; d < columns.middle.count * kBlockBytes / size; ++d) {
    uint8_t* const first =
        to + d * size / kBlockBytes * columns.middle.stride + d * size % kBlockBytes;
    for (uint64_t row = 0; row < columns.inner.count; ++row) {
      uint8_t* const element = first + row * columns.inner.stride;
      if (from && d < depth) {
        std::memcpy(element, from + d * stride + row * size, size);
      } else {
        std::memset(element, padding, size);
      }
    }
  }
}

}  // namespace

void CopyBlocks(Ref dst, Ref src, const DataCopyParams& params) {
  IssueCopy(ASCEND_SIM_CALLER, "DataCopy", src.memory == Memory::kGm,
            [=](Core& core) { CopyInBlocks(core, dst, src, params); });
}

void CopyElements(Ref dst, Ref src, int64_t count) {
  IssueCopy(ASCEND_SIM_CALLER, "DataCopy", src.memory == Memory::kGm, [=](Core& core) {
    // As on the device, a count that is not a whole number of blocks is rounded down.
    DataCopyParams params;
    params.blockLen = count * SizeOf(src.type) /
                      (dst.memory == Memory::kFixpipe                      ? 128
                       : dst.memory == Memory::kBiasTable && core.atlas_a2 ? 64
                                                                           : kBlockBytes);
    CopyInBlocks(core, dst, src, params);
  });
}

void CopyPadded(Ref dst, Ref src, const DataCopyExtParams& p, const Padding& pad) {
  Issue(ASCEND_SIM_CALLER, "DataCopyPad", [&](Core& core) {
    const bool inwards = src.memory == Memory::kGm;
    core.Start(inwards ? PIPE_MTE2 : PIPE_MTE3);
    RequireMemory("the local tensor", inwards ? dst : src, Memory::kUb);
    RequireMemory("the global tensor", inwards ? src : dst, Memory::kGm);
    RequireRange("blockCount", p.blockCount, core.atlas_a2 ? 0 : 1, kMostBlocks);
    RequireRange("blockLen", p.blockLen, core.atlas_a2 ? 0 : 1, (1 << 21) - 1);
    RequireMultiple("blockLen", p.blockLen, SizeOf(src.type));
    const int64_t most_global = (int64_t{1} << (core.atlas_a2 ? 32 : 40)) - 1;
    const int64_t most_local = core.atlas_a2 ? most_global : kMost16;
    RequireStride(p.blockCount, "srcStride", p.srcStride,
                  inwards && !core.atlas_a2 ? -p.blockLen : 0, inwards ? most_global : most_local);
    RequireStride(p.blockCount, "dstStride", p.dstStride, 0, inwards ? most_local : most_global);
    if (p.blockCount == 0 || p.blockLen == 0) return;
    if (inwards) return CopyInAndPad(core, dst, src, p, pad);
    CopyRows(core, dst, p.blockLen + p.dstStride, src,
             RoundUp(p.blockLen, kBlockBytes) + p.srcStride * kBlockBytes, p.blockCount,
             p.blockLen);
  });
}

void CopyToFractals(Ref dst, Ref src, const AscendC::Nd2NzParams& p, bool column_major) {
  const char* const name = column_major ? "DataCopy DN to NZ" : "DataCopy ND to NZ";
  IssueCopy(ASCEND_SIM_CALLER, name, true, [=](Core& core) {
    core.Start(PIPE_MTE2);
    RequireMemory("the source", src, Memory::kGm);
    RequireMemory("the destination", dst, Memory::kL1);
    const uint64_t size = SizeOf(src.type);
    if (size == 8) Fail("unsupported", "it takes no 64-bit type");
    const int64_t most_stride = core.atlas_a2 ? kMost16 : (int64_t{1} << 40) - 1;
    RequireRange("ndNum", p.ndNum, 0, kMostBlocks);
    RequireRange("nValue", p.nValue, 0, 16384);
    RequireRange("dValue", p.dValue, 0, core.atlas_a2 ? kMost16 : (1 << 21) - 1);
    if (p.ndNum == 0 || p.nValue == 0 || p.dValue == 0) return;
    const uint64_t matrices = p.ndNum, rows = p.nValue, depth = p.dValue;
    const uint64_t columns = CeilDiv(depth * size, kBlockBytes);
    RequireStride(matrices, "srcNdMatrixStride", p.srcNdMatrixStride, 0, most_stride);
    RequireStride(matrices, "dstNzMatrixStride", p.dstNzMatrixStride, 0, 16384);
    if (matrices > 1)
      RequireMultiple("dstNzMatrixStride in bytes", p.dstNzMatrixStride * size, kBlockBytes);
    RequireStride(column_major ? depth : rows, "srcDValue", p.srcDValue, 1, most_stride);
    RequireStride(rows, "dstNzNStride", p.dstNzNStride, 1, 16384);
    RequireStride(columns, "dstNzC0Stride", p.dstNzC0Stride, 1, 16384);

    const Shape from{(column_major ? rows : depth) * size,
                     {column_major ? depth : rows, p.srcDValue * size},
                     {matrices, p.srcNdMatrixStride * size}};
    const Shape to{kBlockBytes,
                   {rows, p.dstNzNStride * kBlockBytes},
                   {columns, p.dstNzC0Stride * kBlockBytes},
                   {matrices, p.dstNzMatrixStride * size}};
    const View source = core.Read(src, from), target = core.Write(dst, to);
    core.Charge(core.rates.to_l1_fractals, src, from, true);
    for (uint64_t matrix = 0; core.computes && matrix < matrices; ++matrix) {
      auto lay_out = [&](uint8_t* plane, const uint8_t* origin, uint8_t padding) {
        plane += matrix * to.outer.stride;
        if (column_major)
          return ColumnsToFractals(plane, origin, padding, to, depth, from.inner.stride, size);
        ToFractals(plane, origin, padding, to, from.bytes, from.inner.stride);
      };
      lay_out(target.data, source.data + matrix * from.middle.stride, 0);
      if (core.checks)
        lay_out(target.shadow, ShadowAt(source, matrix * from.middle.stride), kKnown);
    }
  });
}

void FillBlocks(Ref dst, int64_t repeats, int64_t blocks, int64_t gap, uint64_t bits) {
  IssueCopy(ASCEND_SIM_CALLER, "Fill", dst.memory == Memory::kL1, [=](Core& core) {
    const bool l0 = core.atlas_a2 && (dst.memory == Memory::kL0A || dst.memory == Memory::kL0B);
    core.Start(l0 ? PIPE_MTE1 : PIPE_MTE2);
    if (!l0) RequireMemory("the destination", dst, Memory::kL1);
    const uint64_t size = SizeOf(dst.type), unit = l0 ? kFractalBytes : kBlockBytes;
    if (size != 2 && size != 4) Fail("unsupported", "it takes only 16-bit and 32-bit types");
    RequireRange("repeatTimes", repeats, 0, 32767);
    RequireRange("blockNum", blocks, 0, 32767);
    RequireStride(repeats, "dstGap", gap, 0, 32767);
    if (repeats == 0 || blocks == 0) return;
    const Shape shape{blocks * unit, {uint64_t(repeats), (blocks + gap) * unit}};
    const View target = core.Write(dst, shape);
    core.Charge(core.rates.fill.Cycles(shape.Total()));
    if (!core.computes) return;
    shape.ForEachRun([&](uint64_t at, uint64_t bytes) {
      Repeat(target.data + at, bytes, bits, size);
      if (core.checks) std::memset(target.shadow + at, kKnown, bytes);
    });
  });
}

}  // namespace AscendSim
