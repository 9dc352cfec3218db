// The host side of a kernel. NPU_INDUCTOR_EXPORT(Kernel) makes a library's entry points from a
// class that derives from KernelBase and has:
//
//   static const char* WhyNot(const Matmul&);      a reason to refuse, or nullptr
//   static aclError Launch(const Call&);           calls Enqueue
//   static int64_t WorkspaceBytes(const Matmul&);  only if it needs a workspace
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/abi.h"
#include "kernels/matmul.h"
#include "kernels/operands.h"

namespace npu_inductor {

// One call from Python.
struct Call {
  Matmul matmul;
  aclrtStream stream;
  const char* name;
  int32_t device;
  // False if the kernel is for another chip than the stream's, as on the simulator it can be.
  uint16_t follows_core_limit;
  uint16_t output_extras;  // Packed as 0. The adapter takes it from the kernel.
};

// In batch mode all blocks start at once, and so may wait for each other. gemm.h uses it.
enum class Start { kAsCoresFreeUp, kInBatch, kCubesInBatch };

// A kernel whose `a`, `b` and `bias` hold `T`. Hide a member to change it.
template <class T, class Out = T, class... Extras>
struct KernelBase {
  // Whether cube and vector cores signal each other.
  static constexpr bool kCrossCoreFlags = false;
  static constexpr Start kStart = Start::kAsCoresFreeUp;
  static constexpr bool kWritesAllOfOut = true;
  // Whether it reads what an earlier launch has left in the workspace.
  static constexpr bool kKeepsWorkspace = false;
  // Whether `b` may be in FRACTAL_NZ.
  static constexpr bool kTakesFractals = false;
  // A bit for each extra that may be in FRACTAL_NZ, and for each that the kernel writes.
  static constexpr uint32_t kWeightExtras = 0;
  static constexpr uint32_t kOutputExtras = 0;

  // Makes those inputs absent that are an output, where the kernel can write over them.
  static void HideOverwritten(Matmul&) {}

  static bool TakesTypes(const Matmul& matmul) {
    constexpr DType kExtras[kMaxExtras] = {kDTypeOf<Extras>...};
    for (uint32_t i = 0; i < kMaxExtras; ++i) {
      if (matmul.extras[i].dtype != kExtras[i]) return false;
    }
    return matmul.out.dtype == kDTypeOf<Out> && matmul.a.dtype == kDTypeOf<T> &&
           matmul.b.dtype == kDTypeOf<T> &&
           (!matmul.bias.Exists() || matmul.bias.dtype == kDTypeOf<T>);
  }

