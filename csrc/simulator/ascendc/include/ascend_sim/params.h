// Ascend C's enumerations and parameter structures.
//
// On the device most fields are 8 or 16 bits wide and wrap silently. Here they keep the value that
// was assigned, so that the simulator can report one that does not fit. Constructors take the
// device's types, so that a narrowing which its compiler rejects is rejected here too.
#pragma once

#include <cstdint>

enum pipe_t : uint8_t {
  PIPE_S,
  PIPE_V,
  PIPE_M,
  PIPE_MTE1,
  PIPE_MTE2,
  PIPE_MTE3,
  PIPE_FIX,
  PIPE_ALL
};

// clang-format off
enum QuantMode_t {
  NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, QF322B8_PRE, VQF322B8_PRE, REQ8, VREQ8,
  QF322FP8_PRE, VQF322FP8_PRE, QF322HIF8_PRE, VQF322HIF8_PRE, QF322HIF8_PRE_HYBRID,
  VQF322HIF8_PRE_HYBRID, QS322BF16_PRE, VQS322BF16_PRE, QF322F16_PRE, VQF322F16_PRE,
  QF322BF16_PRE, VQF322BF16_PRE, QF322F32_PRE, VQF322F32_PRE,
};

namespace AscendC {

enum class RoundMode : uint8_t {
  CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD, CAST_HYBRID, UNKNOWN,
};
// clang-format on
enum class CO2Layout : uint8_t { NZ, ROW_MAJOR, COLUMN_MAJOR };
enum class FmatrixMode : uint8_t { FMATRIX_LEFT, FMATRIX_RIGHT };
enum class HF32Mode : uint8_t { DISABLE, ENABLE };
enum class HF32TransMode : uint8_t { NEAREST_EVEN, NEAREST_ZERO };
enum class MaskMode : uint8_t { NORMAL, COUNTER };

using Field = int64_t;

// A field that Ascend 950 widened.
#if __NPU_ARCH__ == 2201
template <class AtlasA2, class Ascend950>
using Widened = AtlasA2;
#else
template <class AtlasA2, class Ascend950>
using Widened = Ascend950;
#endif

struct DataCopyParams {
  DataCopyParams() {}
  DataCopyParams(uint16_t count, uint16_t length, uint16_t src_gap, uint16_t dst_gap)
      : blockCount(count), blockLen(length), srcGap(src_gap), dstGap(dst_gap) {}
  Field blockCount = 1, blockLen = 0;
  union {
    Field srcGap = 0, srcStride;
  };
  union {
    Field dstGap = 0, dstStride;
  };
};

struct DataCopyExtParams {
  using Gap = Widened<uint32_t, int64_t>;
  DataCopyExtParams() {}
  DataCopyExtParams(uint16_t count, uint32_t bytes, Gap src_gap, Gap dst_gap, uint32_t)
      : blockCount(count), blockLen(bytes), srcStride(src_gap), dstStride(dst_gap) {}
  Field blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
};

template <class T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() {}
  DataCopyPadExtParams(bool pad, uint8_t left, uint8_t right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
  bool isPad = false;
  Field leftPadding = 0, rightPadding = 0;
  T paddingValue{};
};

struct DataCopyPadParams {
  DataCopyPadParams() {}
  DataCopyPadParams(bool pad, uint8_t left, uint8_t right, uint64_t value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
  bool isPad = false;
  Field leftPadding = 0, rightPadding = 0;
  uint64_t paddingValue = 0;
};

struct Nd2NzParams {
  using Size = Widened<uint16_t, uint32_t>;
  using Stride = Widened<uint16_t, uint64_t>;
  Nd2NzParams() {}
  Nd2NzParams(uint16_t count, uint16_t n, Size d, Stride src_matrix, Stride src_row,
              uint16_t dst_c0, uint16_t dst_row, Size dst_matrix)
      : ndNum(count),
        nValue(n),
        dValue(d),
        srcNdMatrixStride(src_matrix),
        srcDValue(src_row),
        dstNzC0Stride(dst_c0),
        dstNzNStride(dst_row),
        dstNzMatrixStride(dst_matrix) {}
  Field ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  Field dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

template <class T>
struct InitConstValueParams {
  InitConstValueParams() {}
  InitConstValueParams(uint16_t repeats, uint16_t blocks, uint16_t gap, T value)
      : repeatTimes(repeats), blockNum(blocks), dstGap(gap), initValue(value) {}
  Field repeatTimes = 0, blockNum = 0, dstGap = 0;
  T initValue{};
};

struct LoadData2DParams {
  LoadData2DParams() {}
  LoadData2DParams(uint16_t start, uint8_t repeats, uint16_t src_stride, uint8_t, uint16_t dst_gap,
                   bool transpose, uint8_t backwards)
      : startIndex(start),
        repeatTimes(repeats),
        srcStride(src_stride),
        dstGap(dst_gap),
        ifTranspose(transpose),
        addrMode(backwards) {}
  Field startIndex = 0, repeatTimes = 0, srcStride = 0, dstGap = 0;
  bool ifTranspose = false;
  uint8_t addrMode = 0, sid = 0;
};
using LoadData2dParams = LoadData2DParams;

struct LoadData2DParamsV2 {
  LoadData2DParamsV2() {}
  LoadData2DParamsV2(uint32_t m_start, uint32_t k_start, uint16_t m, uint16_t k, int32_t src_stride,
                     uint16_t dst_stride, bool transpose, uint8_t)
      : mStartPosition(m_start),
        kStartPosition(k_start),
        mStep(m),
        kStep(k),
        srcStride(src_stride),
        dstStride(dst_stride),
        ifTranspose(transpose) {}
  Field mStartPosition = 0, kStartPosition = 0, mStep = 0, kStep = 0, srcStride = 0, dstStride = 0;
  bool ifTranspose = false;
  uint8_t sid = 0;
};

struct LoadData2dTransposeParams {
  LoadData2dTransposeParams() {}
  LoadData2dTransposeParams(uint16_t start, uint8_t repeats, uint16_t src_stride, uint16_t dst_gap,
                            uint16_t fractal_gap, uint8_t backwards = 0)
      : startIndex(start),
        repeatTimes(repeats),
        srcStride(src_stride),
        dstGap(dst_gap),
        dstFracGap(fractal_gap),
        addrMode(backwards) {}
  Field startIndex = 0, repeatTimes = 0, srcStride = 0, dstGap = 0, dstFracGap = 0;
  uint8_t addrMode = 0;
};

struct IsResetLoad3dConfig {
  bool isSetFMatrix = true, isSetPadding = true;
};
inline constexpr IsResetLoad3dConfig IS_RESER_LOAD3D_DEFAULT_CONFIG;

struct Load3dFields {
  uint8_t padList[4] = {};
  Field l1H = 0, l1W = 0, channelSize = 0, kExtension = 0, mExtension = 0, kStartPt = 0,
        mStartPt = 0;
  Field strideW = 1, strideH = 1, filterW = 1, filterH = 1, dilationFilterW = 1,
        dilationFilterH = 1;
  bool enTranspose = false, enSmallK = false, filterSizeW = false, filterSizeH = false;
  bool fMatrixCtrl = false;
};

template <class T>
struct LoadData3DParamsV2 : Load3dFields {
  LoadData3DParamsV2() {}
  LoadData3DParamsV2(const uint8_t pads[4], uint16_t height, uint16_t width, uint16_t channels,
                     uint16_t k, uint16_t m, uint16_t k_start, uint16_t m_start, uint8_t stride_w,
                     uint8_t stride_h, uint8_t filter_w, uint8_t filter_h, uint8_t dilation_w,
                     uint8_t dilation_h, bool transpose, bool small_k, T pad, bool wide = false,
                     bool tall = false, bool right = false)
      : Load3dFields{{pads[0], pads[1], pads[2], pads[3]},
                     height,
                     width,
                     channels,
                     k,
                     m,
                     k_start,
                     m_start,
                     stride_w,
                     stride_h,
                     filter_w,
                     filter_h,
                     dilation_w,
                     dilation_h,
                     transpose,
                     small_k,
                     wide,
                     tall,
                     right},
        padValue(pad) {}
  T padValue{};
};

struct MmadParams {
  MmadParams() {}
  MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, uint8_t unit_flag, bool from_table,
             bool zero)
      : m(rows),
        n(columns),
        k(depth),
        unitFlag(unit_flag),
        cmatrixSource(from_table),
        cmatrixInitVal(zero) {}
  Field m = 0, n = 0, k = 0, unitFlag = 0;
  bool cmatrixSource = false, cmatrixInitVal = true, kDirectionAlign = false, isBias = false;
#if __NPU_ARCH__ == 2201
  bool absentOnAtlasA2 = false;  // Keeps the layout that the library is built with.
#else
  bool disableGemv = false;
#endif
};

struct FixpipeConfig {
  CO2Layout format;
  bool isToUB = false;
};
inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};
inline constexpr FixpipeConfig CFG_COLUMN_MAJOR{CO2Layout::COLUMN_MAJOR};

struct Nz2NdParams {
  Nz2NdParams() {}
  Nz2NdParams(uint16_t count, uint16_t src_stride, uint32_t dst_stride)
      : ndNum(count), srcNdStride(src_stride), dstNdStride(dst_stride) {}
  Field ndNum = 1, srcNdStride = 0, dstNdStride = 0;
};

struct Nz2DnParams {
  Nz2DnParams() {}
  Nz2DnParams(uint16_t count, uint16_t src_stride, uint32_t dst_stride, uint16_t row_stride)
      : dnNum(count),
        srcNzMatrixStride(src_stride),
        dstDnMatrixStride(dst_stride),
        srcNzC0Stride(row_stride) {}
  Field dnNum = 1, srcNzMatrixStride = 0, dstDnMatrixStride = 0, srcNzC0Stride = 0;
};

// What the three ways of emptying L0C have in common.
struct FixpipeFields {
  FixpipeFields() {}
  FixpipeFields(uint16_t n, uint16_t m, uint16_t src_stride, uint32_t dst_stride)
      : nSize(n), mSize(m), srcStride(src_stride), dstStride(dst_stride) {}
  Field nSize = 0, mSize = 0, srcStride = 0, dstStride = 0, unitFlag = 0;
  QuantMode_t quantPre = NoQuant;
  uint64_t deqScalar = 0;
};

struct FixpipeParamsV220 : FixpipeFields, Nz2NdParams {
  FixpipeParamsV220() {}
  FixpipeParamsV220(uint16_t n, uint16_t m, uint16_t src_stride, uint32_t dst_stride, bool relu)
      : FixpipeFields(n, m, src_stride, dst_stride), reluEn(relu) {}
  FixpipeParamsV220(uint16_t n, uint16_t m, uint16_t src_stride, uint32_t dst_stride, bool relu,
                    QuantMode_t mode, int64_t scale, uint16_t count, uint16_t src_matrix,
                    uint16_t dst_matrix, uint8_t unit_flag, bool split = false)
      : FixpipeFields(n, m, src_stride, dst_stride),
        Nz2NdParams(count, src_matrix, dst_matrix),
        reluEn(relu),
        isChannelSplit(split) {
    quantPre = mode, deqScalar = scale, unitFlag = unit_flag;
  }
  bool reluEn = false, isChannelSplit = false;
};

struct DataCopyCO12DstParams : FixpipeFields {
  DataCopyCO12DstParams() {}
  DataCopyCO12DstParams(uint16_t n, uint16_t m, uint32_t dst_stride, uint16_t src_stride,
                        QuantMode_t mode, uint8_t relu, bool split, bool to_rows)
      : FixpipeFields(n, m, src_stride, dst_stride),
        reluPre(relu),
        channelSplit(split),
        nz2ndEn(to_rows) {
    quantPre = mode;
  }
  Field reluPre = 0, sid = 0;
  bool channelSplit = false, nz2ndEn = false;
};

struct UnaryRepeatParams {
  UnaryRepeatParams() {}
  UnaryRepeatParams(uint16_t dst_block, uint16_t src_block, uint8_t dst_repeat, uint8_t src_repeat)
      : dstBlkStride(dst_block),
        srcBlkStride(src_block),
        dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}
  Field dstBlkStride = 1, srcBlkStride = 1, dstRepStride = 8, srcRepStride = 8;
};

struct BinaryRepeatParams {
  BinaryRepeatParams() {}
  BinaryRepeatParams(uint8_t dst_block, uint8_t src0_block, uint8_t src1_block, uint8_t dst_repeat,
                     uint8_t src0_repeat, uint8_t src1_repeat)
      : dstBlkStride(dst_block),
        src0BlkStride(src0_block),
        src1BlkStride(src1_block),
        dstRepStride(dst_repeat),
        src0RepStride(src0_repeat),
        src1RepStride(src1_repeat) {}
  Field dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  Field dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct CopyRepeatParams {
  CopyRepeatParams() {}
  CopyRepeatParams(uint16_t dst_block, uint16_t src_block, uint16_t dst_repeat, uint16_t src_repeat)
      : dstStride(dst_block),
        srcStride(src_block),
        dstRepeatSize(dst_repeat),
        srcRepeatSize(src_repeat) {}
  Field dstStride = 1, srcStride = 1, dstRepeatSize = 8, srcRepeatSize = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() {}
  BrcbRepeatParams(uint16_t dst_block, uint16_t dst_repeat)
      : dstBlkStride(dst_block), dstRepStride(dst_repeat) {}
  Field dstBlkStride = 1, dstRepStride = 8;
};

}  // namespace AscendC
