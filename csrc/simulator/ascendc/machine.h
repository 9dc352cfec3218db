// The state of a running kernel.
//
// Each core runs its program in order on its own stack, and an instruction takes effect when it is
// issued. That is one of the schedules the hardware could choose; the race check shows that all
// others give the same result. Time is worked out afterwards, from the cores' traces.
#pragma once

#include <atomic>
#include <cstdlib>
#include <deque>
#include <functional>
#include <mutex>
#include <set>

#include "../runtime/npu_sim.h"
#include "../timing/rates.h"
#include "../timing/trace.h"
#include "auto_sync.h"
#include "queues.h"
#include "storage.h"

namespace AscendSim {

using npu_sim::kEventIds;
using npu_sim::kPipes;
using npu_sim::Step;

// For one core. An endless loop would otherwise fill the host's memory with its trace.
constexpr uint64_t kMostInstructions = uint64_t{1} << 26;

struct Options {
  bool checks, timing_only, timeline, auto_sync;
  npu_sim::Rates rates;
};

// An operand during one run.
struct GlobalRange : Operand {
  uint64_t start() const { return reinterpret_cast<uint64_t>(address); }
  std::unique_ptr<uint8_t, decltype(&std::free)> shadow{nullptr, std::free};
};

// Where an instruction's operand is on the host.
struct View {
  uint8_t* data;
  uint8_t* shadow;                     // Null if all of it is known, or the checks are off.
  const GlobalRange* range = nullptr;  // If it is in one of the launch's operands.
};

// A cross-core flag that one core has set, or that all of its senders have.
struct Signal {
  npu_sim::Meeting meeting;
  Origin origin;
  Frontier frontier;
};

// A value that a scalar pipe wrote to global memory, and what its core had done by then.
struct ScalarStore {
  static constexpr uint64_t kKeys = uint64_t{1} << 63;  // Apart from those of cross-core flags.
  Signal signal;
  uint64_t bytes;
};

// The scalar pipe's way to global memory.
struct DataCache {
  static constexpr uint64_t kLineBytes = 64;
  struct Seen {
    uint64_t key,
        work;  // Of the store that a poll found, and the other pipes' instructions by then.
  };
  std::set<uint64_t> invalidated;  // Lines that the next read takes from memory.
  std::set<uint64_t> dirty;        // Addresses that are still to be written back.
  std::map<uint64_t, Seen> polled;
  uint32_t idle_polls = 0;
};

struct Block;
struct Run;

struct Core {
  enum State : uint8_t { kNew, kRunning, kWaiting, kPolling, kFinished, kStopped };
  static constexpr int kL0CFractals = 256;

  Core(Run& run, Block& block, uint32_t block_index, int slot, npu_sim::Trace& trace);

  bool IsCube() const { return origin.slot == 0; }
  bool HasPipe(pipe_t pipe) const;

  // The cube moves whole fractals, and the reference's samples declare tensors without the padding.
  bool MayOverrun(Memory memory, Access::Mode mode) const {
    return run_is_direct && memory != Memory::kUb && memory != Memory::kNone &&
           (memory != Memory::kL1 || mode == Access::kRead);
  }

  // Puts the current instruction on a pipe. One that touches memory is started, before it does.
  void Use(pipe_t pipe);
  void Start(pipe_t pipe, bool in_order = false);
  // Checks an access and finds its bytes.
  __attribute__((always_inline)) View Read(Ref ref, const Shape& shape) {
    return Touch(ref, shape, Access::kRead, origin.slot);
  }
  __attribute__((always_inline)) View Write(Ref ref, const Shape& shape) {
    return Touch(ref, shape, Access::kWrite, origin.slot);
  }
  // An `alignment` of 0 asks for the memory's own.
  View Touch(Ref ref, const Shape& shape, Access::Mode mode, int ub_slot, uint32_t alignment = 0);
  View TouchGlobal(Ref ref, Shape shape, Access::Mode mode);
  bool IsAllocated(Ref ref, uint64_t bytes) const;
  void RequireAllocated(Ref ref, uint64_t bytes) const;
  // Reports bytes of this range that are still in a data cache which the access does not see.
  void CheckWrittenBack(uint64_t start, const Shape& shape, const GlobalRange* range);
  void CheckLocal(Buffer& buffer, Ref ref, Shape shape, Access::Mode mode);
  [[noreturn]] __attribute__((cold)) void FailLocal(Ref ref, uint64_t extent, uint64_t alignment,
                                                    Access::Mode mode) const;
  // A copy's write, which follows the atomic mode if it goes to global memory.
  View WriteOut(Ref ref, const Shape& shape);
  // Stores one run of such a write. `shadow` is null if all of it is known.
  void Store(const View& to, uint64_t offset, const uint8_t* data, const uint8_t* shadow,
             uint64_t bytes, bool atomic);
  bool IsAtomic(Ref ref) const {
    return ref.memory == Memory::kGm && registers.atomic != Atomic::kNone;
  }

