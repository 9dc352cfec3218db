// A kernel as a task on a stream, and the switches that Python sets.
#include <cstdio>
#include <cstring>
#include <utility>

#include "report.h"

extern "C" {

// Mirrored in torch_npu_inductor/simulator/ascendc.py.
struct AscendSimSettings {
  bool checks, timing_only, timeline, auto_sync;
  bool record;   // Keep each run for ascendSimTakeRuns.
  bool collect;  // Findings are only recorded; they leave the device usable.
  bool other_chip;
  NpuSimChip chip;
  double rate_error;
  uint64_t seed;
};
}

namespace AscendSim {
namespace {

constexpr int kInvalidParameter = 107000;  // ACL_ERROR_RT_PARAM_INVALID
constexpr uint32_t kMostBlocks = 65535;

std::mutex settings_mutex;
AscendSimSettings settings{};
std::string& recorded = *new std::string;  // Streams may outlive static objects.

// A launch's own copy of all that the caller passed.
struct QueuedKernel {
  Kernel kernel;
  uint32_t blocks;
  std::vector<Operand> operands;
  std::deque<std::string> names;
  std::vector<std::max_align_t> arguments;
};

// A wrong operand would let the kernel reach the host's own memory.
std::vector<Finding> CheckLaunch(const QueuedKernel& queued, const Run& run) {
  if (queued.kernel.arch != run.chip.arch) {
    return {{"unsupported", Format("it was built for architecture %d, but %s is %d",
                                   queued.kernel.arch, run.chip.name, run.chip.arch)}};
  }
  for (const Operand& operand : queued.operands) {
    int32_t device;
    void* base;
    size_t bytes;
    if (!npuSimFindAllocation(operand.address, &device, &base, &bytes) || device != run.device ||
        operand.bytes >
            bytes - (static_cast<const char*>(operand.address) - static_cast<char*>(base))) {
      return {{"bounds",
               Format("%s is not within an allocation of device %d", operand.name, run.device),
               {operand.name, 0, int64_t(operand.bytes)}}};
    }
  }
  return {};
}

// Under a core limit, cores that wait for one another may never run at the same time.
std::vector<Finding> CheckCoreLimit(const Run& run, uint32_t limit) {
  auto meets = [](const npu_sim::Trace& trace) {
    return std::any_of(
        trace.meetings.begin(), trace.meetings.end(),
        [](const npu_sim::Meeting& meeting) { return meeting.key < ScalarStore::kKeys; });
  };
  if (!run.kernel.cube)
    limit = std::min<uint64_t>(uint64_t{2} * limit,
                               UINT32_MAX);  // It counts blocks of two vector cores.
  if (run.blocks.size() <= limit || std::none_of(run.traces.begin(), run.traces.end(), meets))
    return {};
  return {
      {"deadlock", Format("it uses cross-core flags in %zu blocks, but the core limit allows %u",
                          run.blocks.size(), limit)}};
}

bool RunKernel(const QueuedKernel& queued, NpuSimRun& result) {
  const AscendSimSettings now = (std::lock_guard(settings_mutex), settings);
  const bool timing_only = now.timing_only || result.timing_only;
  const NpuSimChip& chip = now.other_chip ? now.chip : *npuSimChip();
  const npu_sim::Rates rates = Perturbed(npu_sim::RatesOf(chip), now.rate_error, now.seed);
  Run run(queued.kernel, chip,
          {now.checks && !timing_only, timing_only, now.timeline, now.auto_sync, rates});
  run.device = result.device;
  std::vector<Finding> findings = CheckLaunch(queued, run);
  if (findings.empty()) findings = Execute(run, queued.blocks, queued.operands);
  if (findings.empty()) findings = CheckCoreLimit(run, result.mixed_block_limit);
  result.blocks = queued.blocks;
  if (queued.kernel.direct) std::fflush(stdout);  // What the kernel printed.

  const uint32_t started = std::min(queued.blocks, run.resident_blocks);
  result.cube_cores = queued.kernel.cube ? started : 0;
  result.vector_cores = started * run.VectorsInBlock();
  const double launch_ns =
      rates.launch_scale * npu_sim::LaunchNs(chip.launch, result.cube_cores, result.vector_cores);
  npu_sim::Timing timing{launch_ns, {}};
  if (findings.empty())
    timing = npu_sim::Replay(run.traces, chip, rates, launch_ns, npu_sim::L2Of(run.device),
                             now.timeline);
  result.duration_ns = timing.duration_ns;
  if (now.record) {
    const std::string json = ToJson(run, findings, timing);
    std::lock_guard lock(settings_mutex);
    recorded += json + "\n";
  }
  if (findings.empty() || now.collect) return true;
  std::snprintf(result.error, sizeof result.error, "%s", Describe(run, findings).c_str());
  return false;
}

}  // namespace

int Enqueue(const Kernel& kernel, uint32_t blocks, void* stream, const Operand* operands,
            uint64_t count) {
  if (blocks == 0 || blocks > kMostBlocks) return kInvalidParameter;
  auto* queued = new QueuedKernel{kernel, blocks, {}, {}, {}};
  queued->kernel.name = queued->names.emplace_back(kernel.name).c_str();
  queued->arguments.resize(CeilDiv(kernel.argument_bytes, sizeof(std::max_align_t)));
  queued->kernel.arguments =
      std::memcpy(queued->arguments.data(), kernel.arguments, kernel.argument_bytes);
  for (const Operand* operand = operands; operand < operands + count; ++operand) {
    if (operand->bytes == 0) continue;
    queued->operands.push_back(*operand);
    queued->operands.back().name = queued->names.emplace_back(operand->name).c_str();
  }
  auto run = [](void* state, NpuSimRun* result) {
    try {
      return RunKernel(*static_cast<QueuedKernel*>(state), *result);
    } catch (const std::bad_alloc&) {
      std::snprintf(result->error, sizeof result->error,
                    "the host has too little memory to simulate the kernel");
      return false;
    }
  };
  const NpuSimTask task{queued->kernel.name, queued, run,
                        [](void* state) { delete static_cast<QueuedKernel*>(state); }};
  return npuSimLaunch(stream, &task);
}

}  // namespace AscendSim

#pragma GCC visibility push(default)
extern "C" {

void ascendSimConfigure(const AscendSimSettings* wanted) {
  std::lock_guard lock(AscendSim::settings_mutex);
  AscendSim::settings = *wanted;
}

// The runs recorded since the last call, a line of JSON each. The text lasts until the next call.
const char* ascendSimTakeRuns() {
  static thread_local std::string taken;
  std::lock_guard lock(AscendSim::settings_mutex);
  taken = std::exchange(AscendSim::recorded, {});
  return taken.c_str();
}
}
#pragma GCC visibility pop
