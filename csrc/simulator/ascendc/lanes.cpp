#include "lanes.h"

namespace AscendSim {

void ChargeVector(Core& core, float cycles) {
  core.Charge(core.rates.vector_scale * std::max(core.rates.vector_least, cycles),
              core.rates.vector_latency);
}

Mask ResolveMask(Core& core, const Lanes& lanes) {
  Registers& registers = core.registers;
  auto ones = [](uint64_t count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  };
  if (lanes.form == Lanes::kCount) {
    // On Atlas A2 this form borrows the register, and leaves it as it is at the start.
    if (core.atlas_a2)
      registers.mask_counts = false, registers.mask_low = registers.mask_high = ones(64);
    return {true, lanes.low, 0};
  }
  if (lanes.form == Lanes::kLeading && !registers.mask_counts) {
    registers.mask_low = ones(lanes.low),
    registers.mask_high = lanes.low > 64 ? ones(lanes.low - 64) : 0;
  } else if (lanes.form != Lanes::kFromRegister) {
    registers.mask_low = lanes.low, registers.mask_high = lanes.high;
  }
  return {registers.mask_counts, registers.mask_low, registers.mask_high};
}

void StartVector(Core& core, std::initializer_list<Ref> operands) {
  core.Start(PIPE_V);
  for (const Ref& operand : operands) RequireMemory("an operand", operand, Memory::kUb);
}

void RequireType(const Core& core, Type type, std::initializer_list<Type> types) {
  if (IsOneOf(type, types)) return;
  Fail("unsupported", "it takes no %s on the simulated %s", NameOf(type),
       core.atlas_a2 ? "Atlas A2" : "Ascend 950");
}

View TouchAt(Core& core, Ref ref, uint64_t offset, uint64_t bytes, Access::Mode mode,
             uint64_t alignment) {
  if (ref.address % alignment) core.FailLocal(ref, offset + bytes, alignment, mode);
  ref.address += offset;
  return core.Touch(ref, {bytes}, mode, core.origin.slot, 1);
}

void Move(const Core& core, const View& to, uint64_t to_offset, const View& from,
          uint64_t from_offset, uint64_t bytes) {
  if (core.computes) std::memmove(to.data + to_offset, from.data + from_offset, bytes);
  if (core.checks) std::memmove(to.shadow + to_offset, from.shadow + from_offset, bytes);
}

bool IsKnown(const View& view, uint64_t offset, uint64_t bytes) {
  return !view.shadow || !std::memchr(view.shadow + offset, kUnknown, bytes);
}

void SetKnown(const View& view, uint64_t offset, uint64_t bytes, bool known) {
  if (view.shadow) std::memset(view.shadow + offset, known ? kKnown : kUnknown, bytes);
}

double NumberAt(const uint8_t* bytes, Type type) {
  double number = 0;
  WithType(type, [&](auto zero) { number = LoadAs<decltype(zero)>(bytes); });
  return number;
}

void StoreNumber(uint8_t* bytes, Type type, double number) {
  WithType(type, [&](auto zero) {
    using T = decltype(zero);
    StoreAs(bytes, T(std::conditional_t<std::is_integral_v<T>, int64_t, double>(number)));
  });
}

Sweep::Sweep(Core& core, const Lanes& lanes, Type type, int64_t most_repeats)
    : size(SizeOf(type)),
      width(kRepeatBytes / size),
      core_(core),
      lanes_(lanes),
      mask_(ResolveMask(core, lanes)) {
  const int64_t least = core.atlas_a2 ? 0 : 1;
  mask_.counts ? RequireRange("the count", mask_.low, least, core.run.chip.ub_bytes)
               : RequireRange("repeatTime", lanes.repeats, least, most_repeats);
  if (lanes.form == Lanes::kLeading && !mask_.counts) RequireRange("mask", lanes.low, 0, width);
  repeats = mask_.counts ? CeilDiv(mask_.low, width) : lanes.repeats;
  if (mask_.low == 0 && (mask_.high == 0 || width <= 64)) repeats = 0;
  for (int i = 0; i < 3; ++i) {
    RequireRange("a block stride", lanes.block_stride[i], 0, 65535);
    RequireStride(repeats, "a repeat stride", lanes.repeat_stride[i], 0, 65535);
  }
}

void Sweep::Transfer(Ref ref, int operand, uint64_t repeat, const View& held,
                     Access::Mode mode) const {
  const uint64_t block_stride = lanes_.block_stride[operand] * kBlockBytes;
  const uint64_t start = repeat * lanes_.repeat_stride[operand] * kBlockBytes;
  for (uint64_t lane = 0, end; lane < width; lane = end) {
    end = lane + 1;
    if (!Has(repeat, lane)) continue;
    while (end < width && Has(repeat, end) &&
           (block_stride == kBlockBytes || end * size % kBlockBytes != 0)) {
      ++end;
    }
    const uint64_t byte = lane * size, bytes = (end - lane) * size;
    const View view = TouchAt(
        core_, ref, start + byte / kBlockBytes * block_stride + byte % kBlockBytes, bytes, mode);
    mode == Access::kRead ? Move(core_, held, byte, view, 0, bytes)
                          : Move(core_, view, 0, held, byte, bytes);
  }
}

}  // namespace AscendSim
