// Vector instructions, each in its three forms: a count, a leading mask and a bit mask.
#pragma once

#include "tensor.h"

namespace AscendSim {

template <bool kSetMask>
Lanes Counted(int64_t count) {
  return {kSetMask ? Lanes::kCount : Lanes::kFromRegister, static_cast<uint64_t>(count)};
}

template <bool kSetMask, class T, class Mask>
Lanes Masked(const Mask& mask, int64_t repeats) {
  if constexpr (!kSetMask) {
    return {Lanes::kFromRegister, 0, 0, repeats};
  } else if constexpr (std::is_integral_v<Mask>) {
    return {Lanes::kLeading, static_cast<uint64_t>(mask), 0, repeats};
  } else {
    return {Lanes::kBits, mask[0], sizeof(T) <= 2 ? mask[1] : 0, repeats};
  }
}

inline Lanes Strided(Lanes lanes, const AscendC::UnaryRepeatParams& p) {
  return {lanes.form,
          lanes.low,
          lanes.high,
          lanes.repeats,
          {p.dstBlkStride, p.srcBlkStride, 1},
          {p.dstRepStride, p.srcRepStride, 8}};
}

inline Lanes Strided(Lanes lanes, const AscendC::BinaryRepeatParams& p) {
  return {lanes.form,
          lanes.low,
          lanes.high,
          lanes.repeats,
          {p.dstBlkStride, p.src0BlkStride, p.src1BlkStride},
          {p.dstRepStride, p.src0RepStride, p.src1RepStride}};
}

}  // namespace AscendSim

namespace AscendC {

#define ASCEND_SIM_LIST(...) __VA_ARGS__
// SOURCES declares the parameters after `dst`, and OPERANDS passes them to Compute.
#define ASCEND_SIM_VECTOR(Name, Params, SOURCES, OPERANDS)                                        \
  template <class T, bool kSetMask = true>                                                        \
  __forceinline__ void Name(const LocalTensor<T>& dst, ASCEND_SIM_LIST SOURCES, int32_t count) {  \
    AscendSim::Compute(AscendSim::VectorOp::k##Name, dst.At(), ASCEND_SIM_LIST OPERANDS,          \
                       AscendSim::Counted<kSetMask>(count));                                      \
  }                                                                                               \
  template <class T, bool kSetMask = true, class Mask>                                            \
  __forceinline__ void Name(const LocalTensor<T>& dst, ASCEND_SIM_LIST SOURCES, const Mask& mask, \
                            int64_t repeats, const Params& strides) {                             \
    AscendSim::Compute(                                                                           \
        AscendSim::VectorOp::k##Name, dst.At(), ASCEND_SIM_LIST OPERANDS,                         \
        AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats), strides));              \
  }
#define ASCEND_SIM_UNARY(Name) \
  ASCEND_SIM_VECTOR(Name, UnaryRepeatParams, (const LocalTensor<T>& src), (src.At(), {}, 0))
#define ASCEND_SIM_BINARY(Name)                                               \
  ASCEND_SIM_VECTOR(Name, BinaryRepeatParams,                                 \
                    (const LocalTensor<T>& src0, const LocalTensor<T>& src1), \
                    (src0.At(), src1.At(), 0))
#define ASCEND_SIM_WITH_SCALAR(Name)                                                       \
  ASCEND_SIM_VECTOR(Name, UnaryRepeatParams, (const LocalTensor<T>& src, const T& scalar), \
                    (src.At(), {}, scalar))

ASCEND_SIM_UNARY(Exp)
ASCEND_SIM_UNARY(Ln)
ASCEND_SIM_UNARY(Abs)
ASCEND_SIM_UNARY(Reciprocal)
ASCEND_SIM_UNARY(Sqrt)
ASCEND_SIM_UNARY(Rsqrt)
ASCEND_SIM_UNARY(Relu)
ASCEND_SIM_UNARY(Not)
ASCEND_SIM_BINARY(Add)
ASCEND_SIM_BINARY(Sub)
ASCEND_SIM_BINARY(Mul)
ASCEND_SIM_BINARY(Div)
ASCEND_SIM_BINARY(Max)
ASCEND_SIM_BINARY(Min)
ASCEND_SIM_BINARY(And)
ASCEND_SIM_BINARY(Or)
ASCEND_SIM_BINARY(AddRelu)
ASCEND_SIM_BINARY(SubRelu)
ASCEND_SIM_BINARY(FusedMulAdd)
ASCEND_SIM_BINARY(MulAddRelu)
ASCEND_SIM_WITH_SCALAR(ShiftLeft)
ASCEND_SIM_WITH_SCALAR(ShiftRight)
ASCEND_SIM_WITH_SCALAR(Adds)
ASCEND_SIM_WITH_SCALAR(Muls)
ASCEND_SIM_WITH_SCALAR(Maxs)
ASCEND_SIM_WITH_SCALAR(Mins)
ASCEND_SIM_WITH_SCALAR(LeakyRelu)

#if __NPU_ARCH__ == 3510
ASCEND_SIM_BINARY(Prelu)
ASCEND_SIM_WITH_SCALAR(Divs)

