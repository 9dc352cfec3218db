// The cube's instructions: loads into L0, Mmad and the fixpipe.
#pragma once

#include "tensor.h"

namespace AscendC {

template <class T>
__forceinline__ void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                              const LoadData2DParams& params) {
  AscendSim::Load2d(dst.At(), src.At(), params);
}

template <class T>
__forceinline__ void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                              const LoadData2DParamsV2& params) {
  AscendSim::Load2dV2(dst.At(), src.At(), params);
}

template <class T>
__forceinline__ void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                           const LoadData2dTransposeParams& params) {
  AscendSim::LoadTransposed(dst.At(), src.At(), params);
}

inline void SetFmatrix(uint16_t height, uint16_t width, const uint8_t pads[4], FmatrixMode side) {
  AscendSim::CoreRegisters().feature_map[static_cast<int>(side)] = {
      height, width, (pads[0] | pads[1] | pads[2] | pads[3]) != 0};
}

template <class T, const IsResetLoad3dConfig& kConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG>
__forceinline__ void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                              const LoadData3DParamsV2<T>& params) {
  if (kConfig.isSetFMatrix)
    SetFmatrix(params.l1H, params.l1W, params.padList, FmatrixMode::FMATRIX_LEFT);
  AscendSim::Load3d(dst.At(), src.At(), params);
}

template <class C, class A, class B>
__forceinline__ void Mmad(const LocalTensor<C>& c, const LocalTensor<A>& a, const LocalTensor<B>& b,
                          const MmadParams& params) {
  AscendSim::Multiply(c.At(), a.At(), b.At(), nullptr, params);
}

template <class C, class A, class B, class Bias>
__forceinline__ void Mmad(const LocalTensor<C>& c, const LocalTensor<A>& a, const LocalTensor<B>& b,
                          const LocalTensor<Bias>& bias, const MmadParams& params) {
  const AscendSim::Ref table = bias.At();
  AscendSim::Multiply(c.At(), a.At(), b.At(), &table, params);
}

inline void SetHF32Mode(bool on) { AscendSim::CoreRegisters().hf32 = on; }
inline void SetHF32Mode(HF32Mode mode) { SetHF32Mode(mode == HF32Mode::ENABLE); }
inline void SetHF32TransMode(bool to_zero) {
  AscendSim::CoreRegisters().hf32_ties_to_zero = to_zero;
}
inline void SetHF32TransMode(HF32TransMode mode) {
  SetHF32TransMode(mode == HF32TransMode::NEAREST_ZERO);
}

// The order in which Mmad visits fractals changes no result, and the clock does not model it.
inline void SetMMRowMajor() {}
inline void SetMMColumnMajor() {}
inline void SetMMLayoutTransform(bool) {}

inline void SetFixpipeNz2ndFlag(uint16_t count, uint16_t src_stride,
                                Widened<uint16_t, uint32_t> dst_stride) {
  AscendSim::CoreRegisters().nz2nd = {count, src_stride, dst_stride};
}

template <class T, class U>
__forceinline__ void DataCopy(const AscendSim::Tensor<T>& dst, const LocalTensor<U>& src,
                              const DataCopyCO12DstParams& params) {
  const CO2Layout layout = params.nz2ndEn ? CO2Layout::ROW_MAJOR : CO2Layout::NZ;
  AscendSim::DrainL0C(dst.At(), src.At(),
                      {params, layout, params.reluPre != 0, params.channelSplit, false, nullptr});
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
__forceinline__ void Fixpipe(const AscendSim::Tensor<T>& dst, const LocalTensor<U>& src,
                             const FixpipeParamsV220& params) {
  AscendSim::DrainL0C(
      dst.At(), src.At(),
      {params, kConfig.format, params.reluEn, params.isChannelSplit, false, &params});
}

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
__forceinline__ void Fixpipe(const AscendSim::Tensor<T>& dst, const LocalTensor<U>& src,
                             const LocalTensor<uint64_t>& scales, const FixpipeParamsV220& params) {
  AscendSim::Drain drain{params, kConfig.format, params.reluEn, params.isChannelSplit,
                         false,  &params};
  drain.scales = scales.At();
  AscendSim::DrainL0C(dst.At(), src.At(), drain);
}

inline void SetFixpipePreQuantFlag(uint64_t scale) {
  AscendSim::CoreRegisters().fixpipe_scale = scale;
}

template <class T, bool kSetRelu = false>
__forceinline__ void SetFixPipeConfig(const LocalTensor<T>& scales,
                                      bool clears_unit_flags = false) {
  if (kSetRelu) AscendSim::Refuse("SetFixPipeConfig with setRelu");
  if (clears_unit_flags) AscendSim::ClearUnitFlags();
  AscendSim::CoreRegisters().fixpipe_scales = scales.At();
}

#if __NPU_ARCH__ == 3510
template <CO2Layout kLayout = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 : FixpipeFields {
  using FixpipeFields::FixpipeFields;
  bool reluEn = false, isChannelSplit = false, subBlockId = false;
  Field dualDstCtl = 0;
  std::conditional_t<kLayout == CO2Layout::COLUMN_MAJOR, Nz2DnParams, Nz2NdParams> params;
};

template <CO2Layout kLayout = CO2Layout::ROW_MAJOR>
struct FixpipeParamsC310 : FixpipeParamsArch3510<kLayout> {
  using FixpipeParamsArch3510<kLayout>::FixpipeParamsArch3510;
};

template <class T, class U, const FixpipeConfig& kConfig = CFG_ROW_MAJOR>
__forceinline__ void Fixpipe(const AscendSim::Tensor<T>& dst, const LocalTensor<U>& src,
                             const FixpipeParamsArch3510<kConfig.format>& params) {
  Nz2NdParams batch;
  AscendSim::Drain drain{params, kConfig.format, params.reluEn, params.isChannelSplit,
                         true,   &batch};
  drain.split_between_cores = params.dualDstCtl;
  drain.vector_core = params.subBlockId;
  if constexpr (kConfig.format == CO2Layout::COLUMN_MAJOR) {
    batch.ndNum = params.params.dnNum;
    batch.srcNdStride = params.params.srcNzMatrixStride;
    batch.dstNdStride = params.params.dstDnMatrixStride;
    drain.src_row_stride = params.params.srcNzC0Stride;
  } else {
    batch = params.params;
  }
  AscendSim::DrainL0C(dst.At(), src.At(), drain);
}
#endif

}  // namespace AscendC
