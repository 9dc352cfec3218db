// Ascend 950's microscaling instructions, for fp8: 32 elements along k share a power of two.
#pragma once

#include "unsupported.h"

#pragma GCC visibility push(default)
namespace AscendSim {

enum class Fp8 : uint8_t { kE4M3, kE5M2 };

// `l0` is where the scaled matrix is. The scales go to a sixteenth of its address in their buffer.
ASCEND_SIM_CALL void LoadScales(Ref l0, Ref scales, const AscendC::LoadData2DMxParams&);
ASCEND_SIM_CALL void MultiplyScaled(Ref c, Ref a, Fp8, Ref b, Fp8, const Ref* bias,
                                    const AscendC::MmadParams&);

}  // namespace AscendSim
#pragma GCC visibility pop

namespace AscendSim {

template <class T>
constexpr bool kIsFp8 = AscendC::Std::is_one_of_v<T, float8_e4m3_t, float8_e5m2_t>;
template <class T>
constexpr Fp8 kFp8Of = std::is_same_v<T, float8_e4m3_t> ? Fp8::kE4M3 : Fp8::kE5M2;

template <class A, class B>
__forceinline__ void MultiplyIfFp8(Ref c, const AscendC::LocalTensor<A>& a,
                                   const AscendC::LocalTensor<B>& b, const Ref* bias,
                                   const AscendC::MmadParams& params) {
  if (!kIsFp8<A> || !kIsFp8<B>) return Refuse("MmadMx of other types than fp8");
  MultiplyScaled(c, a.At(), kFp8Of<A>, b.At(), kFp8Of<B>, bias, params);
}

}  // namespace AscendSim

namespace AscendC {

using fp8_e4m3fn_t = float8_e4m3_t;
using fp8_e5m2_t = float8_e5m2_t;

template <class T, class U>
__forceinline__ void LoadData(const LocalTensor<U>& dst, const LocalTensor<T>& src,
                              const LocalTensor<fp8_e8m0_t>& scales,
                              const LoadData2DParamsV2& params,
                              const LoadData2DMxParams& scale_params) {
  if (!AscendSim::kIsFp8<T> || !std::is_same_v<T, U>) {
    return AscendSim::Refuse("LoadData with MX scales, of other types than fp8");
  }
  AscendSim::Load2dV2(dst.template ReinterpretCast<int8_t>().At(),
                      src.template ReinterpretCast<int8_t>().At(), params);
  AscendSim::LoadScales(dst.At(), scales.At(), scale_params);
}

template <class C, class A, class B>
__forceinline__ void MmadMx(const LocalTensor<C>& c, const LocalTensor<A>& a,
                            const LocalTensor<B>& b, const MmadParams& params) {
  AscendSim::MultiplyIfFp8(c.At(), a, b, nullptr, params);
}

template <class C, class A, class B, class Bias>
__forceinline__ void MmadMx(const LocalTensor<C>& c, const LocalTensor<A>& a,
                            const LocalTensor<B>& b, const LocalTensor<Bias>& bias,
                            const MmadParams& params) {
  const AscendSim::Ref table = bias.At();
  AscendSim::MultiplyIfFp8(c.At(), a, b, &table, params);
}

}  // namespace AscendC
