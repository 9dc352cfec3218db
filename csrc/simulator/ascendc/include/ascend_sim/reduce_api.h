// Reductions, under their present names and the earlier ones.
#pragma once

#include "vector_api.h"
#include "vector_calls.h"

namespace AscendSim {

template <bool kSetMask, class T, class Mask>
Lanes Reducing(const Mask& mask, int64_t repeats, int64_t dst_repeat, int64_t src_block,
               int64_t src_repeat) {
  Lanes lanes = Masked<kSetMask, T>(mask, repeats);
  lanes.repeat_stride[0] = dst_repeat;
  lanes.block_stride[1] = src_block, lanes.repeat_stride[1] = src_repeat;
  return lanes;
}

}  // namespace AscendSim

namespace AscendC {

#define ASCEND_SIM_LIST(...) __VA_ARGS__
#define ASCEND_SIM_REDUCE(Name, kind, group, TYPES, Source, MASK_AND_REPEATS)                    \
  template <ASCEND_SIM_LIST TYPES, bool kSetMask = true, class Mask>                             \
  __forceinline__ void Name(const LocalTensor<T>& dst, const LocalTensor<Source>& src,           \
                            ASCEND_SIM_LIST MASK_AND_REPEATS, int32_t dst_repeat,                \
                            int32_t src_block, int32_t src_repeat,                               \
                            ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {                \
    AscendSim::ReduceGroups(                                                                     \
        #Name, kind, AscendSim::Group::group, dst.At(), src.At(),                                \
        AscendSim::Reducing<kSetMask, Source>(mask, repeats, dst_repeat, src_block, src_repeat), \
        order);                                                                                  \
  }
#define ASCEND_SIM_BY_KIND(Name, group)                                          \
  ASCEND_SIM_REDUCE(Name, kKind, group, (ReduceType kKind, class T, class U), U, \
                    (const Mask& mask, int32_t repeats))
#define ASCEND_SIM_WHOLE(Name, kind)                               \
  ASCEND_SIM_REDUCE(Name, ReduceType::kind, kRepeat, (class T), T, \
                    (const Mask& mask, int32_t repeats))
#define ASCEND_SIM_PARTS(Name, kind, group)                      \
  ASCEND_SIM_REDUCE(Name, ReduceType::kind, group, (class T), T, \
                    (int32_t repeats, const Mask& mask))

ASCEND_SIM_BY_KIND(ReduceRepeat, kRepeat)
ASCEND_SIM_BY_KIND(ReduceDataBlock, kBlock)
ASCEND_SIM_BY_KIND(ReducePairElem, kPair)
ASCEND_SIM_WHOLE(WholeReduceSum, SUM)
ASCEND_SIM_WHOLE(WholeReduceMax, MAX)
ASCEND_SIM_WHOLE(WholeReduceMin, MIN)
ASCEND_SIM_PARTS(BlockReduceSum, SUM, kBlock)
ASCEND_SIM_PARTS(BlockReduceMax, MAX, kBlock)
ASCEND_SIM_PARTS(BlockReduceMin, MIN, kBlock)
ASCEND_SIM_PARTS(PairReduceSum, SUM, kPair)

#undef ASCEND_SIM_PARTS
#undef ASCEND_SIM_WHOLE
#undef ASCEND_SIM_BY_KIND
#undef ASCEND_SIM_REDUCE

// INDEX declares the last parameter, which only maxima and minima have.
#define ASCEND_SIM_REDUCE_ALL(Name, kind, INDEX, with_index)                                      \
  template <class T, bool kSetMask = true>                                                        \
  __forceinline__ void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                 \
                            const LocalTensor<T>& scratch, int32_t count ASCEND_SIM_LIST INDEX) { \
    AscendSim::ReduceAll(ReduceType::kind, dst.At(), src.At(), scratch.At(),                      \
                         AscendSim::Counted<kSetMask>(count), with_index);                        \
  }                                                                                               \
  template <class T, class Mask>                                                                  \
  __forceinline__ void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                 \
                            const LocalTensor<T>& scratch, const Mask& mask, int32_t repeats,     \
                            int32_t src_repeat ASCEND_SIM_LIST INDEX) {                           \
    AscendSim::ReduceAll(ReduceType::kind, dst.At(), src.At(), scratch.At(),                      \
                         AscendSim::Reducing<true, T>(mask, repeats, 1, 1, src_repeat),           \
                         with_index);                                                             \
  }
ASCEND_SIM_REDUCE_ALL(ReduceSum, SUM, (), false)
ASCEND_SIM_REDUCE_ALL(ReduceMax, MAX, (, bool with_index = false), with_index)
ASCEND_SIM_REDUCE_ALL(ReduceMin, MIN, (, bool with_index = false), with_index)
#undef ASCEND_SIM_REDUCE_ALL
#undef ASCEND_SIM_LIST

template <class T>
__forceinline__ T GetReduceRepeatSumSpr() {
  return AscendSim::LastSum();
}

template <class T>
__forceinline__ T GetAccVal() {
  return AscendSim::LastSum();
}

}  // namespace AscendC
