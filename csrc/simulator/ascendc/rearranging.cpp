// Vector instructions that move elements about: gathers, transposes, broadcasts and sorts. Their
// rates are from the reference's table.
#include <numeric>

#include "ascend_sim/vector_calls.h"
#include "lanes.h"

namespace AscendSim {
namespace {

constexpr uint64_t kRecordBytes = 8;  // A score and its index, as the sorts keep them.
constexpr float kSortedPerCycle = 2;

void RequireApart(Ref dst, Ref src) {
  if (dst.address == src.address) Fail("limit", "its source and destination may not be the same");
}

void RequireWide(Type type) {
  if (SizeOf(type) != 2 && SizeOf(type) != 4)
    Fail("unsupported", "it takes only 16-bit and 32-bit types");
}

// Element `i` of the destination becomes element `source_of(i)` of the source.
template <class SourceOf>
void Permute(Core& core, Ref dst, uint64_t count, Ref src, uint64_t source_count,
             SourceOf source_of) {
  if (count == 0) return;
  const uint64_t size = SizeOf(dst.type);
  Held source(core, core.Read(src, {source_count * size}), source_count * size);
  const View target = core.Write(dst, {count * size});
  for (uint64_t i = 0; core.computes && i < count; ++i)
    Move(core, target, i * size, source.view(core), source_of(i) * size, size);
  ChargeVector(core, CeilDiv(count * size, kRepeatBytes));
}

// Copies `bytes` from the offset that element `index` of `offsets` gives.
void GatherOne(Core& core, const View& to, uint64_t at, Ref src, const View& offsets,
               uint64_t index, uint64_t base, uint64_t bytes) {
  if (!core.computes) return;
  if (!IsKnown(offsets, 4 * index, 4))
    Fail("uninitialised", "it reads an offset that nothing has written");
  const uint64_t offset = base + LoadAs<uint32_t>(offsets.data + 4 * index);
  RequireMultiple("an offset", offset, bytes);
  Move(core, to, at, TouchAt(core, src, offset, bytes, Access::kRead), 0, bytes);
}

// Writes records in falling order of their scores. Equal ones keep their order.
void StoreSorted(Core& core, const View& to, const View& records, uint64_t count, Type type) {
  std::vector<uint64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  auto score = [&](uint64_t i) { return NumberAt(records.data + i * kRecordBytes, type); };
  std::stable_sort(order.begin(), order.end(), [&](uint64_t a, uint64_t b) {
    return score(a) > score(b) || (score(a) != score(a) && score(b) == score(b));
  });
  bool known = true;
  for (uint64_t i = 0; i < count; ++i) {
    known &= IsKnown(records, i * kRecordBytes, SizeOf(type));
    Move(core, to, i * kRecordBytes, records, order[i] * kRecordBytes, kRecordBytes);
  }
  if (!known) SetKnown(to, 0, count * kRecordBytes, false);
}

}  // namespace

void GatherElements(Ref dst, Ref src, Ref offsets, uint32_t base, const Lanes& lanes) {
  Issue(ASCEND_SIM_CALLER, "Gather", [&](Core& core) {
    StartVector(core, {dst, src, offsets});
    RequireWide(dst.type);
    RequireApart(dst, src);
    const Sweep sweep(core, lanes, dst.type);
    Held gathered(kRepeatBytes);
    for (uint64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      uint64_t used = sweep.width;
      while (!sweep.Has(repeat, used - 1)) --used;
      const View places = TouchAt(core, offsets, 4 * repeat * sweep.width, 4 * used, Access::kRead);
      for (uint64_t lane = 0; lane < used; ++lane) {
        if (sweep.Has(repeat, lane))
          GatherOne(core, gathered.view(core), lane * sweep.size, src, places, lane, base,
                    sweep.size);
      }
      sweep.Transfer(dst, 0, repeat, gathered.view(core), Access::kWrite);
    }
    if (sweep.repeats > 0) ChargeVector(core, sweep.repeats * sweep.width / 5.0f);
  });
}

void GatherBlocks(Ref dst, Ref src, Ref offsets, int64_t repeats,
                  const AscendC::GatherRepeatParams& p) {
  Issue(ASCEND_SIM_CALLER, "Gatherb", [&](Core& core) {
    StartVector(core, {dst, src, offsets});
    RequireWide(dst.type);
    RequireApart(dst, src);
    RequireRange("repeatTime", repeats, core.atlas_a2 ? 0 : 1, 255);
    RequireRange("dstBlkStride", p.dstBlkStride, 0, 255);
    RequireStride(repeats, "dstRepStride", p.dstRepStride, 0, 255);
    if (repeats == 0) return;
    const uint64_t blocks = 8 * repeats, stride = std::max<int64_t>(p.dstBlkStride, 1);
    const View places = core.Read(offsets, {4 * blocks});
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t at = (i / 8 * p.dstRepStride + i % 8 * stride) * kBlockBytes;
      GatherOne(core, TouchAt(core, dst, at, kBlockBytes, Access::kWrite), 0, src, places, i, 0,
                kBlockBytes);
    }
    ChargeVector(core, 3 * repeats);
  });
}