  // Each instruction is charged once, in one of these ways.
  void Charge(float cycles, float latency = 0);
  void Charge(const npu_sim::GlobalPath& path, Ref global, const Shape& shape, bool converts);

  // All that this pipe has been given so far, and all that it has waited for.
  Frontier Completed(pipe_t pipe) const;
  void Learn(pipe_t pipe, const Frontier& frontier);
  void BarrierAll();
  void Set(pipe_t from, pipe_t to, int64_t id);
  void Wait(pipe_t from, pipe_t to, int64_t id);
  // A cube core's MTE2 may wait for a flag that is set later in the program. Its work is then kept.
  bool IsStalled() const { return stalled_event >= 0; }
  void Keep(std::function<void(Core&)> work) { kept.push_back({origin, std::move(work)}); }
  [[noreturn]] void FailStalled();
  // A flag that is set and awaited at once, inside an instruction, and takes no id.
  void Order(pipe_t from, pipe_t to);

  // Waits for the unit flags of L0C's fractals, and hands the fractals on if `flag` says so.
  void TakeUnits(uint64_t first, const Shape& fractals, int64_t flag);
  void ReleaseUnits(uint64_t first, const Shape& fractals, int64_t flag);

  void Report(Finding finding);
  void ReportLeftovers();
  [[noreturn]] void FailEndless();
  void Suspend(State why);

  Run& run;
  Block& block;
  const npu_sim::Rates& rates;
  npu_sim::Trace& trace;
  const bool checks, computes, atlas_a2, inserts_sync, run_is_direct;
  State state = kNew;
  Origin origin;  // The current instruction.
  Registers registers;
  uint64_t instructions = 0;
  std::vector<Origin> labels;  // Of the charged instructions, for a timeline.
  std::vector<Finding> findings;

  const void* events[kPipes * kPipes * kEventIds] = {};  // Where each was set, while it is.
  // Each fractal's last release by unit flags: twice its number from 1, plus 1 if it is full.
  uint32_t units[kL0CFractals] = {};
  uint32_t releases = 0;
  Origin last_filler;
  std::map<int, std::deque<Signal>> outbox, inbox;  // By channel, and by counter.
  std::map<int, uint32_t> signals_sent;
  int awaited = -1;
  int stalled_event = -1;
  std::deque<std::pair<Origin, std::function<void(Core&)>>> kept;  // The wait comes first.
  Queues queues;
  AutoSync auto_sync;
  DataCache data_cache;
  uint8_t compared[16] = {};  // The CmpMask register.
  double last_sum = 0;        // Of ReduceSum.

  // Kept only with the checks on.
  bool in_order = false;
  bool changes_nothing = false;  // The current write stores what is there already.
  uint32_t issued[kPipes] = {};
  Frontier frontiers[kPipes];
  std::map<int, Frontier> event_frontiers;
  std::vector<Frontier> release_frontiers;
};

// A cube core and its two vector cores, or one core of a kernel that is not mixed.
struct Block {
  std::unique_ptr<Core> cores[kCoresInBlock];
  Storage::Handle storage;
};

struct Run {
  Run(const Kernel& kernel, const NpuSimChip& chip, Options options)
      : kernel(kernel), chip(chip), options(options) {}

  bool IsMixed() const { return kernel.cube && kernel.vector; }
  // The reference asks for __mix__(0, 1), yet its own samples call SyncAll in __vector__ kernels.
  bool MeetsAsOneKind() const { return kernel.cubes_alone || kernel.direct; }
  int VectorsInBlock() const {
    return IsMixed() ? kernel.vectors_per_cube : kernel.vector != nullptr;
  }

