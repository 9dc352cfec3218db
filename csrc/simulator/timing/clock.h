// Turns the traces of a kernel's cores into its duration.
#pragma once

#include <vector>

#include "../runtime/npu_sim.h"
#include "l2_cache.h"
#include "rates.h"
#include "trace.h"

namespace npu_sim {

struct Span {
  double start_ns, end_ns;
};

struct Timing {
  double duration_ns;
  std::vector<std::vector<Span>> spans;  // For each trace, one for each kWork and kTransfer.
};

// The rule of simulator/clock/launch.py, which the vendor's and Triton's kernels follow too.
inline double LaunchNs(const NpuSimLaunchCost& cost, uint32_t cube_cores, uint32_t vector_cores) {
  return cost.fixed_ns + cube_cores * cost.cube_core_ns + vector_cores * cost.vector_core_ns +
         (cube_cores && vector_cores ? cost.mixed_ns : 0);
}

// Plays the traces on the chip's pipes and memory, and leaves their lines in `l2`.
Timing Replay(const std::vector<Trace>& traces, const NpuSimChip& chip, const Rates& rates,
              double launch_ns, L2Cache& l2, bool keep_spans);

}  // namespace npu_sim