  // It may change the operands' shapes to what the kernel expects.
  static bool TakesShapes(Matmul& matmul) { return Broadcast(matmul); }
};

// No aclError is negative.
constexpr int64_t kRefused = -1;
constexpr int64_t kWorkspaceAlignment = 32;

// bisheng infers a kernel's cores from its instructions only on Atlas A2, and only if it is alone
// in its file. Programs count on two vector cores beside each cube core, even if one side is idle.
// With -xasc, the command line defines it.
#ifndef NPU_INDUCTOR_CORES
#ifdef NPU_INDUCTOR_MIXED
#define NPU_INDUCTOR_CORES [[bisheng::core_ratio(1, 2)]]
#else
#define NPU_INDUCTOR_CORES
#endif
#endif

// The most blocks that may run on a stream: its own limit, else its device's, else the chip's.
inline uint32_t BlockLimit(aclrtStream stream) {
  uint32_t cubes = 0;
  if (aclrtGetStreamResLimit(stream, ACL_RT_DEV_RES_CUBE_CORE, &cubes)) return 0;
#if defined(NPU_INDUCTOR_MIXED) || defined(ASCEND_SIM_MIXED)
  uint32_t vectors = 0;
  if (aclrtGetStreamResLimit(stream, ACL_RT_DEV_RES_VECTOR_CORE, &vectors)) return 0;
  cubes = std::min(cubes, vectors / 2);
#endif
  return cubes;
}

static_assert(std::is_trivial_v<Matmul> && std::is_standard_layout_v<Matmul>,
              "A kernel's arguments must be plain old data");

template <class Program>
CATLASS_DEVICE void Enter(const Matmul& matmul, uint64_t sync_address) {
  if constexpr (Program::kCrossCoreFlags && CATLASS_ARCH == 2201) {
    AscendC::SetSyncBaseAddr(sync_address);
  }
  Program::Run(matmul);
  // Arch::Resource destroys its TPipe at once, so nothing else drains the pipes at the end.
  AscendC::PipeBarrier<PIPE_ALL>();
}

template <class Program, std::enable_if_t<Program::kStart == Start::kAsCoresFreeUp, int> = 0>
NPU_INDUCTOR_CORES CATLASS_GLOBAL void Entry(Matmul matmul, uint64_t sync_address) {
  Enter<Program>(matmul, sync_address);
}

// CANN's runtime reads a kernel's scheduling mode from 9.1 on.
#if defined(__schedmode__) && defined(__mix__)
constexpr bool kHasBatchMode = true;

template <class Program, std::enable_if_t<Program::kStart == Start::kInBatch, int> = 0>
__schedmode__(1) __mix__(1, 2) CATLASS_GLOBAL void Entry(Matmul matmul, uint64_t sync_address) {
  Enter<Program>(matmul, sync_address);
}

template <class Program, std::enable_if_t<Program::kStart == Start::kCubesInBatch, int> = 0>
__schedmode__(1) __mix__(1, 0) CATLASS_GLOBAL void Entry(Matmul matmul, uint64_t sync_address) {
  Enter<Program>(matmul, sync_address);
}
#else
constexpr bool kHasBatchMode = false;
#endif

#ifdef __ASCEND_SIM__
// The simulator is also told what the kernel may touch.
template <class Program, size_t... kExtra>
aclError Simulate(const Call& call, uint32_t cores, uint64_t sync_address,
                  std::index_sequence<kExtra...>) {
  using AscendSim::Use;
  const Matmul& matmul = call.matmul;
  const auto memory = [&](const char* name, const Operand& x, Use use) {
    const bool is_out = use == Use::kInput && Coincide(matmul.out, x);
    return AscendSim::Operand{name, x.data, is_out ? 0 : static_cast<uint64_t>(SpanBytes(x)), use};
  };
  const auto output = [&](const char* name, const Operand& out) {
    AscendSim::Operand written = memory(name, out, Use::kInputOutput);
    const auto meets = [&](const Operand& x) { return &x != &out && SpansMeet(out, x); };
    if (Program::kWritesAllOfOut && out.Exists() && !meets(matmul.out) &&
        !AnyInput(matmul, meets) && out.row_stride >= out.columns &&
        (out.batches == 1 || out.batch_stride == out.rows * out.row_stride)) {
      written.use = Use::kOutput;  // Evenly spaced rows: all must be written, and no gap.
      written.row_bytes = out.columns * out.element_bytes;
      written.row_stride = out.row_stride * out.element_bytes;
    }
    return written;
  };
  const auto extra = [&](size_t index) {
    static constexpr const char* kNames[kMaxExtras] = {
        "extra 0", "extra 1", "extra 2", "extra 3",  "extra 4",  "extra 5", "extra 6",
        "extra 7", "extra 8", "extra 9", "extra 10", "extra 11", "out",     "extra 13"};
    const Operand& x = matmul.extras[index];
    const bool is_written = call.output_extras >> index & 1;
    return is_written ? output(kNames[index], x) : memory(kNames[index], x, Use::kInput);
  };
  const Use of_workspace = Program::kKeepsWorkspace ? Use::kInputOutput : Use::kWorkspace;
  return AscendSim::Launch<Entry<Program>, Program::kStart == Start::kCubesInBatch>(
      call.name, cores, call.stream,
      {output("out", matmul.out),
       {"workspace", matmul.workspace, uint64_t(matmul.workspace_bytes), of_workspace},
       memory("a", matmul.a, Use::kInput),
       memory("b", matmul.b, Use::kInput),
       memory("bias", matmul.bias, Use::kInput),
       extra(kExtra)...},
      matmul, sync_address);
}
#endif

// Queues `Program::Run(call.matmul)` on `blocks` cube cores, or on all if there are fewer.
// A program derives from KernelBase too, and is usually the kernel itself.
template <class Program>
aclError Enqueue(const Call& call, int64_t blocks) {
  const Matmul& matmul = call.matmul;
  const auto cores = static_cast<uint32_t>(std::min<int64_t>(blocks, matmul.cube_cores));
  void* address = nullptr;
  if constexpr (Program::kCrossCoreFlags && CATLASS_ARCH == 2201) {
    if (const aclError error = aclrtGetHardwareSyncAddr(&address)) return error;
  }
  const auto sync_address = reinterpret_cast<uint64_t>(address);
#ifdef __ASCEND_SIM__
  return Simulate<Program>(call, cores, sync_address, std::make_index_sequence<kMaxExtras>());
#else
  // clang-format off
  return CheckingFirst<Program>(call.device, [&] {
    Entry<Program><<<cores, nullptr, call.stream>>>(matmul, sync_address);
  });
  // clang-format on
#endif
}

template <class Kernel, class = void>
constexpr bool kUsesWorkspace = false;
template <class Kernel>
constexpr bool kUsesWorkspace<Kernel, std::void_t<decltype(&Kernel::WorkspaceBytes)>> = true;

// A kernel's life cycle: check the operands, size the workspace, launch.
template <class Kernel>
class Adapter {
 public:
  explicit Adapter(const void* packed) {
    std::memcpy(&call_, packed, sizeof call_);
    call_.output_extras = Kernel::kOutputExtras;
    refusal_ = Check();
  }

