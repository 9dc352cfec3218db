// What all vector instructions share: the mask register, repeats, and their way into UB.
#pragma once

#include "elements.h"
#include "machine.h"

namespace AscendSim {

constexpr uint64_t kRepeatBytes = 256;

// The mask register as one instruction sees it.
struct Mask {
  bool counts;
  uint64_t low, high;

  bool Has(uint64_t lane) const { return (lane < 64 ? low >> lane : high >> (lane - 64)) & 1; }
};

Mask ResolveMask(Core& core, const Lanes& lanes);
void ChargeVector(Core& core, float cycles);

// The next repeat that must be looked at. Addresses grow from repeat to repeat, so where only their
// bounds matter, the last two stand for all. In counter mode the very last may be short.
inline uint64_t NextRepeat(const Core& core, uint64_t repeat, uint64_t repeats) {
  const bool needs_each = core.computes || core.checks || core.inserts_sync;
  return needs_each || repeat + 2 >= repeats ? repeat + 1 : repeats - 2;
}

// Starts an instruction on the vector pipe whose operands are all in UB.
void StartVector(Core& core, std::initializer_list<Ref> operands);
void RequireType(const Core& core, Type type, std::initializer_list<Type> types);

// Bytes at an offset in a tensor. It is the tensor that must be aligned.
View TouchAt(Core& core, Ref ref, uint64_t offset, uint64_t bytes, Access::Mode mode,
             uint64_t alignment = kBlockBytes);
void Move(const Core& core, const View& to, uint64_t to_offset, const View& from,
          uint64_t from_offset, uint64_t bytes);
bool IsKnown(const View& view, uint64_t offset, uint64_t bytes);
void SetKnown(const View& view, uint64_t offset, uint64_t bytes, bool known);

double NumberAt(const uint8_t* bytes, Type type);
void StoreNumber(uint8_t* bytes, Type type, double number);

// Bytes set aside, so that an instruction can work in place.
class Held {
 public:
  explicit Held(uint64_t bytes) : bytes_(2 * bytes) {}
  Held(const Core& core, const View& from, uint64_t bytes) : Held(bytes) {
    Move(core, view(core), 0, from, 0, bytes);
  }
  View view(const Core& core) {
    return {bytes_.data(), core.checks ? bytes_.data() + bytes_.size() / 2 : nullptr};
  }

 private:
  std::vector<uint8_t> bytes_;
};

// The repeats of an instruction whose operands' elements all have one size.
class Sweep {
 public:
  Sweep(Core& core, const Lanes& lanes, Type type, int64_t most_repeats = 255);

  bool Has(uint64_t repeat, uint64_t lane) const {
    return mask_.counts ? repeat * width + lane < mask_.low : mask_.Has(lane);
  }
  // Copies one repeat's chosen elements between operand number `operand` and 256 bytes.
  void Transfer(Ref ref, int operand, uint64_t repeat, const View& held, Access::Mode mode) const;

  const uint64_t size, width;
  uint64_t repeats;

 private:
  Core& core_;
  const Lanes& lanes_;
  const Mask mask_;
};

}  // namespace AscendSim
