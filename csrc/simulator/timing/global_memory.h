// When a transfer ends that shares global memory with the other cores' transfers.
// simulator/clock/memory.py states the rule, which the vendor's operators follow too.
#pragma once

#include <cstdint>
#include <queue>
#include <unordered_map>
#include <vector>

#include "../runtime/npu_sim.h"
#include "l2_cache.h"
#include "rates.h"
#include "trace.h"

namespace npu_sim {

// Times are in the core's cycles.
class GlobalMemory {
 public:
  struct Moved {
    double end;      // When its pipe is free again.
    double latency;  // From then until its data can be used.
  };

  GlobalMemory(const NpuSimChip& chip, const Rates& rates, L2Cache& l2);

  Moved Move(double start, const Transfer& transfer);

 private:
  struct InFlight {
    double end;
    double demand;  // The share of memory that it would take, were it alone.

    bool operator<(const InFlight& other) const { return end > other.end; }
  };

  uint64_t MissedLines(const Transfer& transfer);
  double Slowdown(double now, double own_demand);
  double Book(double start, double cycles);

  const Rates& rates_;
  L2Cache& l2_;
  const double cycles_per_ns_, cycles_per_transfer_cycle_;
  const double hit_gb_s_, bypass_gb_s_, fill_gb_s_;
  std::priority_queue<InFlight> in_flight_;
  double demand_ = 0;
  std::vector<double> booked_;                       // In each slot of time.
  std::unordered_map<uint64_t, double> fetched_at_;  // By a transfer's first address.
};

}  // namespace npu_sim
