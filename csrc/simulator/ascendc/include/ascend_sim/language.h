// What the device compiler builds in: qualifiers, core-type macros and a few types and functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "library.h"

#define __ASCEND_SIM__ 1

// With everything inlined, one address gives the whole chain of source lines.
#define __global__ __attribute__((flatten))
#if defined(__OPTIMIZE__) && !defined(__clang__)
// GCC flattens recursively. Inlining into every function on the way would only slow the build.
#define __forceinline__ inline
#else
#define __forceinline__ inline __attribute__((always_inline))
#endif
#define __aicore__
#define __simd_vf__
#define __cube__
#define __vector__
#define __mix__(cubes, vectors)
#define __schedmode__(mode)
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define GM_ADDR __gm__ uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type)
#define assert(condition, ...) ((condition) ? void() : AscendSim::FailAssertion(#condition))
#define ascendc_assert(condition, ...) \
  ((condition) ? void() : (AscendSim::Explain(__VA_ARGS__), AscendSim::FailAssertion(#condition)))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

#ifdef ASCEND_SIM_VECTOR_CORE
#define __DAV_VEC__ 1
#if __NPU_ARCH__ == 2201
#define __DAV_C220_VEC__ 1
#else
#define __DAV_C310_VEC__ 1
#endif
#else
#define __DAV_CUBE__ 1
#if __NPU_ARCH__ == 2201
#define __DAV_C220_CUBE__ 1
#else
#define __DAV_C310_CUBE__ 1
#endif
#endif

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

namespace AscendC {

constexpr int32_t MIX = 0, AIC = 1, AIV = 2;
constexpr uint16_t ONE_BLK_SIZE = 32, ONE_REPEAT_BYTE_SIZE = 256, BLOCK_CUBE = 16;
constexpr int32_t DEFAULT_BLK_NUM = 8, DEFAULT_BLK_STRIDE = 1, DEFAULT_C0_SIZE = 32, PAD_SIZE = 4;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8, MAX_REPEAT_TIMES = 255;
constexpr uint32_t ONE_BLOCK_SIZE = 32;
constexpr uint64_t MASK_PLACEHOLDER = 0;

template <class T, class U>
using IsSameType = std::is_same<T, U>;
template <bool kFirst, class T, class U>
using Conditional = std::conditional<kFirst, T, U>;

namespace Std {
template <class T, class... Choices>
constexpr bool is_one_of_v = (std::is_same_v<T, Choices> || ...);
using ::max;
using ::min;
using std::conditional;
using std::conditional_t;
using std::enable_if;
using std::enable_if_t;
using std::is_same;
using std::is_same_v;
}  // namespace Std

constexpr int32_t CeilDivision(int32_t a, int32_t b) { return b == 0 ? 0 : (a + b - 1) / b; }
constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }
constexpr int16_t GetDataBlockSizeInBytes() { return ONE_BLK_SIZE; }
constexpr uint32_t GetVecLen() { return ONE_REPEAT_BYTE_SIZE; }

inline int64_t GetBlockNum() { return AscendSim::CoreRegisters().identity.blocks; }
inline int64_t GetSubBlockIdx() { return AscendSim::CoreRegisters().identity.index_in_block; }
inline int64_t GetSubBlockNum() { return AscendSim::CoreRegisters().identity.cores_in_block; }
inline int64_t GetTaskRatio() { return GetSubBlockNum(); }
inline int64_t GetTaskRation() { return GetSubBlockNum(); }
inline int64_t GetBlockIdx() {
  return AscendSim::CoreRegisters().identity.block * GetSubBlockNum() + GetSubBlockIdx();
}

}  // namespace AscendC

#ifdef ASCEND_SIM_VECTOR_CORE
constexpr int32_t g_coreType = AscendC::AIV;
#else
constexpr int32_t g_coreType = AscendC::AIC;
#endif

namespace AscendSim {
// The built-in variables `block_idx` and `block_num`. A kernel's own variable may hide either.
template <int64_t Identity::* kField>
struct BuiltIn {
  operator int64_t() const { return CoreRegisters().identity.*kField; }
};
}  // namespace AscendSim
constexpr AscendSim::BuiltIn<&AscendSim::Identity::block> block_idx;
constexpr AscendSim::BuiltIn<&AscendSim::Identity::blocks> block_num;
inline int64_t get_block_idx() { return block_idx; }
inline int64_t get_block_num() { return block_num; }

#define ASCEND_IS_AIC constexpr(g_coreType == AscendC::AIC)
#define ASCEND_IS_AIV constexpr(g_coreType == AscendC::AIV)
