// The simulated machine: devices, their streams and the work that waits on them.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "acl/acl_rt.h"
#include "npu_sim.h"

namespace npu_sim {

// What a call costs on the host's simulated clock. These are assumptions, not measurements.
constexpr int64_t kLaunchNs = 10'000;
constexpr int64_t kEventNs = 5'000;
constexpr int64_t kQueryNs = 2'000;
constexpr int64_t kSynchroniseNs = 10'000;

struct Stream;
struct Graph;

struct Task {
  explicit Task(const NpuSimTask& calls) : name(calls.name), calls(calls) {}
  Task(const Task&) = delete;
  // Releasing may call into Python, so the last reference is never dropped under the lock.
  ~Task() {
    if (calls.release) calls.release(calls.state);
  }

  std::string name;
  NpuSimTask calls;
  bool timing_only = false;
  uint32_t mixed_block_limit = UINT32_MAX;  // As it stood at the launch.
  bool is_work = true;                      // False if it only steers a stream: not counted.
  std::shared_ptr<Task> update;             // What a graph runs in place of this task.
  // A task that waits for a word of device memory, or writes one.
  const void* word = nullptr;
  std::function<bool()> wait_is_over;
};

// Captured tasks that can be replaced later. Their graph owns the group.
using TaskGroup = std::vector<std::shared_ptr<Task>>;

using CoreLimits = std::map<aclrtDevResLimitType, uint32_t>;

// How many tasks of each captured stream are known to come before some point in a capture.
using Progress = std::map<const Stream*, int64_t>;

// One recording of an event.
struct Marker {
  Stream* stream = nullptr;
  std::optional<int64_t> time_ns;
  bool captured = false;
  std::weak_ptr<Graph> graph;
  Progress progress;
};

struct Event {
  uint32_t flags = 0;
  std::shared_ptr<Marker> marker;
};

// An entry of a stream: a task, the recording of an event, or a wait for one.
struct Item {
  std::shared_ptr<Task> task = nullptr;
  std::shared_ptr<Marker> record = nullptr;
  std::shared_ptr<Marker> wait = nullptr;
  int64_t submitted_ns = 0;
};

struct Graph {
  Stream* origin = nullptr;
  aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  std::vector<std::shared_ptr<Task>> tasks;
  std::deque<TaskGroup> groups;
  const Stream* grouping = nullptr;  // The stream whose tasks are joining the last group.
};

struct Stream {
  int32_t device = 0;
  int32_t id = 0;
  std::deque<Item> items;
  int64_t last_submitted_ns = 0;
  int64_t finished_ns = 0;
  int64_t gap_ns = 0;  // Before its next task can start.
  CoreLimits core_limits;
  std::shared_ptr<Graph> capture;
  Progress progress;
  std::optional<std::deque<std::shared_ptr<Task>>> to_update;  // Set while an update is open.
  bool waiting = false;  // Other streams are being run to let its first entry start.
};

struct Device {
  bool active = false;
  std::deque<Stream> streams;  // The first is the default stream.
  // Each device has its own host clock, so that threads serving two devices cannot race on one.
  int64_t host_ns = 0;
  int64_t next_query_ns = kQueryNs;
  int64_t free_at_ns = 0;
  int64_t busy_ns = 0;
  int64_t allocated_bytes = 0;
  CoreLimits core_limits;
  std::map<std::string, int64_t> launches;
  std::map<uint32_t, int64_t> launches_by_blocks;
  std::string error;
};

struct Allocation {
  size_t bytes;
  int32_t device;  // kPinnedHost for page-locked host memory.
};
constexpr int32_t kPinnedHost = -1;

struct Faults {
  std::optional<std::string> crash, hang, error, slow;
  int64_t memory_bytes = -1;
  double jitter = 0, slow_share = 0, slow_factor = 1;
  std::mt19937_64 random;
};

struct Machine {
  std::mutex mutex;  // Guards all of this. It is never held while a task runs.
  NpuSimChip chip{};
  int32_t physical_devices = 0;
  bool mask_read = false;
  std::deque<Device> devices;
  std::map<uintptr_t, Allocation> allocations;
  std::map<const void*, Stream*> streams;
  std::map<const void*, std::shared_ptr<Graph>> graphs;
  std::map<const void*, Event> events;  // A handle is a serial number, never given out twice.
  uintptr_t events_created = 0;
  std::deque<const void*> destroyed_events;
  Faults faults;
  bool timing_only = false;
  bool profiling = false;
  std::vector<std::pair<std::string, NpuSimProfiledTask>> profile;  // With each task's name.
};

using Lock = std::unique_lock<std::mutex>;

// devices.cpp
Machine& TheMachine();
aclError Fail(aclError code, std::string message);
// The next three need the lock. On failure they leave a message and return null.
Device* FindDevice(int64_t index);
Device* CurrentDevice();
Stream* FindStream(aclrtStream handle);
int32_t CurrentIndex();

// scheduler.cpp
aclError Launch(aclrtStream handle, std::shared_ptr<Task> task, bool may_block);
std::shared_ptr<Task> BuiltIn(const char* name, std::function<double()> run);
aclError LaunchBuiltIn(aclrtStream handle, const char* name, std::function<double()> run);
// Needs the lock.
void Submit(Stream& stream, Item item);
aclError CheckOwnedByCurrentDevice(const Stream* stream);
aclError StickyError(const Device& device);
// These run tasks, so the lock must be free. False means a wait that no queued work can end.
bool RunStream(Stream& stream);
bool RunUntil(const Marker& marker);
bool RunDevice(int32_t index);
void RunEverything();
void WaitForRoom(Stream& stream);

// graphs.cpp; both need the lock.
aclError CheckSynchronousCallAllowed(const char* call);
aclError WaitInCapture(Stream& stream, const Marker& marker);

// task_updates.cpp; both need the lock.
aclError JoinOpenGroup(const Stream& stream, const std::shared_ptr<Task>& task);
aclError SubmitUpdate(Stream& stream, const std::shared_ptr<Task>& task);

// core_limits.cpp; needs the lock.
uint32_t MixedBlockLimit(const Stream& stream);

// host_process.cpp
void DrainTaskQueue(int32_t device);
void WithoutInterpreterLock(const std::function<void()>& wait);

// control.cpp; needs the lock.
int64_t AddNoise(double duration_ns);

}  // namespace npu_sim
