// What the simulated runtime offers beyond CANN's C interface.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

// What starting a kernel costs. simulator/clock/launch.py has the rule and the figures.
struct NpuSimLaunchCost {
  double fixed_ns, cube_core_ns, vector_core_ns, mixed_ns;
};

// How fast global memory is. simulator/clock/memory.py has the rule and the figures.
struct NpuSimMemoryRates {
  double transfer_mhz, miss_ns, l2_gb_s, conflict_slowdown, hbm_efficiency, most_fill_gb_s, overlap;
};

struct NpuSimChip {
  char name[64];
  int32_t arch;
  int32_t cube_cores;
  int32_t vector_cores;
  int32_t mhz;
  int64_t l1_bytes;
  int64_t l0a_bytes;
  int64_t l0b_bytes;
  int64_t l0c_bytes;
  int64_t ub_bytes;
  int64_t bias_table_bytes;
  int64_t fixpipe_buffer_bytes;
  int64_t l2_bytes;
  int64_t hbm_bytes;
  double hbm_gb_s;
  NpuSimLaunchCost launch;
  double gap_ns;  // From the end of a task to the earliest start of its stream's next.
  NpuSimMemoryRates memory;
};

// One execution of a task. The runtime fills in `device` and `timing_only`, and the task the rest.
struct NpuSimRun {
  int32_t device;
  bool timing_only;  // Only the duration is wanted, so arithmetic may be skipped.
  double duration_ns;
  char error[4096];
  uint32_t mixed_block_limit;  // From the runtime: the blocks that a core limit leaves room for.
  uint32_t blocks;             // From an Ascend C kernel: the blocks that it launched.
  uint32_t cube_cores, vector_cores;  // From any kernel: the cores that it started.
  int64_t note;                       // From the task, for a profile: 0, or a number of its own.
};

// Work for a stream. A task captured in a graph runs once for each replay.
struct NpuSimTask {
  const char* name;
  void* state;
  bool (*run)(void* state, NpuSimRun* run);  // False puts the device in error.
  void (*release)(void* state);
};

// What goes wrong on purpose. A text aims at the tasks whose name contains it; null aims at none.
struct NpuSimFaults {
  const char* crash;
  const char* hang;
  const char* error;
  const char* slow;
  int64_t memory_bytes;  // Negative for no cap.
  double jitter;
  double slow_share;
  double slow_factor;
  uint64_t seed;
};

// Describes the machine, before any other call.
void npuSimInstall(const NpuSimChip* chip, int32_t physical_devices);
const NpuSimChip* npuSimChip();

// Queues `task` on an aclrtStream, copies its name and takes over its state. Returns an aclError.
int npuSimLaunch(void* stream, const NpuSimTask* task);

// The same, from torch_npu's task queue on the current device, a tenth of a second late.
int npuSimLaunchLate(void* stream, const NpuSimTask* task);
// torch_npu has a thread for each device that polls with sleeps of 1 µs, and takes a third of a
// core from the simulation. This lets that of the current device oversleep.
int npuSimCalmReleaseThread(void);

// While set, the tasks that this thread launches are only timed. Other threads' still compute.
void npuSimSetResultsUnused(bool unused);

// Finds the device allocation that holds `address`.
bool npuSimFindAllocation(const void* address, int32_t* device, void** base, size_t* bytes);

// Zeroes device memory now, from inside a task. Whole pages are dropped rather than written.
void npuSimZero(void* address, size_t bytes);

// Each of the calls below first runs all queued tasks. None of them moves the host's clock.
void npuSimSetFaults(const NpuSimFaults* faults);
void npuSimSetTimingOnly(bool timing_only);
void npuSimClearError(int32_t device);

// A task that ran while a profile was being taken.
struct NpuSimProfiledTask {
  const char* name;
  int32_t device, stream;
  int64_t start_ns, duration_ns, note;
  uint32_t cube_cores, vector_cores;
};

// Reports the tasks that were kept since the last call, and sets whether to keep the next ones.
void npuSimProfile(bool keep, void (*report)(const NpuSimProfiledTask* task));

// Reports the executions of each task name, and of Ascend C kernels by their number of blocks.
// False if the device is not visible.
bool npuSimReadCounters(int32_t device, void (*report)(const char* name, int64_t launches),
                        void (*report_blocks)(uint32_t blocks, int64_t launches), int64_t* busy_ns,
                        int64_t* allocated_bytes);
}
