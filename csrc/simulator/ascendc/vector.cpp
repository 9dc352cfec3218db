// Vector instructions: which elements of the unified buffer their masks and strides pick out.
#include "lanes.h"
#include "vector_math.h"

namespace AscendSim {
namespace {

// A result is known if every byte that it comes from is.
void PassShadows(const VectorCall& call, uint8_t* const shadows[3], uint64_t count) {
  const int first = call.ReadsDestination() ? 0 : 1, last = InfoOf(call.op).sources;
  const uint64_t size = SizeOf(call.types[0]);
  bool all_known = true;
  for (int i = first; i <= last; ++i)
    all_known &= !std::memchr(shadows[i], kUnknown, count * SizeOf(call.types[i]));
  if (all_known) return void(std::memset(shadows[0], kKnown, count * size));
  for (uint64_t element = 0; element < count; ++element) {
    uint8_t known = kKnown;
    for (int i = first; i <= last; ++i) {
      const uint64_t width = SizeOf(call.types[i]);
      for (uint64_t byte = 0; byte < width; ++byte) known &= shadows[i][element * width + byte];
    }
    for (uint64_t byte = 0; byte < size; ++byte) shadows[0][element * size + byte] = known;
  }
}

// Elements that are consecutive in every operand, as offsets in bytes from each.
struct Stripe {
  uint64_t offsets[3];
  uint64_t count;
};

void ComputeStripe(Core& core, const VectorCall& call, const Ref operands[3],
                   const Stripe& stripe) {
  uint8_t *data[3] = {}, *shadows[3] = {};
  for (int i = InfoOf(call.op).sources; i >= 0; --i) {
    // A mask may start within a block; the block is what must be aligned.
    const uint64_t lead = stripe.offsets[i] % kBlockBytes;
    Ref ref = operands[i];
    ref.address += stripe.offsets[i] - lead;
    const Shape shape{lead + stripe.count * SizeOf(ref.type)};
    const View view = i == 0 ? core.Write(ref, shape) : core.Read(ref, shape);
    data[i] = view.data + lead;
    if (view.shadow) shadows[i] = view.shadow + lead;
  }
  if (core.computes) Apply(call, data, stripe.count);
  if (core.checks) PassShadows(call, shadows, stripe.count);
}

// Within a repeat the operands may overlap only exactly, and no repeat may overwrite a later
// source.
void RequireSafeOverlap(const VectorCall& call, const Ref operands[3], uint64_t count) {
  const Ref dst = operands[0];
  const uint64_t end = dst.address + count * SizeOf(dst.type);
  for (int i = 1; i <= InfoOf(call.op).sources; ++i) {
    const Ref src = operands[i];
    if (end <= src.address || src.address + count * SizeOf(src.type) <= dst.address) continue;
    const bool trails = dst.address == src.address || dst.address + kRepeatBytes <= src.address;
    if (trails && SizeOf(dst.type) <= SizeOf(src.type) && call.op != VectorOp::kSilu) continue;
    throw Finding{"limit",
                  "its destination overlaps a source in a way that the vector unit does not allow",
                  {NameOf(Memory::kUb), int64_t(dst.address), int64_t(end)}};
  }
}

void ComputeStrided(Core& core, const VectorCall& call, const Ref operands[3], const Lanes& lanes,
                    const Mask& mask, uint64_t repeats, uint64_t width) {
  const int last = InfoOf(call.op).sources;
  const bool copies = call.op == VectorOp::kCopy;
  if (copies && mask.counts) Fail("unsupported", "the simulator has no Copy in counter mode");
  for (int i = 0; i <= last; ++i) {
    RequireRange("a block stride", lanes.block_stride[i], 0, last == 2 ? 255 : 65535);
    RequireStride(repeats, "a repeat stride", lanes.repeat_stride[i], 0, copies ? 4095 : 255);
  }
  const uint64_t per_block = width / 8;
  for (uint64_t repeat = 0; repeat < repeats; repeat = NextRepeat(core, repeat, repeats)) {
    Stripe stripe{};
    for (uint64_t lane = 0; lane < width; ++lane) {
      if (mask.counts ? repeat * width + lane >= mask.low : !mask.Has(lane)) continue;
      Stripe next{{}, 1};
      const uint64_t whole = lane % per_block != 0 ? 0
                             : mask.counts
                                 ? repeat * width + lane + per_block <= mask.low
                                 : ((lane < 64 ? ~mask.low >> lane : ~mask.high >> (lane - 64))
                                    << (64 - per_block)) == 0;
      if (whole) next.count = per_block;
      bool continues = stripe.count > 0;
      for (int i = 0; i <= last; ++i) {
        const uint64_t size = SizeOf(operands[i].type), byte = lane * size;
        next.offsets[i] =
            (repeat * lanes.repeat_stride[i] + byte / kBlockBytes * lanes.block_stride[i]) *
                kBlockBytes +
            byte % kBlockBytes;
        continues &= next.offsets[i] == stripe.offsets[i] + stripe.count * size;
      }
      lane += next.count - 1;
      if (continues) {
        stripe.count += next.count;
      } else if (std::swap(stripe, next); next.count > 0) {
        ComputeStripe(core, call, operands, next);
      }
    }
    if (stripe.count > 0) ComputeStripe(core, call, operands, stripe);
  }
}

}  // namespace

void Compute(VectorOp op, Ref dst, Ref src0, Ref src1, double scalar, const Lanes& lanes,
             AscendC::RoundMode rounding) {
  Issue(ASCEND_SIM_CALLER, InfoOf(op).name, [&](Core& core) {
    core.Start(PIPE_V);
    const Ref operands[3] = {dst, src0, src1};
    const VectorCall call{op, {dst.type, src0.type, src1.type}, scalar, rounding, core.atlas_a2};
    uint64_t widest = 1;
    for (int i = 0; i <= InfoOf(op).sources; ++i) {
      RequireMemory("an operand", operands[i], Memory::kUb);
      widest = std::max(widest, SizeOf(operands[i].type));
    }
    RequireTypes(call);
    const Mask mask = ResolveMask(core, lanes);
    const uint64_t width = kRepeatBytes / widest;
    // Ascend 950 does not promise that an empty instruction does nothing.
    const int64_t least = core.atlas_a2 ? 0 : 1;
    mask.counts ? RequireRange("the count", mask.low, least, core.run.chip.ub_bytes)
                : RequireRange("repeatTime", lanes.repeats, least, 255);
    const uint64_t repeats = mask.counts ? CeilDiv(mask.low, width) : lanes.repeats;
    if (repeats == 0) return;
    if (lanes.form == Lanes::kCount) {
      RequireSafeOverlap(call, operands, mask.low);
      ComputeStripe(core, call, operands, {{}, mask.low});
    } else {
      if (widest == 1) Fail("unsupported", "8-bit types take only the form with a count");
      ComputeStrided(core, call, operands, lanes, mask, repeats, width);
    }
    ChargeVector(core, repeats * (widest <= 2 ? InfoOf(op).cycles_16_bit : InfoOf(op).cycles));
  });
}

// Each repeat spreads eight elements, one over each of eight blocks.
void Broadcast(Ref dst, Ref src, int64_t repeats, const AscendC::BrcbRepeatParams& p) {
  Issue(ASCEND_SIM_CALLER, "Brcb", [&](Core& core) {
    core.Start(PIPE_V);
    RequireMemory("the source", src, Memory::kUb);
    RequireMemory("the destination", dst, Memory::kUb);
    const uint64_t size = SizeOf(src.type);
    if (size != 2 && size != 4) Fail("unsupported", "it takes only 16-bit and 32-bit types");
    RequireRange("repeatTime", repeats, core.atlas_a2 ? 0 : 1, 255);
    RequireRange("dstBlkStride", p.dstBlkStride, 1, 65535);
    RequireStride(repeats, "dstRepStride", p.dstRepStride, 0, 4095);
    if (repeats == 0) return;
    if (dst.address == src.address) Fail("limit", "its source and destination may not be the same");
    const Shape to{kBlockBytes,
                   {8, p.dstBlkStride * kBlockBytes},
                   {uint64_t(repeats), p.dstRepStride * kBlockBytes}};
    const View source = core.Read(src, {repeats * 8 * size}), target = core.Write(dst, to);
    ChargeVector(core, repeats);
    for (uint64_t i = 0; core.computes && i < uint64_t(repeats) * 8; ++i) {
      const uint64_t block = i / 8 * to.middle.stride + i % 8 * to.inner.stride;
      for (uint64_t byte = 0; byte < kBlockBytes; ++byte) {
        target.data[block + byte] = source.data[i * size + byte % size];
        if (core.checks) target.shadow[block + byte] = source.shadow[i * size + byte % size];
      }
    }
  });
}

}  // namespace AscendSim
