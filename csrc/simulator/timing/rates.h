// What each instruction costs on its pipe. docs/internals/clock.md has the source of each figure.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../runtime/npu_sim.h"

namespace npu_sim {

// A way between a core and global memory, in cycles of the transfers' clock. A transfer is cut into
// requests of up to one L2 line.
struct GlobalPath {
  float least, setup, per_request, per_line;

  float Cycles(uint64_t requests, uint64_t bytes) const {
    return std::max(least, setup + std::max(per_request * requests, per_line * bytes / 512));
  }
};

// A way within a core.
struct LocalPath {
  constexpr LocalPath(float setup = 0, float bytes_per_cycle = 1)
      : setup(setup), per_byte(1 / bytes_per_cycle) {}
  float Cycles(int64_t bytes) const { return setup + bytes * per_byte; }

  float setup, per_byte;
};

// Times are in the core's cycles unless their name says otherwise.
struct Rates {
  double launch_scale;  // Of the chip's NpuSimLaunchCost.
  float issue;          // The scalar pipe's time to issue an instruction.
  float mmad_setup, mmad_fractal, mmad_latency;
  float fp32_passes;  // Cycles for a fractal product that takes one in every other type.
  float vector_least, vector_scale, vector_latency;
  LocalPath to_l0a, to_l0b, to_bias_table, fill, l0c_to_local, ub_to_ub, ub_to_l1;
  GlobalPath to_l1, to_l1_fractals, to_ub, from_l0c, from_ub;
  float l2_latency, hbm_latency, cross_core_latency;  // In cycles of the transfers' clock.
  float barrier_ns;                                   // Of a flag that all blocks must set.
  NpuSimMemoryRates memory;
};

inline constexpr Rates kAtlasA2 = [] {
  Rates r{};
  r.launch_scale = 1;
  r.issue = 4;
  r.mmad_fractal = r.vector_scale = 1;
  r.mmad_setup = 2.2, r.mmad_latency = 21, r.fp32_passes = 2;
  r.vector_least = 3, r.vector_latency = 20;
  r.to_l0a = {2, 256}, r.to_l0b = {2, 128}, r.to_bias_table = {0, 32};
  r.fill = r.l0c_to_local = r.ub_to_l1 = {2, 128}, r.ub_to_ub = {0, 256};
  r.to_l1 = {0, 185, 3.05, 3.05};
  r.to_l1_fractals = {805, 240, 3.6, 3.6};
  r.to_ub = {0, 220, 4.1, 4.1};
  r.from_l0c = {85, 0, 4.4, 4.4};
  r.from_ub = {0, 145, 4.7, 4.7};
  r.l2_latency = 150, r.hbm_latency = 400, r.cross_core_latency = 150;
  r.barrier_ns = 1700;
  return r;
}();

inline constexpr Rates kAscend950 = [] {
  Rates r = kAtlasA2;
  r.mmad_setup = 0.26, r.fp32_passes = 8;
  r.to_l0a = r.to_l0b = {0.1, 256};
  r.to_l1 = r.to_l1_fractals = r.to_ub = {140, 0, 2.4, 4.83};
  r.from_l0c = {136, 0, 5.97, 5.97};
  r.from_ub = {136, 0, 3, 5.97};
  return r;
}();

inline Rates RatesOf(const NpuSimChip& chip) {
  Rates rates = chip.arch == 2201 ? kAtlasA2 : kAscend950;
  rates.memory = chip.memory;
  return rates;
}

// Rates that are each off by a seeded factor within 1 ± `error`, as a real card's will be.
Rates Perturbed(Rates rates, double error, uint64_t seed);

// How many requests it takes to move these rows. A request is an aligned piece of 512, 256 or 128
// bytes, or what is left of a 128-byte piece at either end of a row.
inline uint64_t CountRequests(uint64_t address, uint64_t bytes, uint64_t rows, uint64_t stride) {
  auto of_row = [bytes](uint64_t start) -> uint64_t {
    // The requests for the quarters [first, end) of one line, indexed by first and end.
    constexpr uint8_t kPieces[4][5] = {
        {0, 1, 1, 2, 1}, {0, 0, 1, 2, 2}, {0, 0, 0, 1, 1}, {0, 0, 0, 0, 1}};
    const uint64_t first = (start + 127) / 128, end = (start + bytes) / 128;
    if (first > end) return 1;
    const uint64_t ragged = (start % 128 != 0) + ((start + bytes) % 128 != 0);
    if (first / 4 == end / 4) return ragged + kPieces[first % 4][end % 4];
    return ragged + kPieces[first % 4][4] + (end / 4 - first / 4 - 1) + kPieces[0][end % 4];
  };
  const uint64_t step = (stride | 512) & -(stride | 512);
  const uint64_t period = std::min(512 / step, rows);
  uint64_t total = 0;
  for (uint64_t row = 0; row < period; ++row) {
    total += of_row(address + row * stride) * ((rows - row + period - 1) / period);
  }
  return total;
}

}  // namespace npu_sim
