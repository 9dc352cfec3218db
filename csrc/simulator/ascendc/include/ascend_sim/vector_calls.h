// What the simulator's library does for reductions, comparisons and rearrangements, with their
// parameters. An operand that an instruction lacks is a Ref in no memory.
#pragma once

#include "library.h"

namespace AscendC {

enum class ReduceType : uint8_t { SUM, MAX, MIN };
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };
enum class TransposeType : uint8_t {
  TRANSPOSE_TYPE_NONE,
  TRANSPOSE_ND2ND_B16,
  TRANSPOSE_NCHW2NHWC,
  TRANSPOSE_NHWC2NCHW
};

constexpr int32_t NCHW_CONV_ADDR_LIST_SIZE = 16, MRG_SORT_ELEMENT_LEN = 4;

struct GatherMaskParams {
  GatherMaskParams() {}
  GatherMaskParams(uint8_t src_block, uint16_t repeats, uint16_t src_repeat, uint8_t bits_repeat)
      : src0BlockStride(src_block),
        repeatTimes(repeats),
        src0RepeatStride(src_repeat),
        src1RepeatStride(bits_repeat) {}
  Field src0BlockStride = 1, repeatTimes = 0, src0RepeatStride = 8, src1RepeatStride = 8;
};

struct GatherRepeatParams {
  GatherRepeatParams() {}
  GatherRepeatParams(uint8_t block, uint8_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}
  Field dstBlkStride = 1, dstRepStride = 8;
};

struct TransposeParamsExt {
  TransposeParamsExt() {}
  TransposeParamsExt(uint16_t n, uint16_t c, uint16_t h, uint16_t w, TransposeType type)
      : nSize(n), cSize(c), hSize(h), wSize(w), transposeType(type) {}
  Field nSize = 0, cSize = 0, hSize = 0, wSize = 0;
  TransposeType transposeType = TransposeType::TRANSPOSE_ND2ND_B16;
};

struct TransDataTo5HDParams {
  TransDataTo5HDParams() {}
  TransDataTo5HDParams(bool dst_high, bool src_high, uint8_t repeats, uint16_t dst_repeat,
                       uint16_t src_repeat)
      : dstHighHalf(dst_high),
        srcHighHalf(src_high),
        repeatTimes(repeats),
        dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}
  bool dstHighHalf = false, srcHighHalf = false;
  Field repeatTimes = 1, dstRepStride = 0, srcRepStride = 0;
};

struct MrgSort4Info {
  MrgSort4Info() {}
  MrgSort4Info(const uint16_t lengths[4], bool stops, uint16_t valid, uint16_t repeats)
      : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
        ifExhaustedSuspension(stops),
        validBit(valid),
        repeatTimes(repeats) {}
  Field elementLengths[4] = {};
  bool ifExhaustedSuspension = false;
  Field validBit = 0, repeatTimes = 1;
};

}  // namespace AscendC

#pragma GCC visibility push(default)
namespace AscendSim {

enum class Group : uint8_t { kPair, kBlock, kRepeat };

// The destination's repeat stride counts one repeat's results.
ASCEND_SIM_CALL void ReduceGroups(const char* name, AscendC::ReduceType, Group, Ref dst, Ref src,
                                  const Lanes&, AscendC::ReduceOrder);
ASCEND_SIM_CALL void ReduceAll(AscendC::ReduceType, Ref dst, Ref src, Ref scratch, const Lanes&,
                               bool with_index);
ASCEND_SIM_CALL double LastSum();

ASCEND_SIM_CALL void CompareToBits(Ref dst, Ref src0, Ref src1, double scalar, AscendC::CMPMODE,
                                   Lanes);
ASCEND_SIM_CALL void CompareToRegister(Ref src0, Ref src1, AscendC::CMPMODE, const Lanes&);
ASCEND_SIM_CALL void StoreCompared(Ref dst);
ASCEND_SIM_CALL void SelectByBits(Ref dst, Ref bits, Ref src0, Ref src1, uint64_t scalar_bits,
                                  AscendC::SELMODE, const Lanes&);
ASCEND_SIM_CALL uint64_t GatherByBits(Ref dst, Ref src, Ref bits, int pattern, bool counts,
                                      uint32_t count, const AscendC::GatherMaskParams&);

ASCEND_SIM_CALL void GatherElements(Ref dst, Ref src, Ref offsets, uint32_t base, const Lanes&);
ASCEND_SIM_CALL void GatherBlocks(Ref dst, Ref src, Ref offsets, int64_t repeats,
                                  const AscendC::GatherRepeatParams&);
ASCEND_SIM_CALL void CountUp(Ref dst, double first, const Lanes&);
ASCEND_SIM_CALL void TransposeMatrices(Ref dst, Ref src, Ref scratch,
                                       const AscendC::TransposeParamsExt&);
ASCEND_SIM_CALL void TransposeBlocks(const uint64_t* dst, const uint64_t* src, Type,
                                     const AscendC::TransDataTo5HDParams&);
ASCEND_SIM_CALL void Spread(Ref dst, Ref src, uint32_t rows, uint32_t columns, uint32_t source_rows,
                            uint32_t source_columns);
ASCEND_SIM_CALL void SortRuns(Ref dst, Ref scores, Ref indices, int64_t repeats);
ASCEND_SIM_CALL void MergeRuns(Ref dst, const Ref* runs, const AscendC::MrgSort4Info&);

}  // namespace AscendSim
#pragma GCC visibility pop
