// Runs queued work, as late as the rules allow: a task runs only when the host asks about it, or
// about something that waits for it. So a missing wait gives the same wrong answer on every run.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "state.h"

namespace npu_sim {
namespace {

// The host blocks when this many entries wait on one stream.
constexpr size_t kStreamDepth = 2048;

thread_local bool inside_task = false;

volatile std::sig_atomic_t interrupted = 0;

// One thread at a time runs tasks. Ctrl-C is held back meanwhile, since Python would raise it
// inside a task, where it would pass for a device error. A second one ends the process.
class Turn {
 public:
  Turn() : lock_(Mutex(), std::try_to_lock) {
    // The thread whose turn it is may need Python for a task.
    if (!lock_) WithoutInterpreterLock([this] { lock_.lock(); });
    sigaction(SIGINT, nullptr, &handler_);
    if (handler_.sa_handler == SIG_IGN || handler_.sa_handler == SIG_DFL) return;
    struct sigaction hold = {};
    hold.sa_handler = [](int) { interrupted = 1; };
    hold.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(SIGINT, &hold, nullptr);
  }

  ~Turn() {
    sigaction(SIGINT, &handler_, nullptr);
    if (interrupted) std::raise(SIGINT);
    interrupted = 0;
  }

 private:
  static std::mutex& Mutex() {
    static std::mutex& mutex = *new std::mutex;
    return mutex;
  }
  Lock lock_;
  struct sigaction handler_;
};

bool Aims(const std::optional<std::string>& fault, const Task& task) {
  for (size_t from = 0; fault && from <= fault->size();) {
    const size_t end = std::min(fault->find('|', from), fault->size());
    if (task.name.find(fault->data() + from, 0, end - from) != std::string::npos) return true;
    from = end + 1;
  }
  return false;
}

[[noreturn]] void Crash() {
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  std::signal(SIGSEGV, SIG_DFL);
  std::raise(SIGSEGV);
  std::abort();
}

void Steer(Stream& stream, const Item& item, Lock& lock) {
  NpuSimRun run{};
  lock.unlock();
  item.task->calls.run(item.task->calls.state, &run);
  lock.lock();
  int64_t& free_at_ns = TheMachine().devices[stream.device].free_at_ns;
  free_at_ns = stream.finished_ns = std::max({stream.finished_ns, item.submitted_ns, free_at_ns});
}

void Execute(Stream& stream, const Item& item, Lock& lock) {
  Machine& machine = TheMachine();
  Device& device = machine.devices[stream.device];
  const Task& task = item.task->update ? *item.task->update : *item.task;
  if (!device.error.empty()) return;
  if (!task.is_work) return Steer(stream, item, lock);
  if (Aims(machine.faults.crash, task)) Crash();
  if (Aims(machine.faults.error, task)) {
    device.error = task.name + " failed: a simulated fault was asked for.";
    return;
  }
  const bool hangs = Aims(machine.faults.hang, task);
  NpuSimRun run{stream.device, machine.timing_only || task.timing_only, 0, {}};
  run.mixed_block_limit = task.mixed_block_limit;

  lock.unlock();
  if (hangs) {
    WithoutInterpreterLock([] {
      for (;;) pause();
    });
  }
  inside_task = true;
  const bool succeeded = task.calls.run(task.calls.state, &run);
  inside_task = false;
  lock.lock();

  if (!succeeded) device.error = task.name + " failed: " + run.error;
  // A task takes the whole chip, so tasks of different streams do not overlap.
  const double slowdown = Aims(machine.faults.slow, task) ? machine.faults.slow_factor : 1;
  const int64_t duration = AddNoise(run.duration_ns * slowdown);
  const int64_t start =
      std::max({stream.finished_ns + stream.gap_ns, item.submitted_ns, device.free_at_ns});
  device.free_at_ns = stream.finished_ns = start + duration;
  stream.gap_ns = machine.chip.gap_ns;
  if (machine.profiling) {
    machine.profile.push_back({task.name,
                               {nullptr, stream.device, stream.id, start, duration, run.note,
                                run.cube_cores, run.vector_cores}});
  }
  device.busy_ns += duration;
  ++device.launches[task.name];
  if (run.blocks) ++device.launches_by_blocks[run.blocks];
}

using Condition = std::function<bool()>;
bool Advance(Stream& stream, const Condition& enough);

// Runs as little of other streams as ends a wait for a word of memory.
bool RunWriters(Stream& stream, const Task& wait, Lock& lock) {
  Device& device = TheMachine().devices[stream.device];
  const Condition over = [&] { return !device.error.empty() || wait.wait_is_over(); };
  const auto writes = [&](const Item& item) {
    return item.task && item.task->word == wait.word && !item.task->wait_is_over;
  };
  for (size_t index = 0; index < device.streams.size() && !over(); ++index) {
    Stream& other = device.streams[index];
    if (std::none_of(other.items.begin(), other.items.end(), writes)) continue;
    lock.unlock();
    Advance(other, over);
    lock.lock();
  }
  return over();
}

// Runs what the first entry of `stream` waits for. False if the entry still cannot start.
bool ClearTheWay(Stream& stream, Lock& lock) {
  if (stream.waiting) return false;
  const Item& next = stream.items.front();
  bool clear = true;
  stream.waiting = true;
  if (const Marker* marker = next.wait.get()) {
    lock.unlock();
    clear = Advance(*marker->stream, [&] { return marker->time_ns.has_value(); });
    lock.lock();
  } else if (next.task && next.task->wait_is_over) {
    clear = RunWriters(stream, *next.task, lock);
  }
  stream.waiting = false;
  return clear;
}

// Runs the entries of `stream`, and all that they wait for, until it is empty or `enough`.
bool Advance(Stream& stream, const Condition& enough) {
  for (;;) {
    Item item;  // Declared first, so that it is released after the lock.
    Lock lock(TheMachine().mutex);
    if (stream.items.empty() || enough()) return true;
    if (!ClearTheWay(stream, lock)) return false;
    item = std::move(stream.items.front());
    stream.items.pop_front();
    if (item.task) {
      Execute(stream, item, lock);
    } else if (item.record) {
      stream.gap_ns = 0;  // So events around one task give its duration.
      item.record->time_ns = stream.finished_ns = std::max(stream.finished_ns, item.submitted_ns);
    } else {
      stream.finished_ns = std::max(stream.finished_ns, item.wait->time_ns.value_or(0));
    }
  }
}

bool TakeTurn(Stream& stream, const Condition& enough) {
  if (inside_task) return true;  // A destructor that Python ran in the middle of a task.
  Turn turn;
  return Advance(stream, enough);
}

}  // namespace

bool RunStream(Stream& stream) {
  return TakeTurn(stream, [] { return false; });
}

bool RunUntil(const Marker& marker) {
  return TakeTurn(*marker.stream, [&] { return marker.time_ns.has_value(); });
}

bool RunDevice(int32_t index) {
  std::vector<Stream*> streams;
  Lock lock(TheMachine().mutex);
  for (Stream& stream : TheMachine().devices[index].streams) streams.push_back(&stream);
  // The stream used last goes first: that is the order in which a missing wait shows.
  std::stable_sort(streams.begin(), streams.end(), [](const Stream* a, const Stream* b) {
    return a->last_submitted_ns > b->last_submitted_ns;
  });
  lock.unlock();
  bool finished = true;
  for (Stream* stream : streams) finished &= RunStream(*stream);
  return finished;
}

void RunEverything() {
  Lock lock(TheMachine().mutex);
  const int32_t count = TheMachine().devices.size();
  lock.unlock();
  for (int32_t index = 0; index < count; ++index) RunDevice(index);
}

void WaitForRoom(Stream& stream) {
  Lock lock(TheMachine().mutex);
  if (stream.items.size() <= kStreamDepth) return;
  lock.unlock();
  TakeTurn(stream, [&] { return stream.items.size() <= kStreamDepth; });
  lock.lock();
  Device& device = TheMachine().devices[stream.device];
  device.host_ns = std::max(device.host_ns, stream.finished_ns);
}

void Submit(Stream& stream, Item item) {
  Device& device = TheMachine().devices[stream.device];
  device.next_query_ns = kQueryNs;
  item.submitted_ns = stream.last_submitted_ns = device.host_ns;
  stream.items.push_back(std::move(item));
}

aclError CheckOwnedByCurrentDevice(const Stream* stream) {
  if (!CurrentDevice()) return ACL_ERROR_RT_CONTEXT_NULL;
  if (!stream) return ACL_ERROR_RT_PARAM_INVALID;
  if (stream->device == CurrentIndex()) return ACL_SUCCESS;
  return Fail(ACL_ERROR_RT_STREAM_CONTEXT,
              "The stream belongs to device " + std::to_string(stream->device) + ", but device " +
                  std::to_string(CurrentIndex()) + " is current. Set the stream's device first.");
}

aclError StickyError(const Device& device) {
  return device.error.empty() ? ACL_SUCCESS : Fail(ACL_ERROR_RT_AICORE_EXCEPTION, device.error);
}

aclError Launch(aclrtStream handle, std::shared_ptr<Task> task, bool may_block) {
  Lock lock(TheMachine().mutex);
  Stream* stream = FindStream(handle);
  if (const aclError error = CheckOwnedByCurrentDevice(stream)) return error;
  task->mixed_block_limit = MixedBlockLimit(*stream);
  if (stream->to_update) return SubmitUpdate(*stream, task);
  if (stream->capture) {
    if (const aclError error = JoinOpenGroup(*stream, task)) return error;
    stream->capture->tasks.push_back(std::move(task));
    ++stream->progress[stream];
    return ACL_SUCCESS;
  }
  CurrentDevice()->host_ns += task->is_work ? kLaunchNs : kEventNs;
  Submit(*stream, {std::move(task)});
  lock.unlock();
  if (may_block) WaitForRoom(*stream);
  return ACL_SUCCESS;
}

std::shared_ptr<Task> BuiltIn(const char* name, std::function<double()> run) {
  using Body = std::function<double()>;
  const NpuSimTask calls{name, new Body(std::move(run)),
                         [](void* body, NpuSimRun* result) {
                           result->duration_ns = (*static_cast<Body*>(body))();
                           return true;
                         },
                         [](void* body) { delete static_cast<Body*>(body); }};
  return std::make_shared<Task>(calls);
}

// torch_npu's queue thread makes these calls, and that thread must never run a task: the thread
// that waits for it keeps Python's lock.
aclError LaunchBuiltIn(aclrtStream handle, const char* name, std::function<double()> run) {
  return Launch(handle, BuiltIn(name, std::move(run)), false);
}

}  // namespace npu_sim

static thread_local bool results_unused = false;

void npuSimSetResultsUnused(bool unused) { results_unused = unused; }

int npuSimLaunch(void* stream, const NpuSimTask* calls) {
  auto task = std::make_shared<npu_sim::Task>(*calls);
  task->timing_only = results_unused;
  return npu_sim::Launch(stream, std::move(task), true);
}
