// A launch that Python has packed, but for its addresses, on its way into torch_npu's task queue.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <functional>
#include <string>

#include "dispatch/signature.h"

// As torch_npu exports them. Its own headers for them include all of ATen.
namespace at_npu::native {
struct OpCommand {
  static void RunOpApiV2(const std::string& name, const std::function<int()>& task, bool sync);
};
struct OpPreparation {
  static at::Tensor apply_tensor_without_format(c10::IntArrayRef, const c10::TensorOptions&);
};
}  // namespace at_npu::native

namespace npu_inductor {

inline at::Tensor Allocate(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  const auto options = c10::TensorOptions(dtype).device(device);
  return at_npu::native::OpPreparation::apply_tensor_without_format(sizes, options);
}

struct PackedLaunch {
  struct Result {
    std::vector<int64_t> sizes;
    c10::ScalarType dtype;
  };

  // A library's entry points, as toolchain/library.py describes them, and what they are given.
  int64_t (*prepare)(void*);
  int64_t (*launch)(const void*);
  std::string name;
  std::string call;
  // Where in `call` the address of which tensor goes. The kernel writes to the first `writes`.
  std::vector<int64_t> offsets;
  std::vector<int64_t> places;
  int64_t workspace_offset;
  size_t writes;
  // What an operator allocates and returns. Their places follow those of its arguments.
  std::vector<Result> results;

  // False if the kernel refuses, which the addresses and the core limit can still make it do.
  // The tensors' device must be the current one.
  bool Enqueue(const Tensors& tensors) const {
    std::unique_ptr<char[]> packed(new char[call.size()]);
    std::memcpy(packed.get(), call.data(), call.size());
    const auto put = [&](int64_t offset, auto value) {
      std::memcpy(packed.get() + offset, &value, sizeof value);
    };
    for (size_t i = 0; i < offsets.size(); ++i) {
      const at::Tensor& tensor = *tensors[places[i]];
      const void* address = i < writes ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
      if (address == nullptr && tensor.numel() > 0) return false;
      put(offsets[i], address);
    }
    const int64_t needed = prepare(packed.get());
    if (needed < 0) return false;
    c10::DataPtr workspace;  // Once it is freed, only later work on this stream can get it.
    if (needed > 0) {
      workspace = c10::GetAllocator(c10::kPrivateUse1)->allocate(needed);
      put(workspace_offset, workspace.get());
      put(workspace_offset + sizeof(void*), needed);
    }
    // Two pointers fit inside the std::function, which the queue runs once.
    const auto task = [launch = launch, owned = packed.release()] {
      return static_cast<int>(launch(std::unique_ptr<char[]>(owned).get()));
    };
    at_npu::native::OpCommand::RunOpApiV2(name, task, false);
    return true;
  }
};

using SharedLaunch = std::shared_ptr<const PackedLaunch>;

// Setting a device costs more than asking for the current one.
class OnDeviceOf {
 public:
  explicit OnDeviceOf(const at::Tensor& tensor) {
    const c10::Device device = tensor.device();
    if (c10::impl::getDeviceGuardImpl(device.type())->getDevice() != device) {
      guard_.reset_device(device);
    }
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

}  // namespace npu_inductor
