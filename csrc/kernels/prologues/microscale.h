// Quantises to MXFP8 on Ascend 950's vector cores, as npu_dynamic_mx_quant does.
#pragma once

#include "kernels/steps/chunk.h"

namespace npu_inductor::gemm {

// So many elements share a scale.
constexpr uint32_t kScaledTogether = 32;

// Turns the bits of each group's largest magnitude into its scale, and leaves those of the scale's
// reciprocal in `bits`. A scale is that exponent less the format's, or all ones if it is not
// finite.
template <class Out>
CATLASS_DEVICE void ToScales(const Local<int32_t>& codes, const Local<int32_t>& bits,
                             uint32_t groups) {
  constexpr int32_t kLargestExponent = kDTypeOf<Out> == DType::kFloat8E4M3 ? 8 : 15;
  constexpr int32_t kMantissaBits = 23, kBias = 127;
  AscendC::ShiftRight(codes, codes, kMantissaBits, groups);
  AscendC::Adds(bits, codes, 1, groups);
  AscendC::ShiftRight(bits, bits, 8, groups);
  AscendC::Muls(bits, bits, kLargestExponent, groups);
  AscendC::Adds(codes, codes, -kLargestExponent, groups);
  AscendC::Maxs(codes, codes, 0, groups);
  AscendC::Add(codes, codes, bits, groups);

  AscendC::Muls(bits, codes, -1, groups);
  AscendC::Adds(bits, bits, 2 * kBias, groups);
  AscendC::ShiftLeft(bits, bits, kMantissaBits, groups);
}

template <class Out>
CATLASS_DEVICE void ToFloat8(const Local<Out>& to, const Local<float>& values, uint32_t count) {
  constexpr float kLargest = kDTypeOf<Out> == DType::kFloat8E4M3 ? 448.0f : 57344.0f;
  AscendC::Mins(values, values, kLargest, count);
  AscendC::Maxs(values, values, -kLargest, count);
  AscendC::Cast(to, values, AscendC::RoundMode::CAST_RINT, count);
}

// By way of `floats` and `halves`.
CATLASS_DEVICE void ToBytes(const Local<uint8_t>& to, const Local<int32_t>& codes,
                            const Local<float>& floats, const Local<half>& halves, uint32_t count) {
  AscendC::Cast(floats, codes, AscendC::RoundMode::CAST_RINT, count);
  AscendC::Cast(halves, floats, AscendC::RoundMode::CAST_RINT, count);
  AscendC::Cast(to, halves, AscendC::RoundMode::CAST_RINT, count);
}

// `values` and `scratch` are overwritten. Each has room for a multiple of 256 floats.
template <class Out>
CATLASS_DEVICE void Microscale(const Local<Out>& to, const Local<uint8_t>& scales,
                               const Local<float>& values, const Local<float>& scratch,
                               uint32_t count) {
  constexpr uint8_t kBlocks = kScaledTogether / kBlockFloats, kRepeat = kBlocks * kBlockFloats;
  const uint32_t groups = count / kScaledTogether;
  const auto repeats = static_cast<uint8_t>(CeilDiv<kBlockFloats>(groups));

  // A repeat takes the same block of eight groups, so each group is folded into one block.
  const uint32_t room = repeats * kLanes;
  const Local<float> folded = scratch, other = scratch[room], largest = scratch[2 * room];
  for (uint32_t block = 0; block < kBlocks; ++block) {
    AscendC::Abs(block ? other : folded, values[block * kBlockFloats], uint64_t{kLanes}, repeats,
                 AscendC::UnaryRepeatParams(1, kBlocks, kBlockFloats, kRepeat));
    if (block) AscendC::Max(folded, folded, other, room);
  }
  AscendC::BlockReduceMax(largest, folded, repeats, static_cast<int32_t>(kLanes), 1, 1,
                          kBlockFloats);

  const Local<int32_t> codes = largest.ReinterpretCast<int32_t>();
  ToScales<Out>(codes, other.ReinterpretCast<int32_t>(), groups);
  AscendC::Brcb(folded, other, repeats, AscendC::BrcbRepeatParams(1, kBlockFloats));
  for (uint32_t first = 0; first < kScaledTogether; first += kBlockFloats) {
    AscendC::Mul(values[first], values[first], folded, uint64_t{kLanes}, repeats,
                 AscendC::BinaryRepeatParams(kBlocks, kBlocks, 1, kRepeat, kRepeat, kBlockFloats));
  }
  ToFloat8(to, values, count);
  ToBytes(scales, codes, other, folded.ReinterpretCast<half>(), groups);
}

}  // namespace npu_inductor::gemm
