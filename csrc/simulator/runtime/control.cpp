// What tests and benchmarks ask of the simulator: faults, counters and timing without arithmetic.
#include <cmath>
#include <utility>

#include "state.h"

namespace npu_sim {
namespace {

std::optional<std::string> Text(const char* text) {
  return text ? std::optional<std::string>(text) : std::nullopt;
}

// The standard fixes the engine's numbers but not those of its distributions.
double Uniform(std::mt19937_64& random) { return std::ldexp(double(random() >> 11), -53); }

}  // namespace

int64_t AddNoise(double duration_ns) {
  Faults& faults = TheMachine().faults;
  duration_ns *= 1 + faults.jitter * (2 * Uniform(faults.random) - 1);
  if (Uniform(faults.random) < faults.slow_share) duration_ns *= faults.slow_factor;
  return std::ceil(duration_ns);
}

}  // namespace npu_sim

using namespace npu_sim;

void npuSimSetFaults(const NpuSimFaults* asked) {
  RunEverything();
  Lock lock(TheMachine().mutex);
  TheMachine().faults = {Text(asked->crash), Text(asked->hang),   Text(asked->error),
                         Text(asked->slow),  asked->memory_bytes, asked->jitter,
                         asked->slow_share,  asked->slow_factor,  std::mt19937_64(asked->seed)};
}

void npuSimSetTimingOnly(bool timing_only) {
  RunEverything();
  Lock lock(TheMachine().mutex);
  TheMachine().timing_only = timing_only;
}

void npuSimClearError(int32_t index) {
  RunEverything();
  Lock lock(TheMachine().mutex);
  if (Device* device = FindDevice(index)) device->error.clear();
}

void npuSimProfile(bool keep, void (*report)(const NpuSimProfiledTask*)) {
  RunEverything();
  Lock lock(TheMachine().mutex);
  TheMachine().profiling = keep;
  auto profile = std::exchange(TheMachine().profile, {});
  lock.unlock();
  for (auto& [name, task] : profile) {
    task.name = name.c_str();
    report(&task);
  }
}

bool npuSimReadCounters(int32_t index, void (*report)(const char*, int64_t),
                        void (*report_blocks)(uint32_t, int64_t), int64_t* busy_ns,
                        int64_t* allocated_bytes) {
  RunEverything();
  Lock lock(TheMachine().mutex);
  const Device* device = FindDevice(index);
  if (!device) return false;
  *busy_ns = device->busy_ns;
  *allocated_bytes = device->allocated_bytes;
  const std::map<std::string, int64_t> launches = device->launches;
  const std::map<uint32_t, int64_t> by_blocks = device->launches_by_blocks;
  lock.unlock();
  for (const auto& [blocks, count] : by_blocks) report_blocks(blocks, count);
  for (const auto& [name, count] : launches) report(name.c_str(), count);
  return true;
}
