// Streams and events, and how waiting for them moves the host's clock.
#include <algorithm>

#include "state.h"

using namespace npu_sim;

namespace {

// torch_npu has a task queue for each device, so it may destroy an event from one while a wait for
// that event is still in another. Destroyed events therefore stay usable for a while.
constexpr size_t kDestroyedEventsKept = 8192;

Event* FindEvent(aclrtEvent handle) {
  const auto found = TheMachine().events.find(handle);
  if (found != TheMachine().events.end()) return &found->second;
  Fail(ACL_ERROR_RT_PARAM_INVALID, "The event was never created, or has been destroyed.");
  return nullptr;
}

aclError RefuseCaptured(aclError code, const std::string& call) {
  return Fail(code, call + " is not allowed while a graph is being captured. Move it outside.");
}

bool IsBeingCaptured(const Marker& marker) {
  const std::shared_ptr<Graph> graph = marker.graph.lock();
  return graph && graph->origin->capture == graph;
}

// When work ends that is stuck behind a wait.
constexpr int64_t kNever = INT64_MAX;

aclError FinishWaiting(Device& device, int64_t until_ns) {
  if (until_ns == kNever) {
    return Fail(ACL_ERROR_RT_WAIT_TIMEOUT,
                "A stream waits for an external event that no queued work records. "
                "Record it before synchronising.");
  }
  device.host_ns = std::max(device.host_ns, until_ns) + kSynchroniseNs;
  return StickyError(device);
}

// Each query that finds work unfinished makes the next cost double, so polling soon ends.
bool Poll(Device& device, int64_t finished_ns) {
  device.host_ns += device.next_query_ns;
  const bool finished = finished_ns <= device.host_ns;
  device.next_query_ns = finished || finished_ns == kNever ? kQueryNs : 2 * device.next_query_ns;
  return finished;
}

// Runs a stream's tasks, then calls `answer` under the lock.
template <typename Answer>
aclError AskAboutStream(aclrtStream handle, const char* call, Answer answer) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(handle);
  if (!stream) return ACL_ERROR_RT_PARAM_INVALID;
  if (stream->capture) return RefuseCaptured(ACL_ERROR_RT_STREAM_CAPTURED, call);
  lock.unlock();
  const bool finished = RunStream(*stream);
  lock.lock();
  return answer(TheMachine().devices[stream->device], finished ? stream->finished_ns : kNever);
}

// The same for an event. One that was never recorded, or only in a graph, counts as complete.
template <typename Answer>
aclError AskAboutEvent(aclrtEvent handle, const char* call, Answer answer) {
  Lock lock(TheMachine().mutex);
  const Event* event = FindEvent(handle);
  if (!event) return ACL_ERROR_RT_PARAM_INVALID;
  const std::shared_ptr<Marker> marker = event->marker;
  if (marker && IsBeingCaptured(*marker)) return RefuseCaptured(ACL_ERROR_RT_EVENT_CAPTURED, call);
  if (!marker || marker->captured) return ACL_SUCCESS;
  lock.unlock();
  // What the task queue still holds has been asked for, so the host's clock must include it.
  DrainTaskQueue(marker->stream->device);
  const bool reached = RunUntil(*marker);
  lock.lock();
  return answer(TheMachine().devices[marker->stream->device],
                reached ? marker->time_ns.value_or(0) : kNever);
}

aclError ReadTime(aclrtEvent handle, int64_t* time_ns) {
  Lock lock(TheMachine().mutex);
  if (!FindEvent(handle)) return ACL_ERROR_RT_PARAM_INVALID;
  const Event& event = *FindEvent(handle);
  if (!(event.flags & ACL_EVENT_TIME_LINE)) {
    return Fail(ACL_ERROR_RT_PARAM_INVALID, "The event keeps no time. Enable timing on it.");
  }
  if (!event.marker || !event.marker->time_ns) {
    return Fail(ACL_ERROR_RT_EVENT_NOT_COMPLETE,
                "The event has no time. Record it outside any capture, and synchronise it.");
  }
  *time_ns = *event.marker->time_ns;
  return ACL_SUCCESS;
}

}  // namespace

aclError aclrtCreateStream(aclrtStream* handle) {
  Lock lock(TheMachine().mutex);
  Device* device = CurrentDevice();
  if (!device) return ACL_ERROR_RT_CONTEXT_NULL;
  Stream& stream = device->streams.emplace_back();
  stream.device = CurrentIndex();
  stream.id = device->streams.size() - 1;
  *handle = TheMachine().streams[&stream] = &stream;
  return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* handle, uint32_t, uint32_t) {
  return aclrtCreateStream(handle);
}

aclError aclrtDestroyStream(aclrtStream handle) {
  Lock lock(TheMachine().mutex);
  return TheMachine().streams.erase(handle) ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}

