#include "vector_math.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "elements.h"

namespace AscendSim {
namespace {

using AscendC::RoundMode;

template <class... Types>
constexpr uint32_t SetOf(Types... types) {
  return (0 | ... | (1u << static_cast<int>(types)));
}

constexpr uint32_t kFloats = SetOf(Type::kF16, Type::kF32), kBrain = SetOf(Type::kBf16);
constexpr uint32_t kBytes = SetOf(Type::kI8, Type::kU8), kShorts = SetOf(Type::kI16, Type::kU16);
constexpr uint32_t kWords = SetOf(Type::kI32, Type::kU32), kIntegers = kBytes | kShorts | kWords;
constexpr uint32_t kSigned = kFloats | SetOf(Type::kI16, Type::kI32);
constexpr uint32_t kWide = kFloats | kBrain | kShorts | kWords, kAll = kWide | kBytes;
constexpr uint32_t kFloat8 = SetOf(Type::kE4M3, Type::kE5M2);

// In the order of VectorOp.
constexpr VectorOpInfo kOps[] = {
    {"Exp", 1, kFloats, kFloats, 2, 4},
    {"Ln", 1, kFloats, kFloats, 2, 4},
    {"Abs", 1, kFloats, kSigned | SetOf(Type::kI8), 1, 1},
    {"Reciprocal", 1, kFloats, kFloats, 1, 1},
    {"Sqrt", 1, kFloats, kFloats, 2, 4},
    {"Rsqrt", 1, kFloats, kFloats, 1, 1},
    {"Relu", 1, kFloats | SetOf(Type::kI32), kFloats | SetOf(Type::kI32), 1, 1},
    {"Silu", 1, kFloats, kFloats, 8, 10},  // Muls, Exp, Adds and Div.
    {"Cast", 1, kAll, kAll, 1, 1},
    {"Copy", 1, kWide, kAll, 1, 1},
    {"Duplicate", 0, kWide, kAll, 1, 1},
    {"Add", 2, kSigned, kAll, 2, 2},
    {"Sub", 2, kSigned, kAll, 2, 2},
    {"Mul", 2, kSigned, kWide, 2, 2},
    {"Div", 2, kFloats, kFloats, 4, 4},
    {"Max", 2, kSigned, kAll, 2, 2},
    {"Min", 2, kSigned, kAll, 2, 2},
    {"MulAddDst", 2, kFloats, kFloats, 6, 6},
    {"Prelu", 2, 0, kFloats, 2, 2},
    {"And", 2, kShorts, kIntegers, 2, 2},
    {"Or", 2, kShorts, kIntegers, 2, 2},
    {"Adds", 1, kSigned, kSigned | kBrain, 1, 1},
    {"Muls", 1, kSigned, kSigned | kBrain, 1, 1},
    {"Maxs", 1, kSigned, kSigned | kBrain, 1, 1},
    {"Mins", 1, kSigned, kSigned | kBrain, 1, 1},
    {"LeakyRelu", 1, kFloats, kFloats, 1, 1},
    {"Axpy", 1, kFloats, kFloats, 2, 2},
    {"Divs", 1, 0, kFloats, 4, 4},
    {"Divs", 1, 0, kFloats, 4, 4},
    {"ShiftLeft", 1, kShorts | kWords, kIntegers, 1, 1},
    {"ShiftRight", 1, kShorts | kWords, kIntegers, 1, 1},
    {"Not", 1, kShorts, kIntegers, 1, 1},
    {"AddRelu", 2, kFloats | SetOf(Type::kI16), kFloats | SetOf(Type::kI16), 2, 2},
    {"SubRelu", 2, kFloats | SetOf(Type::kI16), kFloats | SetOf(Type::kI16), 2, 2},
    {"FusedMulAdd", 2, kFloats, kFloats, 6, 6},
    {"MulAddRelu", 2, kFloats, kFloats, 6, 6},
};
static_assert(std::size(kOps) == static_cast<size_t>(VectorOp::kMulAddRelu) + 1);

constexpr uint32_t kNoRounding = SetOf(RoundMode::CAST_NONE);
constexpr uint32_t kRoundings =
    SetOf(RoundMode::CAST_RINT, RoundMode::CAST_FLOOR, RoundMode::CAST_CEIL, RoundMode::CAST_ROUND,
          RoundMode::CAST_TRUNC);

struct Conversion {
  uint32_t from, to, atlas_a2_modes, ascend950_modes;
};

constexpr Conversion kConversions[] = {
    {kBytes, SetOf(Type::kF16), kNoRounding, kNoRounding},
    {SetOf(Type::kI16, Type::kF16, Type::kBf16), SetOf(Type::kF32), kNoRounding, kNoRounding},
    {SetOf(Type::kI16), SetOf(Type::kF16), kRoundings | kNoRounding, kRoundings},
    {SetOf(Type::kF16), kBytes, kRoundings | kNoRounding, kRoundings},
    {kFloats, SetOf(Type::kI16, Type::kI32), kRoundings, kRoundings},
    {kBrain, SetOf(Type::kI32), kRoundings, kRoundings},
    {SetOf(Type::kI32), SetOf(Type::kF32), kRoundings | kNoRounding, kRoundings},
    {SetOf(Type::kB64), SetOf(Type::kF32), kRoundings, kRoundings},
    {SetOf(Type::kF32), SetOf(Type::kF16), kRoundings | kNoRounding, kRoundings | kNoRounding},
    {SetOf(Type::kF32), SetOf(Type::kF32, Type::kBf16), kRoundings, kRoundings},
    {SetOf(Type::kF16), kBrain, 0, kRoundings},
    {kBrain, SetOf(Type::kF16), 0, kRoundings},
    {SetOf(Type::kF32), kFloat8, 0, SetOf(RoundMode::CAST_RINT)},
};

constexpr uint64_t kChunk = 256;

// Atlas A2's Reciprocal and Rsqrt are estimates, off by up to 0.2% in the reference's examples.
float Estimate(float exact, bool coarse) {
  return coarse && exact == exact ? FloatOf((BitsOf(exact) + 0x4000) & ~0x7fffu) : exact;
}

double RoundToInteger(double value, RoundMode mode) {
  if (mode == RoundMode::CAST_FLOOR) return std::floor(value);
  if (mode == RoundMode::CAST_CEIL) return std::ceil(value);
  if (mode == RoundMode::CAST_ROUND) return std::round(value);
  return mode == RoundMode::CAST_TRUNC ? std::trunc(value) : std::nearbyint(value);
}

// Rounds to a value that `to` holds. A cast from float to float rounds to a whole number.
double RoundFor(double value, Type to, Type from, RoundMode mode) {
  if (SetOf(to) & kIntegers) {
    const int bits = 8 * SizeOf(to) - (to != Type::kU8);
    const double least = to == Type::kU8 ? 0 : -std::ldexp(1, bits);
    return std::isnan(value)
               ? 0
               : std::clamp(RoundToInteger(value, mode), least, std::ldexp(1, bits) - 1);
  }
  if (to == from) return RoundToInteger(value, mode);
  if (!std::isfinite(value) || value == 0) return value;
  const int precision = to == Type::kF16 ? 10 : to == Type::kBf16 ? 7 : 23;
  const int last_place = std::max(std::ilogb(value), to == Type::kF16 ? -14 : -126) - precision;
  const double rounded =
      std::ldexp(RoundToInteger(std::ldexp(value, -last_place), mode), last_place);
  const bool inwards = mode == RoundMode::CAST_TRUNC ||
                       mode == (value > 0 ? RoundMode::CAST_FLOOR : RoundMode::CAST_CEIL);
  return inwards && to == Type::kF16 ? std::clamp(rounded, -65504.0, 65504.0) : rounded;
}

// What a value out of range gives depends on a saturation mode, so here it is NaN.
uint8_t Float8Of(float value, Type type) {
  const bool is_e4m3 = type == Type::kE4M3;
  const int places = is_e4m3 ? 3 : 2, least = is_e4m3 ? -6 : -14;
  const float magnitude = std::abs(value);
  if (!(magnitude <= (is_e4m3 ? 448 : 57344))) return 0x7f;
  const int exponent = std::max(std::ilogb(magnitude), least);
  const int steps = std::nearbyint(std::ldexp(magnitude, places - exponent));
  return std::signbit(value) << 7 | (((exponent - least) << places) + steps);
}

template <class Value>
void LoadValues(Value* __restrict to, const uint8_t* __restrict from, Type type, uint64_t count) {
  if (type == Type::kB64) {  // Only a cast takes it.
    for (uint64_t i = 0; i < count; ++i) to[i] = LoadAs<int64_t>(from + 8 * i);
    return;
  }
  WithType(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (std::is_same_v<Value, double> ||
                  std::is_integral_v<Value> == std::is_integral_v<T>) {
      for (uint64_t i = 0; i < count; ++i) to[i] = LoadAs<T>(from + i * sizeof(T));
    }
  });
}

template <class Value>
void StoreValues(uint8_t* __restrict to, const Value* __restrict from, Type type, uint64_t count) {
  WithType(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (std::is_same_v<Value, double> ||
                  std::is_integral_v<Value> == std::is_integral_v<T>) {
      for (uint64_t i = 0; i < count; ++i) StoreAs<T>(to + i * sizeof(T), T(from[i]));
    }
  });
}

