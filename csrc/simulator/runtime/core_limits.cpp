// Limits on the cores that work may use. A stream's overrides its device's, and that the chip's.
#include <algorithm>

#include "state.h"

namespace npu_sim {
namespace {

thread_local const Stream* stream_of_thread = nullptr;

uint32_t CoresOfChip(aclrtDevResLimitType type) {
  const NpuSimChip& chip = TheMachine().chip;
  return type == ACL_RT_DEV_RES_CUBE_CORE ? chip.cube_cores : chip.vector_cores;
}

uint32_t Limit(const Device& device, const Stream* stream, aclrtDevResLimitType type) {
  if (stream && stream->core_limits.count(type)) return stream->core_limits.at(type);
  return device.core_limits.count(type) ? device.core_limits.at(type) : CoresOfChip(type);
}

template <typename Owner>
aclError SetLimit(Owner* owner, aclrtDevResLimitType type, uint32_t value) {
  if (!owner) return ACL_ERROR_RT_PARAM_INVALID;
  if (value > CoresOfChip(type)) {
    return Fail(ACL_ERROR_RT_PARAM_INVALID, "The limit is " + std::to_string(value) +
                                                " cores, but the chip has " +
                                                std::to_string(CoresOfChip(type)) + ".");
  }
  owner->core_limits[type] = value;
  return ACL_SUCCESS;
}

template <typename Owner>
aclError ResetLimits(Owner* owner) {
  if (!owner) return ACL_ERROR_RT_PARAM_INVALID;
  owner->core_limits.clear();
  return ACL_SUCCESS;
}

}  // namespace

uint32_t MixedBlockLimit(const Stream& stream) {
  const Device& device = TheMachine().devices[stream.device];
  if (device.core_limits.empty() && stream.core_limits.empty()) return UINT32_MAX;
  return std::min(Limit(device, &stream, ACL_RT_DEV_RES_CUBE_CORE),
                  Limit(device, &stream, ACL_RT_DEV_RES_VECTOR_CORE) / 2);
}

}  // namespace npu_sim

using namespace npu_sim;

aclError aclrtSetDeviceResLimit(int32_t index, aclrtDevResLimitType type, uint32_t value) {
  Lock lock(TheMachine().mutex);
  return SetLimit(FindDevice(index), type, value);
}

aclError aclrtResetDeviceResLimit(int32_t index) {
  Lock lock(TheMachine().mutex);
  return ResetLimits(FindDevice(index));
}

aclError aclrtGetDeviceResLimit(int32_t index, aclrtDevResLimitType type, uint32_t* value) {
  Lock lock(TheMachine().mutex);
  const Device* device = FindDevice(index);
  if (!device) return ACL_ERROR_RT_INVALID_DEVICEID;
  *value = Limit(*device, nullptr, type);
  return ACL_SUCCESS;
}

aclError aclrtSetStreamResLimit(aclrtStream handle, aclrtDevResLimitType type, uint32_t value) {
  Lock lock(TheMachine().mutex);
  return SetLimit(FindStream(handle), type, value);
}

aclError aclrtResetStreamResLimit(aclrtStream handle) {
  Lock lock(TheMachine().mutex);
  return ResetLimits(FindStream(handle));
}

aclError aclrtGetStreamResLimit(aclrtStream handle, aclrtDevResLimitType type, uint32_t* value) {
  Lock lock(TheMachine().mutex);
  const Stream* stream = FindStream(handle);
  if (!stream) return ACL_ERROR_RT_PARAM_INVALID;
  *value = Limit(TheMachine().devices[stream->device], stream, type);
  return ACL_SUCCESS;
}

aclError aclrtUseStreamResInCurrentThread(aclrtStream handle) {
  Lock lock(TheMachine().mutex);
  stream_of_thread = FindStream(handle);
  return stream_of_thread ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}

aclError aclrtUnuseStreamResInCurrentThread(aclrtStream handle) {
  Lock lock(TheMachine().mutex);
  if (stream_of_thread == FindStream(handle)) stream_of_thread = nullptr;
  return ACL_SUCCESS;
}

aclError aclrtGetResInCurrentThread(aclrtDevResLimitType type, uint32_t* value) {
  Lock lock(TheMachine().mutex);
  const Device* device = CurrentDevice();
  *value = device ? Limit(*device, stream_of_thread, type) : CoresOfChip(type);
  return ACL_SUCCESS;
}