  const char* refusal() const { return refusal_; }

  int64_t WorkspaceBytes() const {
    if (refusal_) return kRefused;
    if constexpr (kUsesWorkspace<Kernel>) {
      if (!IsEmpty(call_.matmul.out)) return Kernel::WorkspaceBytes(call_.matmul);
    }
    return 0;
  }

  // Sizes the workspace, and settles the cores of `call`, which may be launched much later.
  static int64_t Prepare(Call& call) {
    const Adapter adapter(&call);
    call.matmul.cube_cores = adapter.call_.matmul.cube_cores;
    call.follows_core_limit = false;
    return adapter.WorkspaceBytes();
  }

  int64_t Launch() {
    Matmul& matmul = call_.matmul;
    const int64_t needed = WorkspaceBytes();
    if (needed == kRefused || needed > matmul.workspace_bytes) return kRefused;
    if (needed > 0 && reinterpret_cast<int64_t>(matmul.workspace) % kWorkspaceAlignment != 0) {
      return kRefused;
    }
    if (IsEmpty(matmul.out)) return ACL_SUCCESS;
    matmul.workspace_bytes = needed;
    const DeviceGuard guard(call_.device);
    return guard.error() != ACL_SUCCESS ? guard.error() : Kernel::Launch(call_);
  }

 private:
  const char* Check() {
    if (!Kernel::TakesTypes(call_.matmul)) return "it is for other dtypes, or other extras";
    if (call_.matmul.b.panel != 0 && !Kernel::kTakesFractals) return "b is in FRACTAL_NZ";
    for (uint32_t i = 0; i < kMaxExtras; ++i) {
      if (call_.matmul.extras[i].panel != 0 && !(Kernel::kWeightExtras >> i & 1)) {
        return "an extra is in a private format, and only weights may be in FRACTAL_NZ";
      }
    }
    if (!Kernel::TakesShapes(call_.matmul)) return "the shapes make no matmul";
    if (IsEmpty(call_.matmul.out)) return nullptr;
    if (call_.follows_core_limit) {
      call_.matmul.cube_cores = std::min(call_.matmul.cube_cores, BlockLimit(call_.stream));
      if (call_.matmul.cube_cores == 0) return "the stream's core limit leaves it no block";
    }
    Matmul apart = call_.matmul;
    Kernel::HideOverwritten(apart);
    for (uint32_t i = 0; (Kernel::kOutputExtras | Kernel::kWeightExtras) >> i != 0; ++i) {
      // What holds for `out` and `b` must hold for each extra that takes their place.
      Matmul other = apart;
      if (Kernel::kOutputExtras >> i & 1) std::swap(other.out, other.extras[i]);
      if (Kernel::kWeightExtras >> i & 1) std::swap(other.b, other.extras[i]);
      if (const char* reason = WhyNotOperands(other)) return reason;
    }
    const char* reason = WhyNotOperands(apart);
    return reason ? reason : Kernel::WhyNot(call_.matmul);
  }

  Call call_;
  const char* refusal_;
};

constexpr int64_t kAbi[] = {kAbiVersion, sizeof(Call)};

}  // namespace npu_inductor

#define NPU_INDUCTOR_EXPORT(...)                                                    \
  NPU_INDUCTOR_API const int64_t* npu_inductor_abi() { return npu_inductor::kAbi; } \
  NPU_INDUCTOR_API const char* npu_inductor_why_not(const void* call) {             \
    return npu_inductor::Adapter<__VA_ARGS__>(call).refusal();                      \
  }                                                                                 \
  NPU_INDUCTOR_API int64_t npu_inductor_workspace(const void* call) {               \
    return npu_inductor::Adapter<__VA_ARGS__>(call).WorkspaceBytes();               \
  }                                                                                 \
  NPU_INDUCTOR_API int64_t npu_inductor_launch(const void* call) {                  \
    return npu_inductor::Adapter<__VA_ARGS__>(call).Launch();                       \
  }                                                                                 \
  NPU_INDUCTOR_API int64_t npu_inductor_prepare(npu_inductor::Call* call) {         \
    return npu_inductor::Adapter<__VA_ARGS__>::Prepare(*call);                      \
  }
