// Which devices there are, which is current, and what they report about themselves.
#include <algorithm>
#include <cctype>
#include <cstring>
#include <utility>

#include "acl/acl.h"
#include "state.h"

namespace npu_sim {
namespace {

thread_local int32_t current_device = -1;
thread_local std::string recent_error;

// CANN reads ids while they are digits parted by single commas, and in range. An id that is
// repeated or out of order hides every device.
int32_t CountVisible(const char* mask, int32_t physical) {
  if (!mask) return physical;
  const std::string text = std::string(mask).substr(0, 128);
  int32_t count = 0;
  int64_t previous = -1;
  for (const char* next = text.c_str(); count < physical && std::isdigit(uint8_t(*next)); ++next) {
    char* end = nullptr;
    const int64_t id = std::strtoll(next, &end, 10);
    if (id >= physical) break;
    if (id <= previous) return 0;
    previous = id;
    ++count;
    next = end;
    if (*next != ',') break;
  }
  return count;
}

std::deque<Device>& VisibleDevices() {
  Machine& machine = TheMachine();
  if (!machine.mask_read) {
    machine.mask_read = true;
    const int32_t count =
        CountVisible(std::getenv("ASCEND_RT_VISIBLE_DEVICES"), machine.physical_devices);
    for (int32_t index = 0; index < count; ++index) {
      machine.devices.emplace_back().streams.emplace_back().device = index;
    }
  }
  return machine.devices;
}

aclError CheckDevice(int64_t index) {
  Lock lock(TheMachine().mutex);
  return FindDevice(index) ? ACL_SUCCESS : ACL_ERROR_RT_INVALID_DEVICEID;
}

}  // namespace

Machine& TheMachine() {
  static Machine& machine = *new Machine;  // torch_npu's threads outlive static objects.
  return machine;
}

aclError Fail(aclError code, std::string message) {
  recent_error = std::move(message);
  return code;
}

Device* FindDevice(int64_t index) {
  std::deque<Device>& devices = VisibleDevices();
  if (index >= 0 && index < int64_t(devices.size())) return &devices[index];
  Fail(ACL_ERROR_RT_INVALID_DEVICEID,
       "There is no simulated device " + std::to_string(index) + ": " +
           std::to_string(devices.size()) +
           " visible. Check NPU_INDUCTOR_SIM_DEVICES and ASCEND_RT_VISIBLE_DEVICES.");
  return nullptr;
}

int32_t CurrentIndex() { return current_device; }

Device* CurrentDevice() {
  if (current_device >= 0) return FindDevice(current_device);
  Fail(ACL_ERROR_RT_CONTEXT_NULL, "This thread has no current device. Set one first.");
  return nullptr;
}

Stream* FindStream(aclrtStream handle) {
  if (!handle) {
    Device* device = CurrentDevice();
    return device ? &device->streams.front() : nullptr;
  }
  const auto found = TheMachine().streams.find(handle);
  if (found != TheMachine().streams.end()) return found->second;
  Fail(ACL_ERROR_RT_PARAM_INVALID, "The stream handle is not one that the runtime gave out.");
  return nullptr;
}

}  // namespace npu_sim

using namespace npu_sim;

void npuSimInstall(const NpuSimChip* chip, int32_t physical_devices) {
  TheMachine().chip = *chip;
  TheMachine().physical_devices = physical_devices;
}

const NpuSimChip* npuSimChip() { return &TheMachine().chip; }

aclError aclInit(const char*) { return ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }
const char* aclrtGetSocName() { return TheMachine().chip.name; }

const char* aclGetRecentErrMsg() {
  thread_local std::string handed_out;
  handed_out = std::exchange(recent_error, {});
  return handed_out.c_str();
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  Lock lock(TheMachine().mutex);
  *count = VisibleDevices().size();
  if (*count > 0) return ACL_SUCCESS;
  return Fail(ACL_ERROR_RT_NO_DEVICE,
              "ASCEND_RT_VISIBLE_DEVICES shows no device. List ids in ascending order, each once.");
}

aclError aclrtSetDevice(int32_t index) {
  Lock lock(TheMachine().mutex);
  Device* device = FindDevice(index);
  if (!device) return ACL_ERROR_RT_INVALID_DEVICEID;
  device->active = true;
  current_device = index;
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* index) {
  if (current_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *index = current_device;
  return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t index) { return CheckDevice(index); }

aclError aclrtGetPrimaryCtxState(int32_t index, uint32_t*, int32_t* active) {
  Lock lock(TheMachine().mutex);
  const Device* device = FindDevice(index);
  if (!device) return ACL_ERROR_RT_INVALID_DEVICEID;
  *active = device->active;
  return ACL_SUCCESS;
}

// A device has one context, so the device stands for it.
aclError aclrtGetCurrentContext(aclrtContext* context) {
  Lock lock(TheMachine().mutex);
  *context = CurrentDevice();
  return *context ? ACL_SUCCESS : ACL_ERROR_RT_CONTEXT_NULL;
}

// A device has only the one context.
aclError aclrtCreateContext(aclrtContext* context, int32_t index) {
  const aclError error = aclrtSetDevice(index);
  return error ? error : aclrtGetCurrentContext(context);
}

aclError aclrtDestroyContext(aclrtContext) { return ACL_SUCCESS; }

aclError aclrtSetCurrentContext(aclrtContext context) {
  if (!context) return Fail(ACL_ERROR_RT_CONTEXT_NULL, "The context is null.");
  current_device = static_cast<Device*>(context)->streams.front().device;
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t index, aclDeviceInfo what, int64_t* value) {
  const NpuSimChip& chip = TheMachine().chip;
  switch (what) {
    case ACL_DEVICE_INFO_AI_CORE_NUM:
      *value = chip.cube_cores;
      break;
    case ACL_DEVICE_INFO_VECTOR_CORE_NUM:
      *value = chip.vector_cores;
      break;
    case ACL_DEVICE_INFO_L2_SIZE:
      *value = chip.l2_bytes;
      break;
    default:
      return Fail(ACL_ERROR_INVALID_PARAM, "That device capability is not simulated.");
  }
  return CheckDevice(index);
}

aclError aclrtGetHardwareSyncAddr(void** address) { return aclrtGetCurrentContext(address); }

aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t index, int32_t peer) {
  *can = index != peer;
  return std::max(CheckDevice(index), CheckDevice(peer));
}

aclError aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t) { return CheckDevice(peer); }
