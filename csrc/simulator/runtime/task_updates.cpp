// Replacing tasks of a captured graph, and the waits on memory that order that with its replays.
#include "state.h"

namespace npu_sim {
namespace {

aclError Misused(const char* rule) { return Fail(ACL_ERROR_RT_PARAM_INVALID, rule); }

constexpr char kSameTasks[] = "An update must launch the same operators as its task group did.";

std::shared_ptr<Task> Steering(const char* name, std::function<void()> step) {
  const auto task = BuiltIn(name, [step = std::move(step)] { return step(), 0.0; });
  task->is_work = false;
  return task;
}

aclError LaunchOnWord(aclrtStream stream, const void* word, std::shared_ptr<Task> task) {
  int32_t device;
  void* base;
  size_t bytes;
  if (uintptr_t(word) % sizeof(uint64_t) || !npuSimFindAllocation(word, &device, &base, &bytes)) {
    return Misused("The value must lie in device memory, at a multiple of 8 bytes.");
  }
  task->word = word;
  return Launch(stream, std::move(task), false);
}

const TaskGroup* FindGroup(aclrtTaskGrp handle) {
  for (const auto& [_, graph] : TheMachine().graphs) {
    for (const TaskGroup& group : graph->groups) {
      if (&group == handle) return &group;
    }
  }
  return nullptr;
}

}  // namespace

aclError JoinOpenGroup(const Stream& stream, const std::shared_ptr<Task>& task) {
  Graph& graph = *stream.capture;
  if (!graph.grouping) return ACL_SUCCESS;
  if (graph.grouping != &stream || !task->is_work) {
    return Fail(ACL_ERROR_RT_TASK_TYPE_NOT_SUPPORT,
                "While a task group is open, a capture takes only operators on that stream.");
  }
  graph.groups.back().push_back(task);
  return ACL_SUCCESS;
}

// An update takes effect when its own stream reaches it.
aclError SubmitUpdate(Stream& stream, const std::shared_ptr<Task>& task) {
  std::deque<std::shared_ptr<Task>>& left = *stream.to_update;
  if (left.empty() || left.front()->name != task->name) return Misused(kSameTasks);
  TheMachine().devices[stream.device].host_ns += kLaunchNs;
  Submit(stream,
         {Steering("update", [captured = left.front(), task] { captured->update = task; })});
  left.pop_front();
  return ACL_SUCCESS;
}

}  // namespace npu_sim

using namespace npu_sim;

aclError aclrtValueWrite(void* word, uint64_t value, uint32_t flag, aclrtStream stream) {
  if (flag != 0) return Misused("The flag of aclrtValueWrite must be 0.");
  const auto write = [=] { *static_cast<uint64_t*>(word) = value; };
  return LaunchOnWord(stream, word, Steering("value write", write));
}

aclError aclrtValueWait(void* word, uint64_t value, uint32_t flag, aclrtStream stream) {
  if (flag != ACL_STREAM_WAIT_VALUE_EQ) {
    return Fail(ACL_ERROR_API_NOT_SUPPORT, "Only a wait for an equal value is simulated.");
  }
  const auto task = Steering("value wait", [] {});
  task->wait_is_over = [=] { return *static_cast<uint64_t*>(word) == value; };
  return LaunchOnWord(stream, word, task);
}

aclError aclmdlRICaptureTaskGrpBegin(aclrtStream handle) {
  Lock lock(TheMachine().mutex);
  const Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  if (!stream->capture) {
    return Fail(ACL_ERROR_RT_STREAM_NOT_CAPTURED, "A task group must be inside a capture.");
  }
  if (stream->capture->grouping) return Misused("A task group is open already.");
  stream->capture->grouping = stream;
  stream->capture->groups.emplace_back();
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskGrpEnd(aclrtStream handle, aclrtTaskGrp* group) {
  Lock lock(TheMachine().mutex);
  const Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  if (!stream->capture || stream->capture->grouping != stream) {
    return Misused("No task group is open on this stream.");
  }
  stream->capture->grouping = nullptr;
  *group = &stream->capture->groups.back();
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskUpdateBegin(aclrtStream handle, aclrtTaskGrp group_handle) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  if (stream->capture) {
    return Fail(ACL_ERROR_RT_STREAM_CAPTURED, "Update tasks on a stream that is not captured.");
  }
  if (stream->to_update) return Misused("An update is open on this stream already.");
  const TaskGroup* group = FindGroup(group_handle);
  if (!group) return Misused("The task group's graph is unfinished or destroyed.");
  stream->to_update.emplace(group->begin(), group->end());
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureTaskUpdateEnd(aclrtStream handle) {
  std::optional<std::deque<std::shared_ptr<Task>>> left;  // Released after the lock.
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  left.swap(stream->to_update);
  if (!left) return Misused("No update is open on this stream.");
  return left->empty() ? ACL_SUCCESS : Misused(kSameTasks);
}