void CountUp(Ref dst, double first, const Lanes& lanes) {
  Issue(ASCEND_SIM_CALLER, "CreateVecIndex", [&](Core& core) {
    StartVector(core, {dst});
    RequireType(core, dst.type, {Type::kI16, Type::kF16, Type::kI32, Type::kF32});
    const Sweep sweep(core, lanes, dst.type);
    Held numbers(kRepeatBytes);
    SetKnown(numbers.view(core), 0, kRepeatBytes, true);
    for (uint64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      for (uint64_t lane = 0; lane < sweep.width; ++lane)
        StoreNumber(numbers.view(core).data + lane * sweep.size, dst.type,
                    first + repeat * sweep.width + lane);
      sweep.Transfer(dst, 0, repeat, numbers.view(core), Access::kWrite);
    }
    if (sweep.repeats > 0) ChargeVector(core, sweep.repeats);
  });
}

void TransposeMatrices(Ref dst, Ref src, Ref scratch, const AscendC::TransposeParamsExt& p) {
  Issue(ASCEND_SIM_CALLER, "Transpose", [&](Core& core) {
    using Kind = AscendC::TransposeType;
    StartVector(core, {dst, src});
    uint64_t matrices = 1, rows = 16, columns = 16;
    if (p.transposeType == Kind::TRANSPOSE_TYPE_NONE) return;
    if (p.transposeType == Kind::TRANSPOSE_ND2ND_B16) {
      RequireType(core, dst.type, {Type::kI16, Type::kU16, Type::kF16});
    } else {
      const bool channels_first = p.transposeType == Kind::TRANSPOSE_NCHW2NHWC;
      const uint64_t size = SizeOf(dst.type);
      RequireApart(dst, src);
      RequireRange("nSize", p.nSize, 0, 65535);
      RequireRange("cSize", p.cSize, 0, 4095);
      RequireRange("hSize * wSize", p.hSize * p.wSize, 0, 4095);
      RequireMultiple("hSize * wSize in bytes", p.hSize * p.wSize * size, kBlockBytes);
      RequireMemory("the temporary buffer", scratch, Memory::kUb);
      const uint64_t bytes =
          (channels_first ? p.cSize + 2 : 2 * p.cSize + 1) * (size == 1 ? 32 : 16) * kBlockBytes;
      SetKnown(core.Write(scratch, {bytes}), 0, bytes, false);
      matrices = p.nSize, rows = p.cSize, columns = p.hSize * p.wSize;
      if (!channels_first) std::swap(rows, columns);
    }
    const uint64_t area = rows * columns;
    Permute(core, dst, matrices * area, src, matrices * area,
            [&](uint64_t i) { return i / area * area + i % rows * columns + i % area / rows; });
  });
}

// Each repeat transposes 16 blocks, from anywhere in UB, into 16 others.
void TransposeBlocks(const uint64_t* dst, const uint64_t* src, Type type,
                     const AscendC::TransDataTo5HDParams& p) {
  Issue(ASCEND_SIM_CALLER, "TransDataTo5HD", [&](Core& core) {
    core.Start(PIPE_V);
    const uint64_t size = SizeOf(type), bytes = size == 1 ? kBlockBytes / 2 : kBlockBytes;
    if (size == 8) RequireWide(type);
    RequireRange("repeatTimes", p.repeatTimes, 0, 255);
    auto touch = [&](uint64_t address, uint64_t blocks, bool high, Access::Mode mode) {
      return TouchAt(core, {address, UINT32_MAX, Memory::kUb, type},
                     blocks * kBlockBytes + (size == 1 && high) * bytes, bytes, mode);
    };
    Held square(16 * bytes);
    for (int64_t repeat = 0; repeat < p.repeatTimes; ++repeat) {
      const uint64_t step =
          p.repeatTimes == 1 ? 1 : repeat;  // A lone repeat applies the strides once.
      for (uint64_t row = 0; row < 16; ++row) {
        const View from = touch(src[row], step * p.srcRepStride, p.srcHighHalf, Access::kRead);
        for (uint64_t column = 0; column < bytes / size; ++column)
          Move(core, square.view(core), (column * 16 + row) * size, from, column * size, size);
      }
      for (uint64_t row = 0; row < 16; ++row) {
        Move(core, touch(dst[row], step * p.dstRepStride, p.dstHighHalf, Access::kWrite), 0,
             square.view(core), row * bytes, bytes);
      }
    }
    if (p.repeatTimes > 0) ChargeVector(core, 2 * p.repeatTimes);
  });
}

