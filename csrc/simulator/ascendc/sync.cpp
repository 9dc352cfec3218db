// Events, barriers and unit flags: what orders the pipes of one core.
#include <utility>

#include "machine.h"

namespace AscendSim {
namespace {

int EventIndex(Core& core, pipe_t from, pipe_t to, pipe_t own, int64_t id) {
  core.origin.pipe = own;
  const bool scalar_on_cube = core.atlas_a2 && core.IsCube() && (from == PIPE_S || to == PIPE_S);
  if (!core.HasPipe(from) || !core.HasPipe(to) || scalar_on_cube) {
    Fail("flag", "a %s core has no event %s_%s", core.IsCube() ? "cube" : "vector", NameOf(from),
         NameOf(to));
  }
  if (id < 0 || id >= kEventIds)
    Fail("flag", "the event id is %ld; it must be from 0 to %d", id, kEventIds - 1);
  return (from * kPipes + to) * kEventIds + id;
}

pipe_t SourceOf(int event) { return pipe_t(event / kEventIds / kPipes); }

std::string EventName(int event) {
  return Format("%s_%s id %d", NameOf(SourceOf(event)), NameOf(pipe_t(event / kEventIds % kPipes)),
                event % kEventIds);
}

Finding Unanswered(int event) {
  return {"deadlock", "it waits for " + EventName(event) + ", which no earlier SetFlag sets"};
}

Origin SetterOf(const Core& core, int event) {
  return {core.events[event], "SetFlag", core.origin.block, core.origin.slot, SourceOf(event)};
}

// Calls visit(first, count) for each run of fractals.
template <class Visit>
void ForEachUnit(uint64_t first, const Shape& fractals, Visit visit) {
  fractals.ForEachRun([&](uint64_t offset, uint64_t count) {
    const uint64_t start = std::min<uint64_t>(first + offset, Core::kL0CFractals);
    visit(start, std::min<uint64_t>(count, Core::kL0CFractals - start));
  });
}

Place PlaceOfUnit(uint64_t fractal) {
  return {NameOf(Memory::kL0C), int64_t(fractal * kL0CFractalBytes),
          int64_t((fractal + 1) * kL0CFractalBytes)};
}

}  // namespace

Frontier Core::Completed(pipe_t pipe) const {
  Frontier frontier = frontiers[pipe];
  uint32_t* const lanes = &frontier.own[origin.slot * kLanesInCore];
  lanes[pipe] = issued[pipe];
  if (pipe == PIPE_FIX) lanes[kL0CReadLane] = issued[pipe];
  return frontier;
}

void Core::Learn(pipe_t pipe, const Frontier& frontier) {
  if (pipe != PIPE_S) return frontiers[pipe].Join(frontier);
  // While the scalar pipe waits, it issues nothing to any other.
  for (Frontier& each : frontiers) each.Join(frontier);
}

void Core::BarrierAll() {
  if (IsStalled()) FailStalled();
  for (int pipe = 0; checks && pipe < kPipes; ++pipe) Learn(PIPE_S, Completed(pipe_t(pipe)));
  auto_sync = {};
  trace.Add(Step::kBarrierAll, PIPE_S);
}

void Core::Set(pipe_t from, pipe_t to, int64_t id) {
  const int event = EventIndex(*this, from, to, from, id);
  if (from == PIPE_MTE2 && IsStalled()) return Keep([=](Core& core) { core.Set(from, to, id); });
  if (events[event]) {
    Report({"flag",
            EventName(event) + " is set again before any WaitFlag has taken it",
            {},
            SetterOf(*this, event)});
  }
  events[event] = origin.site;
  if (checks) event_frontiers[event] = Completed(from);
  trace.Add(Step::kSet, from, event);
  if (event != stalled_event) return;
  stalled_event = -1;
  const Origin current = origin;
  for (auto& [place, work] : std::exchange(kept, {})) {
    origin = place;
    IsStalled() ? Keep(std::move(work)) : work(*this);
  }
  origin = current;
}

void Core::FailStalled() {
  origin = kept.front().first;
  throw Unanswered(stalled_event);
}

void Core::Wait(pipe_t from, pipe_t to, int64_t id) {
  const int event = EventIndex(*this, from, to, to, id);
  if (to == PIPE_MTE2 && IsCube() && (IsStalled() || !events[event])) {
    if (!IsStalled()) stalled_event = event;
    return Keep([=](Core& core) { core.Wait(from, to, id); });
  }
  if (!events[event] && IsStalled()) FailStalled();
  if (!events[event]) throw Unanswered(event);
  events[event] = nullptr;
  if (checks) Learn(to, event_frontiers[event]);
  trace.Add(Step::kWait, to, event);
}

void Core::Order(pipe_t from, pipe_t to) {
  const int spare = (from * kPipes + from) * kEventIds;  // No pipe has an event to itself.
  if (checks) Learn(to, Completed(from));
  trace.Add(Step::kSet, from, spare);
  trace.Add(Step::kWait, to, spare);
}

void SetEvent(pipe_t from, pipe_t to, int64_t id) {
  Issue(ASCEND_SIM_CALLER, "SetFlag", [&](Core& core) { core.Set(from, to, id); });
}

void WaitEvent(pipe_t from, pipe_t to, int64_t id) {
  Issue(ASCEND_SIM_CALLER, "WaitFlag", [&](Core& core) { core.Wait(from, to, id); });
}

void Barrier(pipe_t pipe) {
  Issue(ASCEND_SIM_CALLER, "PipeBarrier", [&](Core& core) {
    if (pipe == PIPE_ALL) return core.BarrierAll();
    if (pipe == PIPE_S) Fail("flag", "the scalar pipe takes no barrier");
    core.Use(pipe);
    if (pipe == PIPE_V) core.auto_sync.AfterVectorBarrier();
    if (core.checks) core.Learn(pipe, core.Completed(pipe));
    // On Ascend 950 the vector pipe keeps its own order, and a barrier adds nothing.
    if (core.atlas_a2 || pipe != PIPE_V) core.trace.Add(Step::kBarrier, pipe);
  });
}

void Core::TakeUnits(uint64_t first, const Shape& fractals, int64_t flag) {
  if (flag == 0) return;
  if (flag != 2 && flag != 3) Fail("limit", "unitFlag is %ld; it must be 0, 2 or 3", flag);
  const uint32_t wanted = origin.pipe == PIPE_FIX;
  uint32_t latest = 0;
  ForEachUnit(first, fractals, [&](uint64_t start, uint64_t count) {
    uint32_t wrong = 0, last = latest;
    for (uint64_t i = start; i < start + count; ++i) {
      wrong |= units[i] ^ wanted;
      last = units[i] > last ? units[i] : last;
    }
    latest = last;
    if (!(wrong & 1)) return;
    while ((units[start] & 1) == wanted) ++start;
    throw Finding{"deadlock",
                  wanted
                      ? "it waits for a unit flag that no earlier Mmad with unitFlag 3 sets"
                      : "it waits for a unit flag that no earlier Fixpipe with unitFlag 3 clears",
                  PlaceOfUnit(start)};
  });
  if (latest == 0) return;
  // Releases come in order on their pipe, so the latest covers the others.
  trace.Add(Step::kFollow, origin.pipe);
  trace.steps.back().release = latest / 2 - 1;
  if (checks) Learn(origin.pipe, release_frontiers[latest / 2 - 1]);
}

void Core::ReleaseUnits(uint64_t first, const Shape& fractals, int64_t flag) {
  if (flag != 3) return;
  const bool fills = origin.pipe == PIPE_M;
  const uint32_t stamp = 2 * ++releases + fills;
  ForEachUnit(first, fractals,
              [&](uint64_t start, uint64_t count) { std::fill_n(units + start, count, stamp); });
  trace.Add(Step::kRelease, origin.pipe);
  if (fills) last_filler = origin;
  if (!checks) return;
  // The fixpipe clears a flag once it has read the fractal; its write may still be under way.
  Frontier frontier = frontiers[origin.pipe];
  frontier.own[fills ? int{PIPE_M} : kL0CReadLane] = issued[origin.pipe];
  release_frontiers.push_back(frontier);
}

void ClearUnitFlags() {
  Issue(ASCEND_SIM_CALLER, "SetFixPipeConfig", [](Core& core) {
    core.Use(PIPE_FIX);
    for (uint32_t& unit : core.units) unit &= ~1u;
  });
}

void Core::ReportLeftovers() {
  if (IsStalled()) {
    origin = kept.front().first;
    return Report(Unanswered(stalled_event));
  }
  for (int event = 0; event < kPipes * kPipes * kEventIds; ++event) {
    if (!events[event]) continue;
    origin = SetterOf(*this, event);
    Report({"flag", EventName(event) + " is still set when the kernel ends"});
  }
  const uint32_t* full =
      std::find_if(units, units + kL0CFractals, [](uint32_t unit) { return unit & 1; });
  if (full == units + kL0CFractals) return;
  origin = last_filler;
  Report({"flag", "a unit flag is still set when the kernel ends", PlaceOfUnit(full - units)});
}

}  // namespace AscendSim
