// Comparisons, and the instructions that their bits steer.
#pragma once

#include "vector_api.h"
#include "vector_calls.h"

namespace AscendC {

template <class T, class U>
__forceinline__ void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0,
                             const LocalTensor<T>& src1, CMPMODE mode, uint32_t count) {
  AscendSim::CompareToBits(dst.At(), src0.At(), src1.At(), 0, mode,
                           AscendSim::Counted<true>(count));
}

template <class T, class U, bool kSetMask = true, class Mask>
__forceinline__ void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0,
                             const LocalTensor<T>& src1, CMPMODE mode, const Mask& mask,
                             int64_t repeats, const BinaryRepeatParams& strides) {
  AscendSim::CompareToBits(
      dst.At(), src0.At(), src1.At(), 0, mode,
      AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats), strides));
}

template <class T, bool kSetMask = true, class Mask>
__forceinline__ void Compare(const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE mode,
                             const Mask& mask, const BinaryRepeatParams& strides) {
  AscendSim::CompareToRegister(
      src0.At(), src1.At(), mode,
      AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, 1), strides));
}

template <class T>
__forceinline__ void GetCmpMask(const LocalTensor<T>& dst) {
  AscendSim::StoreCompared(dst.At());
}

#define ASCEND_SIM_COMPARE_SCALAR(Name)                                                     \
  template <class T, class U>                                                               \
  __forceinline__ void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, T scalar, \
                            CMPMODE mode, uint32_t count) {                                 \
    AscendSim::CompareToBits(dst.At(), src.At(), {}, scalar, mode,                          \
                             AscendSim::Counted<true>(count));                              \
  }                                                                                         \
  template <class T, class U, bool kSetMask = true, class Mask>                             \
  __forceinline__ void Name(const LocalTensor<U>& dst, const LocalTensor<T>& src, T scalar, \
                            CMPMODE mode, const Mask& mask, int64_t repeats,                \
                            const UnaryRepeatParams& strides) {                             \
    AscendSim::CompareToBits(                                                               \
        dst.At(), src.At(), {}, scalar, mode,                                               \
        AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats), strides));        \
  }
ASCEND_SIM_COMPARE_SCALAR(Compares)
ASCEND_SIM_COMPARE_SCALAR(CompareScalar)
#undef ASCEND_SIM_COMPARE_SCALAR

#define ASCEND_SIM_SELECT(Second, ...)                                               \
  template <class T, class U>                                                        \
  __forceinline__ void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, \
                              const LocalTensor<T>& src0, Second src1, SELMODE mode, \
                              uint32_t count) {                                      \
    AscendSim::SelectByBits(dst.At(), bits.At(), src0.At(), __VA_ARGS__, mode,       \
                            AscendSim::Counted<true>(count));                        \
  }                                                                                  \
  template <class T, class U, bool kSetMask = true, class Mask>                      \
  __forceinline__ void Select(const LocalTensor<T>& dst, const LocalTensor<U>& bits, \
                              const LocalTensor<T>& src0, Second src1, SELMODE mode, \
                              const Mask& mask, int64_t repeats,                     \
                              const BinaryRepeatParams& strides) {                   \
    AscendSim::SelectByBits(                                                         \
        dst.At(), bits.At(), src0.At(), __VA_ARGS__, mode,                           \
        AscendSim::Strided(AscendSim::Masked<kSetMask, T>(mask, repeats), strides)); \
  }
ASCEND_SIM_SELECT(const LocalTensor<T>&, src1.At(), 0)
ASCEND_SIM_SELECT(T, {}, AscendSim::RawBits(src1))
#undef ASCEND_SIM_SELECT

template <class T>
__forceinline__ void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                uint8_t pattern, bool counts, uint32_t count,
                                const GatherMaskParams& params, uint64_t& kept) {
  kept = AscendSim::GatherByBits(dst.At(), src.At(), {}, pattern, counts, count, params);
}

template <class T, class U>
__forceinline__ void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                const LocalTensor<U>& bits, bool counts, uint32_t count,
                                const GatherMaskParams& params, uint64_t& kept) {
  kept = AscendSim::GatherByBits(dst.At(), src.At(), bits.At(), 0, counts, count, params);
}

}  // namespace AscendC
