// Comparisons, which give a bit for each element, and the instructions that such bits steer.
#include "ascend_sim/vector_calls.h"
#include "lanes.h"

namespace AscendSim {
namespace {

using AscendC::CMPMODE;
using AscendC::SELMODE;

bool Satisfies(double a, CMPMODE mode, double b) {
  const bool results[] = {a<b, a> b, a == b, a <= b, a >= b, a != b};
  return results[static_cast<int>(mode)];
}

bool BitAt(const View& bits, uint64_t index) { return bits.data[index / 8] >> index % 8 & 1; }

// Without a second tensor, `src1` is in no memory.
void CompareRepeat(Core& core, const Sweep& sweep, uint64_t repeat, Ref src0, Ref src1,
                   double scalar, CMPMODE mode, const View& bits) {
  Held left(kRepeatBytes), right(kRepeatBytes);
  const View a = left.view(core), b = right.view(core);
  const bool two = src1.memory != Memory::kNone;
  sweep.Transfer(src0, 1, repeat, a, Access::kRead);
  if (two) sweep.Transfer(src1, 2, repeat, b, Access::kRead);
  std::memset(bits.data, 0, sweep.width / 8);
  for (uint64_t lane = 0; core.computes && lane < sweep.width; ++lane) {
    const uint64_t at = lane * sweep.size;
    const bool result = Satisfies(NumberAt(a.data + at, src0.type), mode,
                                  two ? NumberAt(b.data + at, src0.type) : scalar);
    bits.data[lane / 8] |= (result && sweep.Has(repeat, lane)) << lane % 8;
  }
  // A byte counts as known if any of its bits is: a ragged row ends in bits that nothing uses.
  for (uint64_t byte = 0; bits.shadow && byte < sweep.width / 8; ++byte) {
    bool known = false;
    for (uint64_t at = byte * 8 * sweep.size; at < (byte + 1) * 8 * sweep.size; at += sweep.size)
      known |= IsKnown(a, at, sweep.size) && (!two || IsKnown(b, at, sweep.size));
    SetKnown(bits, byte, 1, known);
  }
}

}  // namespace

void CompareToBits(Ref dst, Ref src0, Ref src1, double scalar, CMPMODE mode, Lanes lanes) {
  const bool two = src1.memory != Memory::kNone;
  Issue(ASCEND_SIM_CALLER, two ? "Compare" : "Compares", [&](Core& core) {
    StartVector(core, {dst, src0, two ? src1 : src0});
    RequireType(core, dst.type, {Type::kU8, Type::kI8});
    RequireType(core, src0.type, {Type::kF16, Type::kF32, Type::kI32});
    if (core.atlas_a2 && src0.type == Type::kI32 && mode != CMPMODE::EQ)
      Fail("limit", "Atlas A2 compares int32_t only with CMPMODE::EQ");
    const uint64_t width = kRepeatBytes / SizeOf(src0.type);
    if (lanes.form == Lanes::kCount) {
      RequireMultiple("the count", lanes.low, width);
    } else if (core.atlas_a2 && !core.registers.mask_counts) {
      lanes.form = Lanes::kLeading, lanes.low = width;  // It ignores the mask.
    }
    const Sweep sweep(core, lanes, src0.type);
    for (uint64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      Held bits(width / 8);
      CompareRepeat(core, sweep, repeat, src0, src1, scalar, mode, bits.view(core));
      Move(core, TouchAt(core, dst, repeat * width / 8, width / 8, Access::kWrite), 0,
           bits.view(core), 0, width / 8);
    }
    if (sweep.repeats > 0) ChargeVector(core, sweep.repeats * (two ? 2 : 1));
  });
}

void CompareToRegister(Ref src0, Ref src1, CMPMODE mode, const Lanes& lanes) {
  Issue(ASCEND_SIM_CALLER, "Compare", [&](Core& core) {
    StartVector(core, {src0, src1});
    RequireType(core, src0.type, {Type::kF16, Type::kF32});
    const Sweep sweep(core, lanes, src0.type);
    if (sweep.repeats == 0) return;
    std::memset(core.compared, 0, sizeof core.compared);
    CompareRepeat(core, sweep, 0, src0, src1, 0, mode, {core.compared, nullptr});
    ChargeVector(core, 2);
  });
}

void StoreCompared(Ref dst) {
  Issue(ASCEND_SIM_CALLER, "GetCmpMask", [&](Core& core) {
    constexpr uint64_t kBytes = sizeof core.compared;
    StartVector(core, {dst});
    core.Store(TouchAt(core, dst, 0, kBytes, Access::kWrite, kBytes), 0, core.compared, nullptr,
               kBytes, false);
    ChargeVector(core, 1);
  });
}

void SelectByBits(Ref dst, Ref bits, Ref src0, Ref src1, uint64_t scalar_bits, SELMODE mode,
                  const Lanes& lanes) {
  Issue(ASCEND_SIM_CALLER, "Select", [&](Core& core) {
    const bool two = src1.memory != Memory::kNone;
    StartVector(core, {dst, bits, src0, two ? src1 : src0});
    if (core.atlas_a2 || SizeOf(dst.type) == 1 || SizeOf(dst.type) == 8)
      RequireType(core, dst.type, {Type::kF16, Type::kF32});
    if (two == (mode == SELMODE::VSEL_TENSOR_SCALAR_MODE))
      Fail("limit", "VSEL_TENSOR_SCALAR_MODE is the mode for a scalar src1, and only for that");
    const Sweep sweep(core, lanes, dst.type);
    Held left(kRepeatBytes), right(kRepeatBytes);
    const View a = left.view(core), b = right.view(core);
    for (uint64_t at = 0; at < kRepeatBytes; at += sweep.size)
      std::memcpy(b.data + at, &scalar_bits, sweep.size);
    SetKnown(b, 0, kRepeatBytes, true);
    for (uint64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      uint64_t used = sweep.width;
      while (!sweep.Has(repeat, used - 1)) --used;
      const uint64_t start = mode == SELMODE::VSEL_CMPMASK_SPR ? 0 : repeat * sweep.width / 8;
      const View chosen = TouchAt(core, bits, start, CeilDiv(used, 8), Access::kRead);
      sweep.Transfer(src0, 1, repeat, a, Access::kRead);
      if (two) sweep.Transfer(src1, 2, repeat, b, Access::kRead);
      for (uint64_t lane = 0; core.computes && lane < used; ++lane) {
        const uint64_t at = lane * sweep.size;
        if (!BitAt(chosen, lane)) Move(core, a, at, b, at, sweep.size);
        if (!IsKnown(chosen, lane / 8, 1)) SetKnown(a, at, sweep.size, false);
      }
      sweep.Transfer(dst, 0, repeat, a, Access::kWrite);
    }
    if (sweep.repeats > 0) ChargeVector(core, sweep.repeats * (two ? 2 : 1));
  });
}

// Packs the elements that a tensor of bits picks, or else a fixed pattern.
uint64_t GatherByBits(Ref dst, Ref src, Ref bits, int pattern, bool counts, uint32_t count,
                      const AscendC::GatherMaskParams& p) {
  uint64_t kept = 0;
  Issue(ASCEND_SIM_CALLER, "GatherMask", [&](Core& core) {
    constexpr float kCyclesPerRepeat = 14;
    const bool fixed = bits.memory == Memory::kNone;
    StartVector(core, {dst, src, fixed ? src : bits});
    const uint64_t size = SizeOf(src.type), repeats = p.repeatTimes;
    if (size != 2 && size != 4) Fail("unsupported", "it takes only 16-bit and 32-bit types");
    if (!fixed && !core.computes)
      Fail("unsupported", "timing-only mode computes no bits for it to read");
    if (fixed) RequireRange("src1Pattern", pattern, 1, 7);
    if (counts) RequireRange("mask", count, 1, core.run.chip.ub_bytes);
    RequireRange("repeatTimes", p.repeatTimes, 1, 65535);
    RequireRange("src0BlockStride", p.src0BlockStride, 0, 255);
    RequireRange("src0RepeatStride", p.src0RepeatStride, 0, 65535);
    const uint64_t step = pattern <= 2 ? 2 : pattern <= 6 ? 4 : 1;
    const uint64_t first = pattern <= 2 ? pattern - 1 : (pattern - 3) % 4;
    const uint64_t width = counts ? count : kRepeatBytes / size;
    const Shape from{kBlockBytes,
                     {CeilDiv(width * size, kBlockBytes), p.src0BlockStride * kBlockBytes},
                     {repeats, p.src0RepeatStride * kBlockBytes}};
    const View source = core.Read(src, from);
    const View chosen =
        fixed ? View{}
              : core.Read(bits, {CeilDiv(width, 8), {repeats, p.src1RepeatStride * kBlockBytes}});
    auto for_each_kept = [&](auto visit) {
      for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
        const uint64_t first_bit = repeat * p.src1RepeatStride * kBlockBytes * 8;
        for (uint64_t lane = fixed ? first : 0; lane < width; lane += fixed ? step : 1) {
          if (!fixed && !BitAt(chosen, first_bit + lane)) continue;
          const uint64_t byte = lane * size;
          visit(repeat * from.middle.stride + byte / kBlockBytes * from.inner.stride +
                    byte % kBlockBytes,
                fixed || IsKnown(chosen, (first_bit + lane) / 8, 1));
        }
      }
    };
    for_each_kept([&](uint64_t, bool) { ++kept; });
    const View target = kept > 0 ? core.Write(dst, {kept * size}) : View{};
    core.registers.mask_counts = false;
    ChargeVector(core, repeats * CeilDiv(width * size, kRepeatBytes) * kCyclesPerRepeat);
    if (!core.computes) return;
    Held packed(kept * size);
    uint64_t next = 0;
    for_each_kept([&](uint64_t at, bool known) {
      Move(core, packed.view(core), next, source, at, size);
      if (!known) SetKnown(packed.view(core), next, size, false);
      next += size;
    });
    if (kept > 0) Move(core, target, 0, packed.view(core), 0, kept * size);
  });
  return kept;
}

}  // namespace AscendSim