// `Value` is float for floats, int64_t for integers, and double for a cast that needs care.
template <class Value>
void ComputeValues(const VectorCall& call, Value* __restrict out, const Value* __restrict first,
                   const Value* __restrict second, uint64_t count) {
  const Value s = call.scalar;
  auto each = [&](auto function) {
    for (uint64_t i = 0; i < count; ++i) out[i] = function(first[i], second[i], out[i]);
  };
#define ASCEND_SIM_CASE(op, result)                                     \
  case VectorOp::op:                                                    \
    return each([&]([[maybe_unused]] Value a, [[maybe_unused]] Value b, \
                    [[maybe_unused]] Value d) -> Value { return result; })
  if constexpr (std::is_same_v<Value, double>) {
    return each([&](Value a, Value, Value) {
      return RoundFor(a, call.types[0], call.types[1], call.rounding);
    });
  } else if constexpr (std::is_integral_v<Value>) {
    switch (call.op) {
      ASCEND_SIM_CASE(kAnd, a & b);
      ASCEND_SIM_CASE(kOr, a | b);
      ASCEND_SIM_CASE(kShiftLeft, uint64_t(a) << (s & 63));
      ASCEND_SIM_CASE(kShiftRight, a >> (s & 63));
      ASCEND_SIM_CASE(kNot, ~a);
      default:
        break;
    }
  } else {
    switch (call.op) {
      ASCEND_SIM_CASE(kCast, a);
      ASCEND_SIM_CASE(kExp, std::exp(a));
      ASCEND_SIM_CASE(kLn, std::log(a));
      ASCEND_SIM_CASE(kReciprocal, Estimate(1 / a, call.atlas_a2));
      ASCEND_SIM_CASE(kSqrt, std::sqrt(a));
      ASCEND_SIM_CASE(kRsqrt, Estimate(1 / std::sqrt(a), call.atlas_a2));
      ASCEND_SIM_CASE(kSilu, a / (1 + std::exp(-a)));
      ASCEND_SIM_CASE(kDiv, a / b);
      ASCEND_SIM_CASE(kDivs, a / s);
      ASCEND_SIM_CASE(kDivideScalar, s / a);
      ASCEND_SIM_CASE(kMulAddDst, a * b + d);
      ASCEND_SIM_CASE(kFusedMulAdd, a * d + b);
      ASCEND_SIM_CASE(kMulAddRelu, Larger<Value>(a * d + b, 0));
      ASCEND_SIM_CASE(kAxpy, a * s + d);
      ASCEND_SIM_CASE(kPrelu, a < 0 ? a * b : a);
      ASCEND_SIM_CASE(kLeakyRelu, a < 0 ? a * s : a);
      default:
        break;
    }
  }
  if constexpr (!std::is_same_v<Value, double>) {
    switch (call.op) {
      ASCEND_SIM_CASE(kAbs, std::abs(a));
      ASCEND_SIM_CASE(kRelu, a < 0 ? 0 : a);
      ASCEND_SIM_CASE(kDuplicate, s);
      ASCEND_SIM_CASE(kAdd, a + b);
      ASCEND_SIM_CASE(kSub, a - b);
      ASCEND_SIM_CASE(kAddRelu, Larger<Value>(a + b, 0));
      ASCEND_SIM_CASE(kSubRelu, Larger<Value>(a - b, 0));
      ASCEND_SIM_CASE(kMul, a * b);
      ASCEND_SIM_CASE(kMax, Larger(a, b));
      ASCEND_SIM_CASE(kMin, Smaller(a, b));
      ASCEND_SIM_CASE(kAdds, a + s);
      ASCEND_SIM_CASE(kMuls, a * s);
      ASCEND_SIM_CASE(kMaxs, Larger(a, s));
      ASCEND_SIM_CASE(kMins, Smaller(a, s));
      default:
        Fail("unsupported", "the simulator has no %s of %s", InfoOf(call.op).name,
             NameOf(call.types[0]));
    }
  }
#undef ASCEND_SIM_CASE
}

