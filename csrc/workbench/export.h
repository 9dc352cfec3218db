// The entry points of a kernel that `load_kernel` builds: its signature, and its launch.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernel_operator.h"
#include "kernels/abi.h"

namespace npu_inductor::workbench {

// Mirrored in torch_npu_inductor/workbench/parameters.py. A pointer tells of what it points to.
struct Parameter {
  char kind;  // Float, Brain float, Signed, Unsigned, Truth value, Other, or 0 after the last.
  bool is_pointer, is_const;
  uint32_t bytes;
};

// workbench/arguments.py packs a call: this, an `Argument` for each parameter, and then their
// values.
struct Call {
  aclrtStream stream;
  uint32_t blocks;
  int32_t device;
};

struct Argument {
  const char* name;
  uint64_t tensor_bytes;
  uint32_t value_offset;  // From the call's start.
  uint32_t is_written;
};

constexpr int64_t kAbi[] = {kAbiVersion, sizeof(Call)};

template <class T>
constexpr char KindOf() {
  if constexpr (std::is_enum_v<T>) return KindOf<std::underlying_type_t<T>>();
  if (std::is_same_v<T, bool>) return 'T';
  if (std::is_same_v<T, bfloat16_t>) return 'B';
  if (std::is_same_v<T, half> || std::is_floating_point_v<T>) return 'F';
  return !std::is_integral_v<T> ? 'O' : std::is_signed_v<T> ? 'S' : 'U';
}

// To the type traits, `__gm__ void` is not void, nor `__gm__ half` half.
template <class P>
struct TargetOf : std::remove_pointer<P> {};
template <class T>
struct TargetOf<__gm__ T*> {
  using type = T;
};

template <class P>
constexpr Parameter Describe() {
  using Target = typename TargetOf<P>::type;
  using T = std::conditional_t<std::is_void_v<Target>, uint8_t, std::remove_cv_t<Target>>;
  return {KindOf<T>(), std::is_pointer_v<P>, std::is_const_v<Target>, sizeof(T)};
}

template <class P>
P ValueOf(const Call* call, const Argument& argument) {
  P value;
  const char* const bytes = reinterpret_cast<const char*>(call) + argument.value_offset;
  std::memcpy(static_cast<void*>(&value), bytes, sizeof value);
  return value;
}

template <class Function>
struct Signature;

template <class... P>
struct Signature<void(P...)> {
  static constexpr Parameter kParameters[] = {Describe<P>()..., {}};
  using Indices = std::index_sequence_for<P...>;

  template <class Launch, size_t... kIndex>
  static int Enqueue(Launch launch, const Call* call, std::index_sequence<kIndex...>) {
    [[maybe_unused]] const auto* arguments = reinterpret_cast<const Argument*>(call + 1);
    const DeviceGuard guard(call->device);
    if (guard.error() != ACL_SUCCESS) return guard.error();
#ifdef __ASCEND_SIM__
    // The simulator is also told what the kernel may touch.
    using AscendSim::Use;
    const AscendSim::Operand operands[] = {
        {arguments[kIndex].name,
         std::is_pointer_v<P> ? ValueOf<void*>(call, arguments[kIndex]) : nullptr,
         arguments[kIndex].tensor_bytes,
         arguments[kIndex].is_written ? Use::kInputOutput : Use::kInput}...,
        {}};
    launch.operands = operands, launch.operand_count = sizeof...(P);
    return launch(ValueOf<P>(call, arguments[kIndex])...);
#else
    return CheckingFirst<Launch>(call->device,
                                 [&] { launch(ValueOf<P>(call, arguments[kIndex])...); });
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

#define NPU_INDUCTOR_EXPORT_KERNEL(cubes, vectors, ...)                                          \
  using NpuInductorSignature =                                                                   \
      npu_inductor::workbench::Signature<std::remove_pointer_t<decltype(&__VA_ARGS__)>>;         \
  NPU_INDUCTOR_API const int64_t* npu_inductor_abi() { return npu_inductor::workbench::kAbi; }   \
  NPU_INDUCTOR_API const void* npu_inductor_parameters() {                                       \
    return NpuInductorSignature::kParameters;                                                    \
  }                                                                                              \
  NPU_INDUCTOR_API int64_t npu_inductor_prepare(void*) { return 0; }                             \
  NPU_INDUCTOR_API int64_t npu_inductor_launch(const npu_inductor::workbench::Call* call) {      \
    const uint32_t blocks = call->blocks;                                                        \
    const aclrtStream stream = call->stream;                                                     \
    return NpuInductorSignature::Enqueue(NPU_INDUCTOR_LAUNCH(cubes, vectors, __VA_ARGS__), call, \
                                         NpuInductorSignature::Indices{});                       \
  }
