// Quantises to MXFP8 on Ascend 950's vector cores, as npu_dynamic_mx_quant does.
#pragma once

#include "kernels/steps/chunk.h"

namespace npu_inductor::gemm {

// So many elements share a scale.
constexpr uint32_t kScaledTogether = 32;

// `values` and `scratch` are overwritten. Each has room for a multiple of 256 floats.
template <class Out>
CATLASS_DEVICE void Microscale(const Local<Out>& to, const Local<uint8_t>& scales,
                               const Local<float>& values, const Local<float>& scratch,
                               uint32_t count) {
  using Mode = AscendC::RoundMode;
  constexpr bool kIsE4M3 = kDTypeOf<Out> == DType::kFloat8E4M3;
  constexpr int32_t kLargestExponent = kIsE4M3 ? 8 : 15, kMantissaBits = 23, kBias = 127;
  constexpr float kLargest = kIsE4M3 ? 448.0f : 57344.0f;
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

  // A scale is the largest's exponent less the format's, or all ones if that is not finite.
  const Local<int32_t> codes = largest.ReinterpretCast<int32_t>();
  const Local<int32_t> bits = other.ReinterpretCast<int32_t>();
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
  AscendC::Brcb(folded, other, repeats, AscendC::BrcbRepeatParams(1, kBlockFloats));
  for (uint32_t first = 0; first < kScaledTogether; first += kBlockFloats) {
    AscendC::Mul(values[first], values[first], folded, uint64_t{kLanes}, repeats,
                 AscendC::BinaryRepeatParams(kBlocks, kBlocks, 1, kRepeat, kRepeat, kBlockFloats));
  }
  AscendC::Mins(values, values, kLargest, count);
  AscendC::Maxs(values, values, -kLargest, count);
  AscendC::Cast(to, values, Mode::CAST_RINT, count);

  AscendC::Cast(other, codes, Mode::CAST_RINT, groups);
  AscendC::Cast(folded.ReinterpretCast<half>(), other, Mode::CAST_RINT, groups);
  AscendC::Cast(scales, folded.ReinterpretCast<half>(), Mode::CAST_RINT, groups);
}

}  // namespace npu_inductor::gemm