  const Kernel& kernel;
  const NpuSimChip& chip;
  const Options options;
  int32_t device = 0;
  uint32_t resident_blocks = 1;  // How many the chip runs at once.
  uint64_t capacity[9] = {};     // Of each on-chip Memory.
  std::vector<GlobalRange> operands;
  std::vector<Block> blocks;
  std::vector<npu_sim::Trace> traces;
  std::atomic<bool> abandoned = false;
  std::mutex copy_mutex;    // Makes one step of comparing, recording and storing a copy.
  std::mutex global_mutex;  // For atomic updates and all below.
  History global_history, cache_line_history;
  std::map<uint64_t, ScalarStore> scalar_stores;  // By address.
  std::map<uint64_t, ScalarStore> unflushed;
  uint64_t scalar_store_count = 0;
};

extern thread_local Core* current_core;

// Runs the body of an instruction that the kernel called from `site`.
template <class Body>
__attribute__((always_inline)) inline void Issue(const void* site, const char* instruction,
                                                 Body body) {
  Core& core = *current_core;
  core.origin.site = site;
  core.origin.instruction = instruction;
  core.origin.pipe = PIPE_S;
  try {
    if (++core.instructions == kMostInstructions) core.FailEndless();
    return body(core);
  } catch (Finding& finding) {
    core.Report(std::move(finding));
  }
  core.Suspend(Core::kStopped);
}

// The same for a copy, whose body must own what it uses.
template <class Body>
__attribute__((always_inline)) inline void IssueCopy(const void* site, const char* instruction,
                                                     bool on_mte2, Body body) {
  Issue(site, instruction,
        [&](Core& core) { on_mte2&& core.IsStalled() ? core.Keep(body) : body(core); });
}

#define ASCEND_SIM_CALLER __builtin_return_address(0)

// Completes the flags that every core of a kind has set. Returns whether there was one.
bool MeetAcrossBlocks(Run& run);
// Reports the outputs' bytes that no instruction wrote.
void FindUnwritten(const Run& run, std::vector<Finding>& findings);
// Runs every block and returns what the checks found.
std::vector<Finding> Execute(Run& run, uint32_t blocks, const std::vector<Operand>& operands);

inline void Core::Use(pipe_t pipe) {
  origin.pipe = pipe;
  if (pipe == PIPE_MTE2 && IsStalled()) FailStalled();
  if (!HasPipe(pipe))
    Fail("unsupported", "a %s core has no %s pipe", IsCube() ? "cube" : "vector", NameOf(pipe));
}

inline void Core::Start(pipe_t pipe, bool finishes_in_order) {
  Use(pipe);
  in_order = finishes_in_order || (pipe == PIPE_V && (!atlas_a2 || inserts_sync));
  ++issued[pipe];
}

inline bool Core::HasPipe(pipe_t pipe) const {
  return IsCube() ? pipe != PIPE_V : pipe != PIPE_M && pipe != PIPE_MTE1 && pipe != PIPE_FIX;
}

inline void Core::Charge(float cycles, float latency) {
  if (run.options.timeline) {
    labels.push_back(origin);
  } else if (origin.pipe == PIPE_MTE1 && cycles >= rates.issue) {
    return trace.AddToBatch(origin.pipe, cycles);
  }
  trace.Add(Step::kWork, origin.pipe, latency, cycles);
}

// Most instructions are small loads, so what every access needs is inline.
__attribute__((always_inline)) inline View Core::Touch(Ref ref, const Shape& shape,
                                                       Access::Mode mode, int ub_slot,
                                                       uint32_t alignment) {
  if (inserts_sync) auto_sync.Before(*this, ref, shape.Extent(), mode);
  if (ref.memory == Memory::kGm) return TouchGlobal(ref, shape, mode);
  static constexpr uint16_t kAlignments[] = {1, 1, 32, 512, 512, 64, 64, 64, 32};
  const int memory = static_cast<int>(ref.memory);
  if (alignment == 0) alignment = origin.pipe == PIPE_S ? SizeOf(ref.type) : kAlignments[memory];
  const uint64_t extent = shape.Extent(), end = ref.address + extent;
  if ((uint32_t(ref.address) & (alignment - 1)) ||
      (end > ref.end && !MayOverrun(ref.memory, mode)) || end > run.capacity[memory]) {
    FailLocal(ref, extent, alignment, mode);
  }
  if (ref.memory == Memory::kUb ? ub_slot == 0
                                : !IsCube() && (atlas_a2 || origin.pipe != PIPE_MTE3)) {
    Fail("unsupported", "a %s core cannot reach %s this way", IsCube() ? "cube" : "vector",
         NameOf(ref.memory));
  }
  Buffer& buffer = block.storage->BufferOf(ref.memory, ub_slot);
  if (checks) CheckLocal(buffer, ref, shape, mode);
  return {buffer.data + ref.address, checks ? buffer.shadow + ref.address : nullptr};
}

}  // namespace AscendSim