void Spread(Ref dst, Ref src, uint32_t rows, uint32_t columns, uint32_t source_rows,
            uint32_t source_columns) {
  Issue(ASCEND_SIM_CALLER, "Broadcast", [&](Core& core) {
    StartVector(core, {dst, src});
    RequireType(core, dst.type, {Type::kI8, Type::kU8, Type::kF16, Type::kF32});
    RequireApart(dst, src);
    if ((source_rows != rows && source_rows != 1) ||
        (source_columns != columns && source_columns != 1)) {
      Fail("limit", "a shape of %u by %u does not broadcast to %u by %u", source_rows,
           source_columns, rows, columns);
    }
    if (source_rows != rows)
      RequireMultiple("a row's bytes", columns * SizeOf(dst.type), kBlockBytes);
    Permute(core, dst, uint64_t{rows} * columns, src, uint64_t{source_rows} * source_columns,
            [&](uint64_t i) {
              return i / columns % source_rows * source_columns + i % source_columns;
            });
  });
}

void SortRuns(Ref dst, Ref scores, Ref indices, int64_t repeats) {
  Issue(ASCEND_SIM_CALLER, "Sort32", [&](Core& core) {
    constexpr uint64_t kRun = 32;
    StartVector(core, {dst, scores, indices});
    RequireType(core, dst.type, {Type::kF16, Type::kF32});
    RequireRange("repeatTime", repeats, core.atlas_a2 ? 0 : 1, 255);
    const uint64_t size = SizeOf(dst.type);
    Held records(kRun * kRecordBytes);
    SetKnown(records.view(core), 0, kRun * kRecordBytes, true);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      const View values = TouchAt(core, scores, repeat * kRun * size, kRun * size, Access::kRead);
      const View labels = TouchAt(core, indices, repeat * kRun * 4, kRun * 4, Access::kRead);
      for (uint64_t i = 0; i < kRun; ++i) {
        Move(core, records.view(core), i * kRecordBytes, values, i * size, size);
        Move(core, records.view(core), i * kRecordBytes + 4, labels, i * 4, 4);
      }
      StoreSorted(core, TouchAt(core, dst, repeat * kRepeatBytes, kRepeatBytes, Access::kWrite),
                  records.view(core), kRun, dst.type);
    }
    if (repeats > 0) ChargeVector(core, repeats * kRun / kSortedPerCycle);
  });
}

void MergeRuns(Ref dst, const Ref* runs, const AscendC::MrgSort4Info& p) {
  Issue(ASCEND_SIM_CALLER, "MrgSort", [&](Core& core) {
    StartVector(core, {dst});
    RequireType(core, dst.type, {Type::kF16, Type::kF32});
    if (p.ifExhaustedSuspension)
      Fail("unsupported", "the simulator does not stop at an exhausted list");
    if (p.validBit != 3 && p.validBit != 7 && p.validBit != 15)
      Fail("limit", "validBit is %ld; it must be 3, 7 or 15", p.validBit);
    RequireRange("repeatTimes", p.repeatTimes, core.atlas_a2 ? 0 : 1, p.validBit == 15 ? 255 : 1);
    const int lists = __builtin_popcount(p.validBit);
    uint64_t total = 0;
    for (int i = 0; i < lists; ++i) {
      RequireMemory("a list", runs[i], Memory::kUb);
      RequireRange("a list's length", p.elementLengths[i], 0, 4095);
      RequireApart(dst, runs[i]);
      total += p.elementLengths[i] * kRecordBytes;
    }
    if (total == 0 || p.repeatTimes == 0) return;
    Held records(total);
    for (int64_t repeat = 0; repeat < p.repeatTimes; ++repeat) {
      for (uint64_t i = 0, at = 0; at < total; ++i) {
        const uint64_t bytes = p.elementLengths[i] * kRecordBytes;
        if (bytes == 0) continue;
        const View list =
            TouchAt(core, runs[i], repeat * total, bytes, Access::kRead, kRecordBytes);
        for (uint64_t next = kRecordBytes; core.computes && next < bytes; next += kRecordBytes) {
          if (IsKnown(list, next - kRecordBytes, 2 * kRecordBytes) &&
              NumberAt(list.data + next, dst.type) >
                  NumberAt(list.data + next - kRecordBytes, dst.type))
            Fail("limit", "list %lu is not in falling order", i + 1);
        }
        Move(core, records.view(core), at, list, 0, bytes);
        at += bytes;
      }
      StoreSorted(core, TouchAt(core, dst, repeat * total, total, Access::kWrite),
                  records.view(core), total / kRecordBytes, dst.type);
    }
    ChargeVector(core, p.repeatTimes * total / kRecordBytes / kSortedPerCycle);
  });
}

}  // namespace AscendSim
