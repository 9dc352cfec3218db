// Runs a kernel's blocks on the host's threads. In each round every block runs until its cores have
// finished or wait for other blocks; flags that span blocks complete between rounds.
#include <sched.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <thread>

#include "machine.h"

namespace AscendSim {

thread_local Core* current_core = nullptr;

namespace {

constexpr size_t kMostFindings = 16;
constexpr uint64_t kBytesWorthAThread = 128 << 10;

void EnterCore() {
  Core& core = *current_core;
  (core.IsCube() ? core.run.kernel.cube : core.run.kernel.vector)(core.run.kernel.arguments);
  core.queues.ReportUnfreed(core, nullptr);
  core.ReportLeftovers();
  core.state = Core::kFinished;
}

bool CanRun(Core& core) {
  if (core.run.abandoned) return false;
  return core.state == Core::kNew ||
         (core.state == Core::kWaiting && !core.inbox[core.awaited].empty());
}

bool IsPolling(const Core& core) { return core.state == Core::kPolling && !core.run.abandoned; }

bool SomeCorePolls(const Run& run) {
  bool polls = false;
  for (const Block& block : run.blocks) {
    for (const auto& core : block.cores) {
      if (core && core->state == Core::kStopped) return false;
      polls |= core && IsPolling(*core);
    }
  }
  return polls;
}

void Resume(Core& core) {
  Storage& storage = *core.block.storage;
  ucontext_t& context = storage.contexts[core.origin.slot];
  if (core.state == Core::kNew) {
    getcontext(&context);
    context.uc_stack.ss_sp = storage.stacks[core.origin.slot];
    context.uc_stack.ss_size = Storage::kStackBytes;
    context.uc_link = &storage.scheduler;
    makecontext(&context, EnterCore, 0);
  }
  core.state = Core::kRunning;
  current_core = &core;
  swapcontext(&storage.scheduler, &context);
  current_core = nullptr;
}

void Advance(Block& block) {
  bool waiting = false;
  // A core that polls global memory looks once in each round.
  for (bool progress = true, first = true; progress; first = false) {
    progress = waiting = false;
    for (auto& core : block.cores) {
      if (core && (CanRun(*core) || (first && IsPolling(*core)))) {
        if (!block.storage) block.storage = Storage::Take();
        Resume(*core);
        progress = true;
      }
      waiting |= core && (core->state == Core::kWaiting || core->state == Core::kPolling);
    }
  }
  if (!waiting) block.storage.reset();
}

size_t CountThreads(const Run& run) {
  uint64_t bytes = 0;
  for (const GlobalRange& range : run.operands) bytes += range.bytes;
  const uint64_t unit = run.options.timing_only ? 64 * kBytesWorthAThread : kBytesWorthAThread;
  size_t most =
      run.operands.empty() ? run.blocks.size() : std::min<size_t>(run.blocks.size(), bytes / unit);
  if (most <= 1) return 1;
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0)
    most = std::min<size_t>(most, CPU_COUNT(&cpus));
  const char* limit = std::getenv("OMP_NUM_THREADS");
  return limit && std::atoi(limit) > 0 ? std::min<size_t>(most, std::atoi(limit)) : most;
}

// Threads last for one round, so a fork never inherits a pool that is not there.
void RunRound(Run& run, size_t thread_count) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> out_of_memory = false;
  auto work = [&] {
    try {
      for (size_t block; (block = next++) < run.blocks.size();) Advance(run.blocks[block]);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  std::vector<std::thread> threads;
  try {
    while (threads.size() + 1 < thread_count) threads.emplace_back(work);
  } catch (const std::system_error&) {
    // The host allows no more threads; those that started share the work.
  }
  work();
  for (std::thread& thread : threads) thread.join();
  if (out_of_memory) throw std::bad_alloc();
}

void AddOperands(Run& run, const std::vector<Operand>& operands) {
  for (const Operand& operand : operands) {
    GlobalRange range{operand};
    if (run.options.checks && (operand.use == Use::kOutput || operand.use == Use::kWorkspace)) {
      static_assert(kUnknown == 0, "calloc leaves untouched pages unmapped");
      range.shadow.reset(static_cast<uint8_t*>(std::calloc(operand.bytes, 1)));
      if (!range.shadow) throw std::bad_alloc();
    }
    run.operands.push_back(std::move(range));
  }
}

void AddCores(Run& run, uint32_t blocks) {
  const int first = run.kernel.cube ? 0 : 1, count = 1 - first + run.VectorsInBlock();
  run.resident_blocks = run.kernel.cube ? run.chip.cube_cores : run.chip.vector_cores;
  run.blocks.resize(blocks);
  run.traces.resize(size_t{blocks} * count);
  for (uint32_t index = 0; index < blocks; ++index) {
    for (int i = 0; i < count; ++i) {
      npu_sim::Trace& trace = run.traces[index * count + i];
      if (index >= run.resident_blocks) trace.follows = (index - run.resident_blocks) * count + i;
      Block& block = run.blocks[index];
      block.cores[first + i] = std::make_unique<Core>(run, block, index, first + i, trace);
    }
  }
}

// A core that waits for good, or a cross-core flag that nothing took.
void ReportUnmatched(Core& core, bool some_core_waits) {
  if (core.state == Core::kWaiting) {
    core.Report({"deadlock", Format("it waits for cross-core flag %d, which is never completed",
                                    core.awaited % 16)});
  }
  if (some_core_waits) return;
  for (auto* queues : {&core.inbox, &core.outbox}) {
    for (auto& [number, signals] : *queues) {
      if (signals.empty()) continue;
      core.findings.push_back(
          {"flag",
           Format("cross-core flag %d is still set when the kernel ends", number % 16),
           {},
           {},
           signals.front().origin});
    }
  }
}

bool IsRepeat(const std::vector<Finding>& findings, const Finding& finding) {
  return findings.size() >= kMostFindings ||
         std::any_of(findings.begin(), findings.end(), [&](const Finding& known) {
           return known.origin.site == finding.origin.site &&
                  known.other.site == finding.other.site &&
                  std::strcmp(known.kind, finding.kind) == 0;
         });
}

std::vector<Finding> Collect(Run& run) {
  std::vector<Core*> cores;
  for (Block& block : run.blocks) {
    for (auto& core : block.cores) {
      if (core) cores.push_back(core.get());
    }
  }
  auto any = [&](Core::State state) {
    return std::any_of(cores.begin(), cores.end(),
                       [&](Core* core) { return core->state == state; });
  };
  // What follows from a core having stopped would only hide the cause.
  const bool stopped = any(Core::kStopped), waiting = any(Core::kWaiting);
  std::vector<Finding> findings;
  for (Core* core : cores) {
    if (!stopped) ReportUnmatched(*core, waiting);
    for (Finding& finding : core->findings) {
      if (!IsRepeat(findings, finding)) findings.push_back(std::move(finding));
    }
  }
  // Unknown data often only follows from another fault.
  std::stable_partition(findings.begin(), findings.end(), [](const Finding& finding) {
    return std::strcmp(finding.kind, "uninitialised") != 0;
  });
  if (findings.empty()) FindUnwritten(run, findings);
  return findings;
}

}  // namespace

Core::Core(Run& run, Block& block, uint32_t block_index, int slot, npu_sim::Trace& trace)
    : run(run),
      block(block),
      rates(run.options.rates),
      trace(trace),
      checks(run.options.checks),
      computes(!run.options.timing_only),
      atlas_a2(run.chip.arch == 2201),
      inserts_sync(slot > 0 && (run.options.auto_sync || run.kernel.auto_sync)),
      run_is_direct(run.kernel.direct) {
  origin.block = block_index;
  origin.slot = slot;
  const bool paired = run.IsMixed() && slot > 0;
  registers.identity = {block_index, int64_t(run.blocks.size()), paired ? slot - 1 : 0,
                        paired ? run.VectorsInBlock() : 1};
  registers.sync_address = run.kernel.direct;
}

void Core::Report(Finding finding) {
  finding.origin = origin;
  if (!IsRepeat(findings, finding)) findings.push_back(std::move(finding));
}

void Core::FailEndless() {
  run.abandoned = true;
  Fail("deadlock", "the core has issued %lu instructions, so its loop is taken to be endless",
       instructions);
}

// A stopped core is never resumed, so the destructors in its kernel issue nothing more.
void Core::Suspend(State why) {
  state = why;
  swapcontext(&block.storage->contexts[origin.slot], &block.storage->scheduler);
}

Registers& CoreRegisters() { return current_core->registers; }

void Refuse(const char* instruction) {
  Issue(ASCEND_SIM_CALLER, instruction,
        [](Core&) { Fail("unsupported", "the simulator does not implement it"); });
}

void Trap(const char* caller) {
  Issue(ASCEND_SIM_CALLER, "Trap", [&](Core&) { Fail("limit", "%s stopped the core", caller); });
}

void FailAssertion(const char* condition) {
  if (current_core) {
    Issue(ASCEND_SIM_CALLER, "assert", [&](Core&) { Fail("limit", "%s is false", condition); });
  }
  // It was in the host code around the launch.
  std::fprintf(stderr, "assert(%s) failed\n", condition);
  std::abort();
}

std::vector<Finding> Execute(Run& run, uint32_t blocks, const std::vector<Operand>& operands) {
  const NpuSimChip& chip = run.chip;
  int memory = static_cast<int>(Memory::kL1);
  for (int64_t bytes : {chip.l1_bytes, chip.l0a_bytes, chip.l0b_bytes, chip.l0c_bytes,
                        chip.bias_table_bytes, chip.fixpipe_buffer_bytes, chip.ub_bytes}) {
    run.capacity[memory++] = std::min<uint64_t>(bytes, Buffer::kMaxBytes);
  }
  AddOperands(run, operands);
  AddCores(run, blocks);
  const size_t threads = CountThreads(run);
  do {
    RunRound(run, threads);
  } while (MeetAcrossBlocks(run) || SomeCorePolls(run));
  return Collect(run);
}

}  // namespace AscendSim