template <class Value>
void ApplyAs(const VectorCall& call, uint8_t* const operands[3], uint64_t total) {
  alignas(64) Value values[3][kChunk];
  for (uint64_t done = 0; done < total; done += kChunk) {
    const uint64_t count = std::min(kChunk, total - done);
    auto at = [&](int i) { return operands[i] + done * SizeOf(call.types[i]); };
    for (int i = call.ReadsDestination() ? 0 : 1; i <= InfoOf(call.op).sources; ++i) {
      LoadValues(values[i], at(i), call.types[i], count);
    }
    ComputeValues(call, values[0], values[1], values[2], count);
    StoreValues(at(0), values[0], call.types[0], count);
  }
}

}  // namespace

const VectorOpInfo& InfoOf(VectorOp op) { return kOps[static_cast<int>(op)]; }

void RequireTypes(const VectorCall& call) {
  const bool atlas_a2 = call.atlas_a2;
  const Type to = call.types[0], from = call.types[1];
  const VectorOpInfo& info = InfoOf(call.op);
  const char* const chip = atlas_a2 ? "Atlas A2" : "Ascend 950";
  if (call.op == VectorOp::kCast) {
    for (const Conversion& known : kConversions) {
      const uint32_t modes = atlas_a2 ? known.atlas_a2_modes : known.ascend950_modes;
      if ((known.from & SetOf(from)) && (known.to & SetOf(to)) && (modes & SetOf(call.rounding)))
        return;
    }
    Fail("unsupported", "there is no cast from %s to %s with this rounding on the simulated %s",
         NameOf(from), NameOf(to), chip);
  }
  const bool widens = call.ReadsDestination() && from == Type::kF16 && to == Type::kF32;
  if (!((atlas_a2 ? info.atlas_a2_types : info.ascend950_types) & SetOf(to)) ||
      (info.sources > 0 && from != to && !widens)) {
    Fail("unsupported", "it takes no %s on the simulated %s", NameOf(to), chip);
  }
  if (call.op == VectorOp::kShiftLeft || call.op == VectorOp::kShiftRight)
    RequireRange("the shift", call.scalar, 0, 8 * SizeOf(to));
}

void Apply(const VectorCall& call, uint8_t* const operands[3], uint64_t count) {
  const Type to = call.types[0], from = call.types[1];
  if (call.op == VectorOp::kCopy)
    return void(std::memmove(operands[0], operands[1], count * SizeOf(to)));
  if (SetOf(to) & kFloat8) {
    for (uint64_t i = 0; i < count; ++i)
      operands[0][i] = Float8Of(LoadAs<float>(operands[1] + 4 * i), to);
    return;
  }
  const bool to_nearest =
      call.rounding == RoundMode::CAST_NONE || call.rounding == RoundMode::CAST_RINT;
  if (call.op == VectorOp::kCast && (!to_nearest || to == from || (SetOf(to, from) & kIntegers))) {
    ApplyAs<double>(call, operands, count);
  } else if (SetOf(to) & kIntegers) {
    ApplyAs<int64_t>(call, operands, count);
  } else {
    ApplyAs<float>(call, operands, count);
  }
}

}  // namespace AscendSim
