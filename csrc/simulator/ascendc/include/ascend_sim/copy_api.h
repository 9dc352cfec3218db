// Copies between global memory, L1, the bias table and the unified buffer.
#pragma once

#include "tensor.h"

namespace AscendSim {

// The fields keep the device's 16 bits, so a length that does not fit wraps as it does there.
inline AscendC::DataCopyExtParams Extended(const AscendC::DataCopyParams& p) {
  return {uint16_t(p.blockCount), uint16_t(p.blockLen), uint16_t(p.srcGap), uint16_t(p.dstGap), 0};
}

}  // namespace AscendSim

namespace AscendC {

#define ASCEND_SIM_DATA_COPY(Dst, Src)                                                  \
  template <class T>                                                                    \
  __forceinline__ void DataCopy(const Dst<T>& dst, const Src<T>& src, uint32_t count) { \
    AscendSim::CopyElements(dst.At(), src.At(), count);                                 \
  }                                                                                     \
  template <class T>                                                                    \
  __forceinline__ void DataCopy(const Dst<T>& dst, const Src<T>& src,                   \
                                const DataCopyParams& params) {                         \
    AscendSim::CopyBlocks(dst.At(), src.At(), params);                                  \
  }
ASCEND_SIM_DATA_COPY(LocalTensor, GlobalTensor)
ASCEND_SIM_DATA_COPY(GlobalTensor, LocalTensor)
ASCEND_SIM_DATA_COPY(LocalTensor, LocalTensor)
#undef ASCEND_SIM_DATA_COPY

// To the bias table, widening on the way.
template <class T, class U, class = std::enable_if_t<!std::is_same_v<T, U>>>
__forceinline__ void DataCopy(const LocalTensor<T>& dst, const LocalTensor<U>& src,
                              const DataCopyParams& params) {
  AscendSim::CopyBlocks(dst.At(), src.At(), params);
}

template <class T>
__forceinline__ void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                              const Nd2NzParams& params) {
  AscendSim::CopyToFractals(dst.At(), src.At(), params, false);
}

constexpr int32_t K_MAX_DIM = 8;

// Along the first axis a slice is `burstLen` blocks, and along the others one element.
struct SliceInfo {
  uint32_t startIndex = 0, endIndex = ONE_BLK_SIZE - 1, stride = 0, burstLen = 1, shapeValue = 0;
};

template <class T>
__forceinline__ void DataCopy(const AscendSim::Tensor<T>& dst, const AscendSim::Tensor<T>& src,
                              const SliceInfo* dst_slices, const SliceInfo* src_slices,
                              uint32_t axes = 1) {
  const uint32_t burst = src_slices[0].burstLen * ONE_BLK_SIZE / sizeof(T);
  // Where slice `number` starts, or -1 after the last.
  auto start_of = [&](const SliceInfo* slices, uint64_t number) -> int64_t {
    uint64_t start = 0, pitch = 1;
    for (uint32_t axis = 0; axis < axes; pitch *= slices[axis++].shapeValue) {
      const SliceInfo& slice = slices[axis];
      const uint64_t step = (axis == 0 ? burst : 1) + slice.stride;
      const uint64_t count =
          step ? (slice.endIndex - slice.startIndex + 1 + slice.stride) / step : 0;
      if (count == 0) return -1;
      start += (slice.startIndex + number % count * step) * pitch;
      number /= count;
    }
    return number == 0 ? start : -1;
  };
  for (uint64_t number = 0;; ++number) {
    const int64_t to = start_of(dst_slices, number), from = start_of(src_slices, number);
    if ((to < 0) != (from < 0)) AscendSim::Refuse("DataCopy between unequal numbers of slices");
    if (to < 0) return;
    AscendSim::CopyElements(dst.At(to), src.At(from), burst);
  }
}

#if __NPU_ARCH__ == 3510
struct Dn2NzParams {
  Field dnNum = 0, nValue = 0, dValue = 0, srcDnMatrixStride = 0, srcDValue = 0;
  Field dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

template <class T, class Params, class = std::enable_if_t<std::is_same_v<Params, Dn2NzParams>>>
__forceinline__ void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                              const Params& params) {
  AscendSim::CopyToFractals(dst.At(), src.At(), __builtin_bit_cast(Nd2NzParams, params), true);
}
#endif

template <class T>
__forceinline__ void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                                 const DataCopyExtParams& params,
                                 const DataCopyPadExtParams<T>& pad) {
  AscendSim::CopyPadded(
      dst.At(), src.At(), params,
      {pad.isPad, pad.leftPadding, pad.rightPadding, AscendSim::RawBits(pad.paddingValue)});
}

template <class T>
__forceinline__ void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                                 const DataCopyExtParams& params) {
  AscendSim::CopyPadded(dst.At(), src.At(), params, {});
}

template <class T>
__forceinline__ void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                                 const DataCopyParams& params, const DataCopyPadParams& pad) {
  AscendSim::CopyPadded(dst.At(), src.At(), AscendSim::Extended(params),
                        {pad.isPad, pad.leftPadding, pad.rightPadding, pad.paddingValue});
}

template <class T>
__forceinline__ void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                                 const DataCopyParams& params) {
  AscendSim::CopyPadded(dst.At(), src.At(), AscendSim::Extended(params), {});
}

template <class T, TPosition = TPosition::MAX>
void SetPadValue(T value) {
  AscendSim::CoreRegisters().pad_is_set = true;
  AscendSim::CoreRegisters().pad_bits = AscendSim::RawBits(value);
}

template <class T>
__forceinline__ void Fill(const LocalTensor<T>& dst, const InitConstValueParams<T>& params) {
  AscendSim::FillBlocks(dst.At(), params.repeatTimes, params.blockNum, params.dstGap,
                        AscendSim::RawBits(params.initValue));
}

template <class T>
__forceinline__ void InitConstValue(const LocalTensor<T>& dst,
                                    const InitConstValueParams<T>& params) {
  Fill(dst, params);
}

template <class T>
void SetAtomicType() {
  AscendSim::CoreRegisters().atomic_type = AscendSim::TypeOf<T>();
}

#define ASCEND_SIM_ATOMIC(Name)                                     \
  template <class T>                                                \
  void SetAtomic##Name() {                                          \
    AscendSim::CoreRegisters().atomic = AscendSim::Atomic::k##Name; \
    SetAtomicType<T>();                                             \
  }
ASCEND_SIM_ATOMIC(Add)
ASCEND_SIM_ATOMIC(Max)
ASCEND_SIM_ATOMIC(Min)
#undef ASCEND_SIM_ATOMIC

inline void SetAtomicNone() { AscendSim::CoreRegisters().atomic = AscendSim::Atomic::kNone; }
inline void DisableDmaAtomic() { SetAtomicNone(); }

}  // namespace AscendC
