#include "global_memory.h"

#include <algorithm>
#include <cmath>

namespace npu_sim {
namespace {

constexpr uint64_t kConflictingPitch = 32768;
constexpr uint64_t kLongRow = 4096;  // As in FRACTAL_NZ, which is CATLASS's cure for conflicts.
constexpr double kSlotCycles = 256;

}  // namespace

GlobalMemory::GlobalMemory(const NpuSimChip& chip, const Rates& rates, L2Cache& l2)
    : rates_(rates),
      l2_(l2),
      cycles_per_ns_(chip.mhz / 1000.0),
      cycles_per_transfer_cycle_(chip.mhz / rates.memory.transfer_mhz),
      hit_gb_s_(rates.memory.l2_gb_s * chip.cube_cores),
      bypass_gb_s_(chip.hbm_gb_s * rates.memory.hbm_efficiency),
      fill_gb_s_(std::min(bypass_gb_s_, rates.memory.most_fill_gb_s)) {}

GlobalMemory::Moved GlobalMemory::Move(double start, const Transfer& transfer) {
  const double bytes = transfer.row_bytes * transfer.rows * transfer.matrices;
  const double missed = transfer.bypasses_l2 ? bytes : MissedLines(transfer) * L2Cache::kLineBytes;
  const bool conflicts = transfer.rows > 1 && transfer.row_bytes < kLongRow &&
                         transfer.row_stride > 0 && transfer.row_stride % kConflictingPitch == 0;
  const double hits =
      std::max(bytes - missed, 0.0) * (conflicts ? rates_.memory.conflict_slowdown : 1);
  const double serving =
      cycles_per_ns_ *
      (hits / hit_gb_s_ + missed / (transfer.bypasses_l2 ? bypass_gb_s_ : fill_gb_s_));
  const double waited_lines = transfer.is_strided ? missed / L2Cache::kLineBytes : 0;
  const double alone = transfer.cycles * cycles_per_transfer_cycle_ +
                       waited_lines * rates_.memory.miss_ns * cycles_per_ns_;

  const double demand = serving / alone;
  double end = std::max(start + alone * Slowdown(start, demand), Book(start, serving));
  in_flight_.push({end, demand});
  demand_ += demand;
  // A tile that another core is still fetching is no sooner here than it is there.
  if (missed > 0) {
    fetched_at_[transfer.address] = end;
  } else if (auto fetch = fetched_at_.find(transfer.address); fetch != fetched_at_.end()) {
    end = std::max(end, fetch->second);
  }
  return {end, cycles_per_transfer_cycle_ * (missed > 0 ? rates_.hbm_latency : rates_.l2_latency)};
}

uint64_t GlobalMemory::MissedLines(const Transfer& transfer) {
  uint64_t missed = 0;
  for (uint64_t matrix = 0; matrix < transfer.matrices; ++matrix) {
    missed += l2_.Touch(transfer.address + matrix * transfer.matrix_stride, transfer.row_bytes,
                        transfer.rows, transfer.row_stride);
  }
  return missed;
}

// For cores that all do the same, this gives the norm of a core's time and memory's.
double GlobalMemory::Slowdown(double now, double own_demand) {
  for (; !in_flight_.empty() && in_flight_.top().end <= now; in_flight_.pop()) {
    demand_ -= in_flight_.top().demand;
  }
  const double norm = rates_.memory.overlap;
  return std::pow(1 + std::pow(std::max(demand_, 0.0) + own_demand, norm), 1 / norm);
}

// When memory has given `cycles` of its time, from `start` on. Bookings may come in any order.
double GlobalMemory::Book(double start, double cycles) {
  for (size_t slot = start / kSlotCycles;; ++slot) {
    if (slot >= booked_.size()) booked_.resize(2 * slot + 16);
    const double opens = slot * kSlotCycles, from = std::max(start, opens + booked_[slot]);
    const double room = std::max(0.0, opens + kSlotCycles - from);
    booked_[slot] += std::min(cycles, room);
    if (cycles <= room) return from + cycles;
    cycles -= room;
  }
}

}  // namespace npu_sim
