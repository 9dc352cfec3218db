// Names that CATLASS's headers or many kernels mention, and the simulator does not implement. They
// are declared so that those compile. A kernel that reaches one of these instructions stops with a
// finding.
#pragma once

#include "tensor.h"

#define ASCEND_SIM_OPAQUE_BYTE(name) \
  struct name {                      \
    uint8_t bits;                    \
  };
ASCEND_SIM_OPAQUE_BYTE(float8_e4m3_t)
ASCEND_SIM_OPAQUE_BYTE(float8_e5m2_t)
ASCEND_SIM_OPAQUE_BYTE(float8_e8m0_t)
ASCEND_SIM_OPAQUE_BYTE(float4_e2m1x2_t)
ASCEND_SIM_OPAQUE_BYTE(float4_e1m2x2_t)
ASCEND_SIM_OPAQUE_BYTE(hifloat8_t)

namespace AscendC {

ASCEND_SIM_OPAQUE_BYTE(int4b_t)
ASCEND_SIM_OPAQUE_BYTE(mx_fp8_e4m3_t)
ASCEND_SIM_OPAQUE_BYTE(mx_fp8_e5m2_t)
#undef ASCEND_SIM_OPAQUE_BYTE
using fp8_e8m0_t = float8_e8m0_t;

template <class T>
struct SizeOfBits {
  static constexpr uint32_t value = std::is_same_v<T, int4b_t> ? 4 : 8 * sizeof(T);
};

struct LoadData2DMxParams {
  Field xStartPosition, yStartPosition, xStep, yStep, srcStride, dstStride;
};

struct LoadData3DParamsV2Pro {
  Field channelSize;
  uint64_t extConfig, filterConfig;
  bool enTranspose, fMatrixCtrl;
};

template <class T>
__forceinline__ void LoadData(const LocalTensor<T>&, const LocalTensor<T>&,
                              const LoadData3DParamsV2Pro&) {
  AscendSim::Refuse("LoadData with LoadData3DParamsV2Pro");
}

template <class T, class U, const FixpipeConfig& = CFG_ROW_MAJOR, class Params>
__forceinline__ void Fixpipe(const AscendSim::Tensor<T>&, const LocalTensor<U>&,
                             const LocalTensor<uint64_t>&, const Params&) {
  AscendSim::Refuse("Fixpipe with a tensor of scales on Ascend 950");
}

// Time is worked out only after a kernel has run.
__forceinline__ int64_t GetSystemCycle() {
  AscendSim::Refuse("GetSystemCycle");
  return 0;
}

// Left undefined, these would give errors about their arguments instead of their own names.
#define EXTERN_IMPL_BUFPOOL(...) AscendC::EXTERN_IMPL_BUFPOOL absent
#define GET_TILING_DATA(...) AscendC::GET_TILING_DATA absent
#define GET_TILING_DATA_WITH_STRUCT(...) AscendC::GET_TILING_DATA_WITH_STRUCT absent
#define REGISTER_TILING_DEFAULT(...) AscendC::REGISTER_TILING_DEFAULT absent

#define ASCEND_SIM_REFUSED(Name, ...)              \
  template <__VA_ARGS__, class... Arguments>       \
  __forceinline__ void Name(const Arguments&...) { \
    AscendSim::Refuse(#Name);                      \
  }
ASCEND_SIM_REFUSED(Load3DSetFMatrixCal, class = void)
ASCEND_SIM_REFUSED(LoadDataWithSparse, class = void)

}  // namespace AscendC

ASCEND_SIM_REFUSED(load_cbuf_to_ca_mx, class = void)
ASCEND_SIM_REFUSED(load_cbuf_to_cb_mx, class = void)
#undef ASCEND_SIM_REFUSED
