// The fixpipe's quantising modes on Atlas A2. One 64-bit word holds a column's settings.
#pragma once

#include <algorithm>
#include <cmath>

#include "elements.h"

namespace AscendSim {

struct Quantising {
  Type sums;
  bool to_bytes, per_column;
};

inline const Quantising* QuantisingOf(QuantMode_t mode) {
  static constexpr Quantising kModes[] = {{Type::kI32, false, false}, {Type::kI32, false, true},
                                          {Type::kF32, true, false},  {Type::kF32, true, true},
                                          {Type::kI32, true, false},  {Type::kI32, true, true}};
  static_assert(VREQ8 - DEQF16 + 1 == std::size(kModes));
  return mode >= DEQF16 && mode <= VREQ8 ? &kModes[mode - DEQF16] : nullptr;
}

inline void Quantise(uint8_t* to, const uint8_t* sum, const Quantising& mode, uint64_t word,
                     bool relu) {
  const float scale = FloatOf(word & 0xffffe000u);  // The hardware keeps ten bits of mantissa.
  const int shift = (word >> 32 & 15) + 1, offset = int16_t(word >> 37 << 7) >> 7;
  const bool shifts = word >> 36 & 1, is_signed = word >> 46 & 1;
  float value = LoadAs<float>(sum);
  if (mode.sums == Type::kI32) {
    const int32_t whole = LoadAs<int32_t>(sum);
    value = shifts ? std::clamp(whole >> shift, -32768, 32767) : whole;
  }
  value = relu && value < 0 ? 0 : value * scale;
  if (!mode.to_bytes) return StoreAs(to, half(value));
  const int rounded = value == value ? std::nearbyint(std::clamp(value, -256.0f, 255.0f)) : 0;
  *to = std::clamp(rounded + offset, is_signed ? -128 : 0, is_signed ? 127 : 255);
}

}  // namespace AscendSim
