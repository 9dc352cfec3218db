// Makes clang's CUDA mode hold a kernel to bisheng's rules: what runs on which side, which pointers
// are to global memory, and the launch syntax. Ascend C itself is the simulator's, for both sides.
#pragma once
#pragma GCC system_header

// The standard library comes first, so that it stays on the host.
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <typeinfo>
#include <utility>

#ifndef __CUDA_ARCH__
// Ascend C gives the host's pass a core type that is neither of the two.
#define g_coreType g_simulated_core_type
#endif
#pragma clang force_cuda_host_device begin
#include "kernel_operator.h"
#pragma clang force_cuda_host_device end
#ifndef __CUDA_ARCH__
#undef g_coreType
constexpr int32_t g_coreType = AscendC::MIX;
#endif

#undef __ASCEND_SIM__
#undef __aicore__
#undef __global__
#define __aicore__ __attribute__((device))
#define __global__ __attribute__((global))
#ifndef NPU_INDUCTOR_ANY_ADDRESS
#undef __gm__
#define __gm__ __attribute__((address_space(7)))
namespace AscendC {
template <class T>
__aicore__ T ReadGmByPassDCache(__gm__ T* address);
template <class T>
__aicore__ void WriteGmByPassDCache(__gm__ T* address, T value);
}  // namespace AscendC
#endif

#include "catlass/detail/macros.hpp"
#undef CATLASS_GLOBAL
#undef CATLASS_HOST_DEVICE
#define CATLASS_GLOBAL __attribute__((global))
#define CATLASS_HOST_DEVICE __forceinline__ __attribute__((host, device))

template <class T>
__aicore__ T* InGlobalMemory(__gm__ T* address, uint64_t count = 0);
#define SetGlobalBuffer(...) SetGlobalBuffer(::InGlobalMemory(__VA_ARGS__))

// The simulator borrows the C library's, which gives a double.
__aicore__ float sqrt(float);

// What <<<blocks, nullptr, stream>>> calls. The second may also be a size of the unified buffer.
struct LaunchOption {
  template <class T>
  LaunchOption(T);
};
extern "C" int cudaConfigureCall(uint32_t blocks, LaunchOption = 0, void* stream = nullptr);
extern "C" int __cudaPushCallConfiguration(uint32_t blocks, LaunchOption = 0, void* = nullptr);