aclError aclrtDestroyStreamForce(aclrtStream handle) { return aclrtDestroyStream(handle); }

aclError aclrtStreamGetId(aclrtStream handle, int32_t* id) {
  Lock lock(TheMachine().mutex);
  const Stream* stream = FindStream(handle);
  if (!stream) return ACL_ERROR_RT_PARAM_INVALID;
  *id = stream->id;
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
  return AskAboutStream(handle, "Synchronising a stream", FinishWaiting);
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t) {
  return aclrtSynchronizeStream(handle);
}

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  return AskAboutStream(handle, "Querying a stream", [&](Device& device, int64_t finished_ns) {
    *status = Poll(device, finished_ns) ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
    return StickyError(device);
  });
}

aclError aclrtSynchronizeDevice() {
  Lock lock(TheMachine().mutex);
  Device* device = CurrentDevice();
  if (!device) return ACL_ERROR_RT_CONTEXT_NULL;
  for (const Stream& stream : device->streams) {
    if (stream.capture) return RefuseCaptured(ACL_ERROR_RT_STREAM_CAPTURED, "Synchronising");
  }
  lock.unlock();
  int64_t finished_ns = RunDevice(CurrentIndex()) ? 0 : kNever;
  lock.lock();
  for (const Stream& stream : device->streams) {
    finished_ns = std::max(finished_ns, stream.finished_ns);
  }
  return FinishWaiting(*device, finished_ns);
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

aclError aclrtCreateEventExWithFlag(aclrtEvent* handle, uint32_t flags) {
  // torch_npu makes its external events of aclrtValueWait and aclrtValueWrite, not of this flag.
  if (flags == ACL_EVENT_EXTERNAL || flags == ACL_EVENT_IPC) {
    return Fail(ACL_ERROR_API_NOT_SUPPORT,
                "ACL_EVENT_EXTERNAL and interprocess events are not simulated.");
  }
  Lock lock(TheMachine().mutex);
  *handle = reinterpret_cast<aclrtEvent>(++TheMachine().events_created);
  TheMachine().events[*handle].flags = flags;
  return ACL_SUCCESS;
}

aclError aclrtCreateEventWithFlag(aclrtEvent* handle, uint32_t flags) {
  return aclrtCreateEventExWithFlag(handle, flags);
}

aclError aclrtDestroyEvent(aclrtEvent handle) {
  Machine& machine = TheMachine();
  Lock lock(machine.mutex);
  if (!FindEvent(handle)) return ACL_ERROR_RT_PARAM_INVALID;
  machine.destroyed_events.push_back(handle);
  if (machine.destroyed_events.size() > kDestroyedEventsKept) {
    machine.events.erase(machine.destroyed_events.front());
    machine.destroyed_events.pop_front();
  }
  return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream_handle) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(stream_handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  Event* event = FindEvent(handle);
  if (!event) return ACL_ERROR_RT_PARAM_INVALID;
  const auto marker = std::make_shared<Marker>(
      Marker{stream, std::nullopt, stream->capture != nullptr, stream->capture, stream->progress});
  event->marker = marker;
  if (!stream->capture) {
    CurrentDevice()->host_ns += kEventNs;
    Submit(*stream, {nullptr, marker});
  }
  return ACL_SUCCESS;
}

aclError aclrtStreamWaitEvent(aclrtStream stream_handle, aclrtEvent handle) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(stream_handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  const Event* event = FindEvent(handle);
  if (!event) return ACL_ERROR_RT_PARAM_INVALID;
  const std::shared_ptr<Marker> marker = event->marker;
  if (!marker) return ACL_SUCCESS;
  if (stream->capture || IsBeingCaptured(*marker)) return WaitInCapture(*stream, *marker);
  if (!marker->captured) {
    CurrentDevice()->host_ns += kEventNs;
    Submit(*stream, {nullptr, nullptr, marker});
  }
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
  return AskAboutEvent(handle, "Synchronising an event", FinishWaiting);
}

aclError aclrtQueryEventStatus(aclrtEvent handle, aclrtEventRecordedStatus* status) {
  *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return AskAboutEvent(handle, "Querying an event", [&](Device& device, int64_t time_ns) {
    if (!Poll(device, time_ns)) *status = ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return StickyError(device);
  });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  int64_t start_ns = 0, end_ns = 0;
  if (const aclError error = ReadTime(start, &start_ns)) return error;
  if (const aclError error = ReadTime(end, &end_ns)) return error;
  *milliseconds = (end_ns - start_ns) / 1e6;
  return ACL_SUCCESS;
}

aclError aclrtEventGetTimestamp(aclrtEvent handle, uint64_t* microseconds) {
  int64_t time_ns = 0;
  const aclError error = ReadTime(handle, &time_ns);
  *microseconds = time_ns / 1000;
  return error;
}