template <class T>
__forceinline__ void Divs(const LocalTensor<T>& dst, const T& scalar, const LocalTensor<T>& src,
                          int32_t count) {
  AscendSim::Compute(AscendSim::VectorOp::kDivideScalar, dst.At(), src.At(), {}, scalar,
                     AscendSim::Counted<true>(count));
}
#endif

#undef ASCEND_SIM_WITH_SCALAR
#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_UNARY
#undef ASCEND_SIM_VECTOR
#undef ASCEND_SIM_LIST

template <class T, bool kReuseSource = false>
__forceinline__ void Silu(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count) {
  AscendSim::Compute(AscendSim::VectorOp::kSilu, dst.At(), src.At(), {}, 0,
                     AscendSim::Counted<true>(count));
}

template <class T, class U>
__forceinline__ void Axpy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const U& scalar,
                          int32_t count) {
  AscendSim::Compute(AscendSim::VectorOp::kAxpy, dst.At(), src.At(), {}, scalar,
                     AscendSim::Counted<true>(count));
}

template <class T, class U>
__forceinline__ void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0,
                               const LocalTensor<U>& src1, int32_t count) {
  AscendSim::Compute(AscendSim::VectorOp::kMulAddDst, dst.At(), src0.At(), src1.At(), 0,
                     AscendSim::Counted<true>(count));
}

template <class T, class U, bool kSetMask = true, class Mask>
__forceinline__ void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0,
                               const LocalTensor<U>& src1, const Mask& mask, int64_t repeats,
                               const BinaryRepeatParams& strides) {
  AscendSim::Compute(AscendSim::VectorOp::kMulAddDst, dst.At(), src0.At(), src1.At(), 0,
                     AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats), strides));
}

template <class T, class U>
__forceinline__ void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode,
                          uint32_t count) {
  static_assert(sizeof(U) < 8 || std::is_same_v<U, int64_t>,
                "Of 64-bit types, only int64_t is cast");
  AscendSim::Compute(AscendSim::VectorOp::kCast, dst.At(), src.At(), {}, 0,
                     AscendSim::Counted<true>(count), mode);
}

template <class T, class U, bool kSetMask = true, class Mask>
__forceinline__ void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode,
                          const Mask& mask, int64_t repeats, const UnaryRepeatParams& strides) {
  static_assert(sizeof(U) < 8 || std::is_same_v<U, int64_t>,
                "Of 64-bit types, only int64_t is cast");
  using Wider = std::conditional_t<(sizeof(T) > sizeof(U)), T, U>;
  AscendSim::Compute(AscendSim::VectorOp::kCast, dst.At(), src.At(), {}, 0,
                     AscendSim::Strided(AscendSim::Masked<kSetMask, Wider>(mask, repeats), strides),
                     mode);
}

template <class T, bool kSetMask = true, class Mask>
__forceinline__ void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const Mask& mask,
                          int64_t repeats, const CopyRepeatParams& params) {
  AscendSim::Compute(AscendSim::VectorOp::kCopy, dst.At(), src.At(), {}, 0,
                     AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats),
                                        __builtin_bit_cast(UnaryRepeatParams, params)));
}

template <class T>
__forceinline__ void Duplicate(const LocalTensor<T>& dst, const T& scalar, int32_t count) {
  AscendSim::Compute(AscendSim::VectorOp::kDuplicate, dst.At(), {}, {}, scalar,
                     AscendSim::Counted<true>(count));
}

template <class T, bool kSetMask = true, class Mask>
__forceinline__ void Duplicate(const LocalTensor<T>& dst, const T& scalar, const Mask& mask,
                               int64_t repeats, uint16_t block_stride, uint8_t repeat_stride) {
  AscendSim::Compute(AscendSim::VectorOp::kDuplicate, dst.At(), {}, {}, scalar,
                     AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats),
                                        UnaryRepeatParams(block_stride, 1, repeat_stride, 8)));
}

template <class T>
__forceinline__ void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, int64_t repeats,
                          const BrcbRepeatParams& params) {
  AscendSim::Broadcast(dst.At(), src.At(), repeats, params);
}

inline void SetMaskCount() { AscendSim::CoreRegisters().mask_counts = true; }
inline void SetMaskNorm() { AscendSim::CoreRegisters().mask_counts = false; }

template <class T, MaskMode = MaskMode::NORMAL>
void SetVectorMask(uint64_t high, uint64_t low) {
  AscendSim::CoreRegisters().mask_high = high;
  AscendSim::CoreRegisters().mask_low = low;
}

template <class T, MaskMode kMode = MaskMode::NORMAL>
void SetVectorMask(int32_t length) {
  auto ones = [](int32_t count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << max(count, 0)) - 1;
  };
  if (kMode == MaskMode::COUNTER) return SetVectorMask<T>(0, length);
  SetVectorMask<T>(ones(length - 64), ones(length));
}

inline void ResetMask() { SetVectorMask<half>(128); }

inline void InitSocState() {
  AscendSim::CoreRegisters().atomic = AscendSim::Atomic::kNone;
  SetMaskNorm();
  ResetMask();
}

}  // namespace AscendC
