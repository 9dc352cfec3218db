#include "machine.h"

namespace AscendSim {

void AutoSync::Add(Ranges& ranges, const Range& range) {
  // Past this many, ranges merge: like a compiler that cannot tell them apart, we then order more.
  constexpr size_t kMostRanges = 64;
  for (Range& known : ranges) {
    const bool touches = known.start <= range.end && range.start <= known.end;
    if (known.writes != range.writes || (!touches && ranges.size() < kMostRanges)) continue;
    known.start = std::min(known.start, range.start), known.end = std::max(known.end, range.end);
    if (known.number != range.number) known.number = 0;
    return;
  }
  ranges.push_back(range);
}

bool AutoSync::Depends(const Ranges& ranges, const Range& range, bool same_pipe) {
  return std::any_of(ranges.begin(), ranges.end(), [&](const Range& known) {
    return known.start < range.end && range.start < known.end && (known.writes || range.writes) &&
           !(same_pipe && known.number == range.number);
  });
}

void AutoSync::Before(Core& core, Ref ref, uint64_t bytes, Access::Mode mode) {
  const pipe_t pipe = core.origin.pipe;
  const bool global = ref.memory == Memory::kGm;
  if (!global && ref.memory != Memory::kUb) return;
  const Range range{ref.address, ref.address + bytes, mode != Access::kRead, core.issued[pipe]};
  auto order = [&](Ranges(&unseen)[2], pipe_t from, pipe_t to) {
    if (!Depends(unseen[global], range, false)) return;
    core.Order(from, to);
    for (Ranges& ranges : unseen) ranges.clear();
  };
  if (pipe == PIPE_S) {
    for (const pipe_t other : {PIPE_V, PIPE_MTE2, PIPE_MTE3}) {
      order(unseen_by_scalar_[other], other, PIPE_S);
      Add(unseen_of_scalar_[other][global], range);
    }
    return;
  }
  order(unseen_of_scalar_[pipe], PIPE_S, pipe);
  Add(unseen_by_scalar_[pipe][global], range);
  if (pipe != PIPE_V || !core.atlas_a2) return;
  if (Depends(since_barrier_, range, true)) {
    core.trace.Add(Step::kBarrier, PIPE_V);
    auto earlier = [&](const Range& known) { return known.number != range.number; };
    since_barrier_.erase(std::remove_if(since_barrier_.begin(), since_barrier_.end(), earlier),
                         since_barrier_.end());
  }
  Add(since_barrier_, range);
}

}  // namespace AscendSim
