// What the library of every kernel has in common, ours or a user's. toolchain/library.py loads it.
#pragma once

#include <acl/acl_rt.h>

#include <atomic>
#include <cstdint>

#define NPU_INDUCTOR_API extern "C" __attribute__((visibility("default")))

namespace npu_inductor {

// It rises whenever a structure that Python packs changes its meaning.
constexpr int64_t kAbiVersion = 4;

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t device) {
    // A thread that has no device yet has none to go back to.
    const bool had_device = aclrtGetDevice(&previous_) == ACL_SUCCESS;
    if (had_device && previous_ == device) return;
    error_ = aclrtSetDevice(device);
    restore_ = had_device && error_ == ACL_SUCCESS;
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (restore_) aclrtSetDevice(previous_);
  }

  aclError error() const { return error_; }

 private:
  int32_t previous_ = 0;
  bool restore_ = false;
  aclError error_ = ACL_SUCCESS;
};

// A launch returns nothing. If it fails, it sets the thread's last error, which reading clears.
// CANN logs every reading, so it is read only until the kernel has launched on this device. A later
// failure is the device's or the stream's, and the next synchronisation reports it.
template <class Kernel, class Launch>
aclError CheckingFirst(int32_t device, Launch launch) {
  static std::atomic<uint64_t> launched_on{0};
  const uint64_t bit = uint64_t{1} << device % 64;
  const bool is_first = !(launched_on & bit);
  if (is_first) aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  launch();
  if (!is_first) return ACL_SUCCESS;
  const aclError error = aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  if (error == ACL_SUCCESS) launched_on |= bit;
  return error;
}

}  // namespace npu_inductor
