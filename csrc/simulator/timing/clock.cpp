// Within a core every dependency points backwards in program order, so one pass over its trace
// times it. Cores meet only in memory and at cross-core flags: each runs up to its next transfer,
// and the transfer that starts first goes next.
#include "clock.h"

#include <queue>
#include <unordered_map>

#include "global_memory.h"

namespace npu_sim {
namespace {

struct Interval {
  double start = 0, end = 0;
};

struct Pipe {
  double free = 0;  // When it can start another instruction.
  double done = 0;  // When all that it has started is complete.
  Interval last;
  double not_before_end = 0;  // Of its next instruction, which trails another by unit flags.
};

struct CoreClock {
  size_t step = 0, transfer = 0, meeting = 0;
  Pipe pipes[kPipes];
  double events[kPipes * kPipes * kEventIds];
  std::vector<Interval> releases;
  std::vector<size_t> successors;
};

struct MeetingClock {
  uint32_t arrived = 0;
  double time = 0;
  std::vector<size_t> waiting;
};

class Replayer {
 public:
  Replayer(const std::vector<Trace>& traces, const NpuSimChip& chip, const Rates& rates,
           double launch_ns, L2Cache& l2, bool keep_spans)
      : traces_(traces),
        rates_(rates),
        launch_ns_(launch_ns),
        ns_per_cycle_(1000.0 / chip.mhz),
        flag_cycles_(rates.cross_core_latency * chip.mhz / rates.memory.transfer_mhz),
        memory_(chip, rates, l2),
        cores_(traces.size()),
        spans_(keep_spans ? traces.size() : 0) {}

  Timing Run() {
    for (size_t core = 0; core < traces_.size(); ++core) {
      if (traces_[core].follows < 0) {
        ready_.push({0, core});
      } else {
        cores_[traces_[core].follows].successors.push_back(core);
      }
    }
    while (!ready_.empty()) {
      const auto [now, core] = ready_.top();
      ready_.pop();
      Advance(core, now);
    }
    return {Nanoseconds(end_), std::move(spans_)};
  }

 private:
  double Nanoseconds(double cycles) const { return launch_ns_ + cycles * ns_per_cycle_; }

  static double AllDone(const CoreClock& core) {
    double time = 0;
    for (const Pipe& pipe : core.pipes) time = std::max({time, pipe.free, pipe.done});
    return time;
  }

  void Occupy(size_t core, Pipe& pipe, double start, double end, double latency) {
    pipe.free = end = std::max(end, pipe.not_before_end);
    pipe.done = std::max(pipe.done, end + latency);
    pipe.last = {start, end};
    if (!spans_.empty()) spans_[core].push_back({Nanoseconds(start), Nanoseconds(end)});
  }

  void Signal(const Meeting& meeting, double time) {
    MeetingClock& clock = meetings_[meeting.key];
    const double latency = meeting.spans_blocks ? rates_.barrier_ns / ns_per_cycle_ : flag_cycles_;
    clock.time = std::max(clock.time, time + latency);
    if (++clock.arrived < meeting.senders) return;
    for (size_t core : clock.waiting) ready_.push({clock.time, core});
  }

  // Runs a core until it must wait for another, or has a transfer that starts after `now`.
  void Advance(size_t index, double now) {
    const Trace& trace = traces_[index];
    CoreClock& core = cores_[index];
    double& issued = core.pipes[0].free;
    for (; core.step < trace.steps.size(); ++core.step) {
      const Step step = trace.steps[core.step];
      Pipe& pipe = core.pipes[step.pipe];
      const double start = std::max(pipe.free, issued);
      switch (step.kind) {
        case Step::kWork:
          Occupy(index, pipe, start, start + step.cycles, step.detail);
          break;
        case Step::kBatch:
          Occupy(index, pipe, start, start + step.cycles, 0);
          issued += (step.detail - 1) * rates_.issue;
          break;
        case Step::kTransfer: {
          if (start > now && !ready_.empty() && start > ready_.top().first)
            return ready_.push({start, index});
          const auto [end, latency] = memory_.Move(start, trace.transfers[core.transfer++]);
          Occupy(index, pipe, start, end, latency);
          break;
        }
        case Step::kSet:
          core.events[step.detail] = std::max(start, pipe.done);
          break;
        case Step::kWait:
          pipe.free = std::max(start, core.events[step.detail]);
          break;
        case Step::kBarrier:
          pipe.free = std::max(start, pipe.done);
          break;
        case Step::kBarrierAll:
          issued = AllDone(core);
          break;
        case Step::kSignal:
          Signal(trace.meetings[core.meeting++], std::max(start, pipe.done));
          break;
        case Step::kAwait: {
          const Meeting& meeting = trace.meetings[core.meeting];
          MeetingClock& clock = meetings_[meeting.key];
          if (clock.arrived < meeting.senders) return clock.waiting.push_back(index);
          pipe.free = std::max(start, clock.time);
          ++core.meeting;
          break;
        }
        case Step::kFollow:
          pipe.free = std::max(start, core.releases[step.release].start + rates_.mmad_latency);
          pipe.not_before_end = core.releases[step.release].end + rates_.mmad_latency;
          continue;
        case Step::kRelease:
          core.releases.push_back(pipe.last);
          continue;
      }
      issued += rates_.issue;
    }
    const double end = AllDone(core);
    end_ = std::max(end_, end);
    for (size_t next : core.successors) {
      cores_[next].pipes[0].free = end;
      ready_.push({end, next});
    }
  }

  using Ready = std::pair<double, size_t>;
  const std::vector<Trace>& traces_;
  const Rates& rates_;
  const double launch_ns_, ns_per_cycle_, flag_cycles_;
  GlobalMemory memory_;
  std::vector<CoreClock> cores_;
  std::vector<std::vector<Span>> spans_;
  std::priority_queue<Ready, std::vector<Ready>, std::greater<>> ready_;
  std::unordered_map<uint64_t, MeetingClock> meetings_;
  double end_ = 0;
};

}  // namespace

Timing Replay(const std::vector<Trace>& traces, const NpuSimChip& chip, const Rates& rates,
              double launch_ns, L2Cache& l2, bool keep_spans) {
  std::lock_guard lock(l2.mutex);
  l2.Resize(chip.l2_bytes);
  return Replayer(traces, chip, rates, launch_ns, l2, keep_spans).Run();
}

}  // namespace npu_sim
