// Gathers, transposes, broadcasts, sorts and index vectors.
#pragma once

#include "vector_api.h"
#include "vector_calls.h"

namespace AscendC {

template <class T>
__forceinline__ void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                            const LocalTensor<uint32_t>& offsets, uint32_t base, uint32_t count) {
  AscendSim::GatherElements(dst.At(), src.At(), offsets.At(), base,
                            AscendSim::Counted<true>(count));
}

template <class T, class Mask>
__forceinline__ void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                            const LocalTensor<uint32_t>& offsets, uint32_t base, const Mask& mask,
                            int64_t repeats, uint16_t dst_repeat) {
  AscendSim::Lanes lanes = AscendSim::Masked<true, T>(mask, repeats);
  lanes.repeat_stride[0] = dst_repeat;
  AscendSim::GatherElements(dst.At(), src.At(), offsets.At(), base, lanes);
}

template <class T>
__forceinline__ void Gatherb(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                             const LocalTensor<uint32_t>& offsets, int64_t repeats,
                             const GatherRepeatParams& params) {
  AscendSim::GatherBlocks(dst.At(), src.At(), offsets.At(), repeats, params);
}

template <class T>
__forceinline__ void CreateVecIndex(const LocalTensor<T>& dst, const T& first, uint32_t count) {
  AscendSim::CountUp(dst.At(), first, AscendSim::Counted<true>(count));
}

template <class T, class Mask>
__forceinline__ void CreateVecIndex(const LocalTensor<T>& dst, const T& first, const Mask& mask,
                                    int64_t repeats, uint16_t dst_block, uint8_t dst_repeat) {
  AscendSim::CountUp(dst.At(), first,
                     AscendSim::Strided(AscendSim::Masked<true, T>(mask, repeats),
                                        UnaryRepeatParams(dst_block, 1, dst_repeat, 8)));
}

template <class T>
__forceinline__ void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src) {
  AscendSim::TransposeMatrices(dst.At(), src.At(), {}, {});
}

template <class T>
__forceinline__ void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                               const LocalTensor<uint8_t>& scratch,
                               const TransposeParamsExt& params) {
  AscendSim::TransposeMatrices(dst.At(), src.At(), scratch.At(), params);
}

template <class T>
__forceinline__ void TransDataTo5HD(const uint64_t* dst, const uint64_t* src,
                                    const TransDataTo5HDParams& params) {
  AscendSim::TransposeBlocks(dst, src, AscendSim::TypeOf<T>(), params);
}

template <class T>
__forceinline__ void TransDataTo5HD(const LocalTensor<T> (&dst)[16],
                                    const LocalTensor<T> (&src)[16],
                                    const TransDataTo5HDParams& params) {
  uint64_t to[16], from[16];
  for (int i = 0; i < 16; ++i) to[i] = dst[i].GetPhyAddr(), from[i] = src[i].GetPhyAddr();
  TransDataTo5HD<T>(to, from, params);
}

#define ASCEND_SIM_BROADCAST(Name)                                                              \
  template <class T, int32_t kAxes, int32_t kAxis, bool kReuseSource = false, class... Scratch> \
  __forceinline__ void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,               \
                            const uint32_t* dst_shape, const uint32_t* src_shape,               \
                            const Scratch&...) {                                                \
    static_assert(kAxes == 1 || kAxes == 2, "Broadcast takes one axis or two");                 \
    AscendSim::Spread(dst.At(), src.At(), kAxes == 2 ? dst_shape[0] : 1, dst_shape[kAxes - 1],  \
                      kAxes == 2 ? src_shape[0] : 1, src_shape[kAxes - 1]);                     \
  }
ASCEND_SIM_BROADCAST(Broadcast)
ASCEND_SIM_BROADCAST(BroadCast)
#undef ASCEND_SIM_BROADCAST

template <class T>
__forceinline__ void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& scores,
                            const LocalTensor<uint32_t>& indices, int32_t repeats) {
  AscendSim::SortRuns(dst.At(), scores.At(), indices.At(), repeats);
}

template <class T>
struct MrgSortSrcList {
  MrgSortSrcList() {}
  MrgSortSrcList(const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c,
                 const LocalTensor<T>& d)
      : src1(a), src2(b), src3(c), src4(d) {}
  LocalTensor<T> src1, src2, src3, src4;
};

template <class T>
__forceinline__ void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& lists,
                             const MrgSort4Info& params) {
  const AscendSim::Ref runs[] = {lists.src1.At(), lists.src2.At(), lists.src3.At(),
                                 lists.src4.At()};
  AscendSim::MergeRuns(dst.At(), runs, params);
}

}  // namespace AscendC
