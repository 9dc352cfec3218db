// Cross-core flags. A flag completes once each of its senders has set it, and then adds one to a
// counter on each of its receivers.
#include "machine.h"

namespace AscendSim {
namespace {

constexpr int kFlagIds = 16, kMostPending = 15;
constexpr int kAllOfAKind = 0, kVectorPair = 1, kCubeAndVectors = 2, kCubeAndOneVector = 4;

// Mode 4 has counters of its own; the other modes share theirs.
int CounterOf(int mode, int64_t id) { return mode == kCubeAndOneVector ? kFlagIds + id : id; }
int ChannelOf(int mode, int64_t id) { return mode * 2 * kFlagIds + id; }

void RequireUsable(const Core& core, int mode, int64_t id) {
  if (!core.run.IsMixed() && !(core.run.MeetsAsOneKind() && mode == kAllOfAKind))
    Fail("flag", "cross-core flags need a mixed kernel: the hardware serves them in no other");
  if (core.atlas_a2 && core.registers.sync_address == 0) {
    Fail("flag", "SetSyncBaseAddr must come first, with the address from aclrtGetHardwareSyncAddr");
  }
  if (mode > kCubeAndVectors && (mode != kCubeAndOneVector || core.atlas_a2)) {
    Fail("flag", "this architecture has no cross-core mode %d", mode);
  }
  const int ids = mode == kCubeAndOneVector && core.IsCube() ? 2 * kFlagIds : kFlagIds;
  if (id >= ids) Fail("flag", "the flag id is %ld; it must be from 0 to %d", id, ids - 1);
}

void Deliver(Core& sender, Core& receiver, int counter, const Signal& signal) {
  auto& pending = receiver.inbox[counter];
  pending.push_back(signal);
  // Huawei's samples count on the receiver keeping up, which only a card's timing can show.
  if (pending.size() != kMostPending + 1 || sender.run_is_direct) return;
  sender.findings.push_back(
      {"flag",
       Format("cross-core flag %d can be set %d times before a wait takes it; it counts only to %d",
              counter % kFlagIds, kMostPending + 1, kMostPending),
       {},
       {},
       signal.origin});
}

// Completes a flag within a block, if all of its senders have set it.
void Meet(int channel, int counter, std::initializer_list<Core*> senders,
          std::initializer_list<Core*> receivers) {
  // A block may lack its second vector core.
  for (Core* sender : senders) {
    if (sender && sender->outbox[channel].empty()) return;
  }
  Signal met = (*senders.begin())->outbox[channel].front();
  for (Core* sender : senders) {
    if (!sender) continue;
    met.frontier.Join(sender->outbox[channel].front().frontier);
    sender->outbox[channel].pop_front();
  }
  for (Core* receiver : receivers) {
    if (receiver) Deliver(**senders.begin(), *receiver, counter, met);
  }
}

void Send(Core& core, int mode, pipe_t pipe, int64_t id) {
  RequireUsable(core, mode, id);
  if (pipe == PIPE_ALL || (pipe == PIPE_S && mode != kCubeAndOneVector)) {
    Fail("flag", "a cross-core flag of mode %d cannot be set on PIPE_%s", mode, NameOf(pipe));
  }
  if (mode == kVectorPair && core.IsCube()) Fail("flag", "mode 1 is for vector cores");
  if (mode == kAllOfAKind && core.run.blocks.size() > core.run.resident_blocks) {
    Fail("deadlock", "all %zu blocks must set this flag, but the chip runs only %u at once",
         core.run.blocks.size(), core.run.resident_blocks);
  }
  core.Use(pipe);

  const int channel = ChannelOf(mode, id), slot = core.origin.slot;
  const bool together = !core.IsCube() && mode != kCubeAndOneVector;
  const uint32_t per_block = together ? core.run.VectorsInBlock() : 1;
  const uint32_t senders = mode == kAllOfAKind ? per_block * core.run.blocks.size() : per_block;
  const uint64_t block = mode == kAllOfAKind ? 0 : core.origin.block;
  const uint64_t side = together ? 1 : slot;
  const uint64_t key =
      block << 42 | side << 40 | uint64_t(channel) << 32 | core.signals_sent[channel]++;
  const npu_sim::Meeting meeting{key, senders, mode == kAllOfAKind};
  core.outbox[channel].push_back(
      {meeting, core.origin, core.checks ? core.Completed(pipe) : Frontier{}});
  core.trace.Add(Step::kSignal, pipe);
  core.trace.meetings.push_back(meeting);

  Core *cube = core.block.cores[0].get(), *first = core.block.cores[1].get(),
       *second = core.block.cores[2].get();
  if (mode == kVectorPair) {
    Meet(channel, id, {first, second}, {first, second});
  } else if (mode == kCubeAndVectors) {
    core.IsCube() ? Meet(channel, id, {cube}, {first, second})
                  : Meet(channel, id, {first, second}, {cube});
  } else if (mode == kCubeAndOneVector) {
    core.IsCube()
        ? Meet(channel, CounterOf(mode, id % kFlagIds), {cube}, {id < kFlagIds ? first : second})
        : Meet(channel, CounterOf(mode, id + (slot - 1) * kFlagIds), {&core}, {cube});
  }
}

void Receive(Core& core, int mode, pipe_t pipe, int64_t id) {
  // Atlas A2 ignores both template arguments, and holds back every pipe.
  if (core.atlas_a2) mode = kAllOfAKind, pipe = PIPE_S;
  RequireUsable(core, mode, id);
  if (pipe == PIPE_ALL) Fail("flag", "a cross-core flag cannot be awaited on PIPE_ALL");
  core.Use(pipe);
  core.awaited = CounterOf(mode, id);
  auto& pending = core.inbox[core.awaited];
  if (pending.empty() && core.IsStalled()) core.FailStalled();
  if (pending.empty()) core.Suspend(Core::kWaiting);
  if (core.checks) core.Learn(pipe, pending.front().frontier);
  core.trace.Add(Step::kAwait, pipe);
  core.trace.meetings.push_back(pending.front().meeting);
  pending.pop_front();
}

}  // namespace

void SignalCores(int mode, pipe_t pipe, int64_t id) {
  Issue(ASCEND_SIM_CALLER, "CrossCoreSetFlag", [&](Core& core) { Send(core, mode, pipe, id); });
}

void AwaitCores(int mode, pipe_t pipe, int64_t id) {
  Issue(ASCEND_SIM_CALLER, "CrossCoreWaitFlag", [&](Core& core) { Receive(core, mode, pipe, id); });
}

// The reference describes SyncAll as these steps, on the flags that it reserves.
void SyncAllCores(bool vector_only) {
  Issue(ASCEND_SIM_CALLER, "SyncAll", [&](Core& core) {
    constexpr int kCubes = 11, kVectorsArrived = 12, kReleased = 13, kVectors = 14;
    core.BarrierAll();
    auto send = [&](int mode, int id) { Send(core, mode, PIPE_MTE3, id); };
    auto receive = [&](int id) { Receive(core, kAllOfAKind, PIPE_S, id); };
    if (vector_only && core.IsCube()) return;
    if (!vector_only && !core.run.IsMixed())
      Fail("deadlock", "SyncAll<false> waits for both kinds of core, but the kernel has only one");
    if (vector_only) {
      send(kAllOfAKind, kVectors), receive(kVectors);
    } else if (core.IsCube()) {
      receive(kVectorsArrived), send(kAllOfAKind, kCubes);
      receive(kCubes), send(kCubeAndVectors, kReleased);
    } else {
      send(kCubeAndVectors, kVectorsArrived), receive(kReleased);
    }
  });
}

bool MeetAcrossBlocks(Run& run) {
  if (!run.IsMixed() && !run.MeetsAsOneKind()) return false;
  bool met = false;
  for (const bool cubes : {true, false}) {
    std::vector<Core*> cores;
    for (Block& block : run.blocks) {
      for (auto& core : block.cores) {
        if (core && core->IsCube() == cubes) cores.push_back(core.get());
      }
    }
    for (int id = 0; id < kFlagIds && !cores.empty(); ++id) {
      const int channel = ChannelOf(kAllOfAKind, id);
      auto has_set = [&](Core* core) {
        return core->outbox.count(channel) && !core->outbox[channel].empty();
      };
      while (!cores.empty() && std::all_of(cores.begin(), cores.end(), has_set)) {
        auto all = std::make_shared<Frontier::Blocks>(run.blocks.size());
        for (Core* core : cores)
          core->outbox[channel].front().frontier.MergeInto(*all, core->origin.block);
        for (Core* core : cores) {
          Signal& own = core->outbox[channel].front();
          own.frontier = {(*all)[core->origin.block], all};
          Deliver(*core, *core, id, own);
          core->outbox[channel].pop_front();
        }
        met = true;
      }
    }
  }
  return met;
}

}  // namespace AscendSim
