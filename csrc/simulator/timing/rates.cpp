#include "rates.h"

#include <random>

namespace npu_sim {

Rates Perturbed(Rates r, double error, uint64_t seed) {
  if (error == 0) return r;
  std::mt19937_64 random(seed);  // The standard fixes this sequence, but not its distributions'.
  auto factor = [&] { return 1 + error * ((random() >> 11) * 0x1p-52 - 1); };
  auto speed_up = [&](auto&... times) {
    const double rate = factor();
    ((times /= rate), ...);
  };
  auto speed_up_paths = [&](auto&... paths) {
    const double rate = factor();
    ((paths.least /= rate, paths.setup /= rate, paths.per_request /= rate, paths.per_line /= rate),
     ...);
  };
  speed_up(r.mmad_fractal);
  speed_up(r.to_l0a.per_byte, r.to_l0b.per_byte);
  speed_up_paths(r.to_l1, r.to_l1_fractals, r.to_ub);
  speed_up_paths(r.from_l0c);
  speed_up_paths(r.from_ub);
  speed_up(r.vector_scale);
  speed_up(r.memory.miss_ns);
  speed_up(r.l2_latency, r.hbm_latency, r.cross_core_latency, r.barrier_ns, r.mmad_latency,
           r.vector_latency);
  speed_up(r.launch_scale);
  r.memory.l2_gb_s *= factor();
  const double hbm = factor();
  r.memory.hbm_efficiency *= hbm, r.memory.most_fill_gb_s *= hbm;
  return r;
}

}  // namespace npu_sim
