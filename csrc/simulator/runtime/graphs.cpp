// Graph capture and replay. A replay runs the tasks in the order in which they were captured.
#include <algorithm>
#include <utility>

#include "state.h"

namespace npu_sim {
namespace {

thread_local aclmdlRICaptureMode thread_capture_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

}  // namespace

aclError CheckSynchronousCallAllowed(const char* call) {
  if (CurrentIndex() < 0 || thread_capture_mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) {
    return ACL_SUCCESS;
  }
  for (const Stream& stream : CurrentDevice()->streams) {
    const Graph* graph = stream.capture.get();
    if (!graph || graph->mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED) continue;
    const bool binds_all_threads = graph->mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL &&
                                   thread_capture_mode == ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
    if (binds_all_threads || graph->thread == std::this_thread::get_id()) {
      return Fail(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT,
                  std::string(call) + " is not allowed while a graph is being captured. " +
                      "Move it outside.");
    }
  }
  return ACL_SUCCESS;
}

// Waiting for a captured event draws the stream into the capture.
aclError WaitInCapture(Stream& stream, const Marker& marker) {
  const std::shared_ptr<Graph> graph = marker.graph.lock();
  if (!graph || (stream.capture && stream.capture != graph) ||
      stream.device != graph->origin->device) {
    return Fail(ACL_ERROR_RT_CAPTURE_DEPENDENCY,
                "A captured stream can wait only for events recorded in the same capture.");
  }
  stream.capture = graph;
  for (const auto& [other, tasks] : marker.progress) {
    stream.progress[other] = std::max(stream.progress[other], tasks);
  }
  return ACL_SUCCESS;
}

}  // namespace npu_sim

using namespace npu_sim;

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureBegin(aclrtStream handle, aclmdlRICaptureMode mode) {
  if (!handle) return Fail(ACL_ERROR_RT_PARAM_INVALID, "The default stream cannot be captured.");
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  if (stream->capture) return Fail(ACL_ERROR_RT_STREAM_CAPTURED, "The stream is being captured.");
  stream->capture = std::make_shared<Graph>(Graph{stream, mode, std::this_thread::get_id()});
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream handle, aclmdlRICaptureStatus* status,
                                aclmdlRI* graph) {
  Lock lock(TheMachine().mutex);
  const Stream* stream = FindStream(handle);
  if (!stream) return ACL_ERROR_RT_PARAM_INVALID;
  if (graph) *graph = stream->capture.get();
  if (status) {
    *status =
        stream->capture ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  }
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* result) {
  std::shared_ptr<Graph> graph;  // Declared first, so that it is released after the lock.
  Lock lock(TheMachine().mutex);
  Stream* origin = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(origin)) return error;
  graph = origin->capture;
  if (!graph) return Fail(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "The stream is not being captured.");
  if (graph->origin != origin) {
    return Fail(ACL_ERROR_RT_STREAM_CAPTURE_UNMATCHED, "End a capture on the stream it began on.");
  }
  Progress joined = origin->progress;
  bool unjoined = false;
  for (Stream& stream : CurrentDevice()->streams) {
    if (stream.capture != graph) continue;
    unjoined |= stream.progress[&stream] > joined[&stream];
    stream.capture = nullptr;
    stream.progress.clear();
  }
  if (unjoined) {
    return Fail(ACL_ERROR_RT_STREAM_UNJOINED,
                "A side stream has captured work that the capturing stream never waits for.");
  }
  TheMachine().graphs[graph.get()] = graph;
  *result = graph.get();
  return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI handle, aclrtStream stream_handle) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(stream_handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  const auto found = TheMachine().graphs.find(handle);
  if (found == TheMachine().graphs.end()) {
    return Fail(ACL_ERROR_RT_PARAM_INVALID, "The graph is unfinished or destroyed.");
  }
  if (const aclError error = CheckOwnedByCurrentDevice(found->second->origin)) return error;
  if (stream->capture) {
    return Fail(ACL_ERROR_RT_STREAM_CAPTURED, "A graph cannot be replayed into a capture.");
  }
  CurrentDevice()->host_ns += kLaunchNs;
  for (const std::shared_ptr<Task>& task : found->second->tasks) Submit(*stream, {task});
  lock.unlock();
  WaitForRoom(*stream);
  return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI handle) {
  Lock lock(TheMachine().mutex);
  const auto graph = TheMachine().graphs.extract(handle);
  lock.unlock();
  return graph ? ACL_SUCCESS : Fail(ACL_ERROR_RT_PARAM_INVALID, "There is no such graph.");
}
