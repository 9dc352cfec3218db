// The entry points of a kernel that `load_kernel` builds: its signature, and its launch.
#pragma once

#include <acl/acl_rt.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernel_operator.h"

namespace npu_inductor::workbench {

// Mirrored in torch_npu_inductor/workbench/parameters.py. A pointer tells of what it points to.
struct Parameter {
  char kind;  // Float, Brain float, Signed, Unsigned, Truth value, Other, or 0 after the last.
  bool is_pointer, is_const;
  uint32_t bytes;
};

// Mirrored in torch_npu_inductor/workbench/arguments.py.
struct Argument {
  const void* value;
  const char* name;
  uint64_t tensor_bytes;
  bool is_written;
};

template <class T>
constexpr char KindOf() {
  if constexpr (std::is_enum_v<T>) return KindOf<std::underlying_type_t<T>>();
  if (std::is_same_v<T, bool>) return 'T';
  if (std::is_same_v<T, bfloat16_t>) return 'B';
  if (std::is_same_v<T, half> || std::is_floating_point_v<T>) return 'F';
  return !std::is_integral_v<T> ? 'O' : std::is_signed_v<T> ? 'S' : 'U';
}

template <class P>
constexpr Parameter Describe() {
  using Target = std::remove_pointer_t<P>;
  using T = std::conditional_t<std::is_void_v<Target>, uint8_t, std::remove_cv_t<Target>>;
  return {KindOf<T>(), std::is_pointer_v<P>, std::is_const_v<Target>, sizeof(T)};
}

template <class P>
P ValueOf(const Argument& argument) {
  P value;
  std::memcpy(static_cast<void*>(&value), argument.value, sizeof value);
  return value;
}

template <class Function>
struct Signature;

template <class... P>
struct Signature<void(P...)> {
  static constexpr Parameter kParameters[] = {Describe<P>()..., {}};
  using Indices = std::index_sequence_for<P...>;

  template <class Launch, size_t... kIndex>
  static int Call(Launch launch, const Argument* arguments, [[maybe_unused]] bool is_first,
                  std::index_sequence<kIndex...>) {
#ifdef __ASCEND_SIM__
    // The simulator is also told what the kernel may touch.
    using AscendSim::Use;
    const AscendSim::Operand operands[] = {
        {arguments[kIndex].name, std::is_pointer_v<P> ? ValueOf<void*>(arguments[kIndex]) : nullptr,
         arguments[kIndex].tensor_bytes,
         arguments[kIndex].is_written ? Use::kInputOutput : Use::kInput}...,
        {}};
    launch.operands = operands, launch.operand_count = sizeof...(P);
    return launch(ValueOf<P>(arguments[kIndex])...);
#else
    // A launch returns nothing. If it fails, it sets the thread's last error, which reading clears.
    // CANN logs every reading, so only the kernel's first launch on a device is checked.
    if (is_first) aclrtGetLastError(ACL_RT_THREAD_LEVEL);
    launch(ValueOf<P>(arguments[kIndex])...);
    return is_first ? aclrtGetLastError(ACL_RT_THREAD_LEVEL) : ACL_SUCCESS;
#endif
  }
};

}  // namespace npu_inductor::workbench

#ifdef __ASCEND_SIM__
#define NPU_INDUCTOR_LAUNCH(cubes, vectors, ...)                                               \
  AscendSim::Direct(                                                                           \
      #__VA_ARGS__, cubes, vectors, [](auto... values) { __VA_ARGS__(values...); }, blocks, 0, \
      stream)
#else
// clang-format off
#define NPU_INDUCTOR_LAUNCH(cubes, vectors, ...) \
  [=](auto... values) { __VA_ARGS__<<<blocks, nullptr, stream>>>(values...); }
// clang-format on
#endif

#define NPU_INDUCTOR_EXPORT_KERNEL(cubes, vectors, ...)                                            \
  using NpuInductorSignature =                                                                     \
      npu_inductor::workbench::Signature<std::remove_pointer_t<decltype(&__VA_ARGS__)>>;           \
  extern "C" __attribute__((visibility("default"))) const void* npu_inductor_parameters() {        \
    return NpuInductorSignature::kParameters;                                                      \
  }                                                                                                \
  extern "C" __attribute__((visibility("default"))) int npu_inductor_launch_kernel(                \
      uint32_t blocks, aclrtStream stream, const npu_inductor::workbench::Argument* arguments,     \
      bool is_first) {                                                                             \
    return NpuInductorSignature::Call(NPU_INDUCTOR_LAUNCH(cubes, vectors, __VA_ARGS__), arguments, \
                                      is_first, NpuInductorSignature::Indices{});                  \
  }
