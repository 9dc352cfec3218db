// The scalar pipe's accesses to UB and, through its data cache or past it, to global memory.
//
// A write takes effect at once. A read that is sure to reach memory is taken for a poll: it orders
// its core after the write that it sees, and one that sees nothing new lets the other cores run.
#include <cstdio>

#include "lanes.h"

namespace AscendSim {
namespace {

constexpr uint32_t kMostIdlePolls = 4096;

uint64_t LineOf(uint64_t address) {
  return address / DataCache::kLineBytes * DataCache::kLineBytes;
}

uint64_t KeyAt(Run& run, uint64_t address) {
  const auto store = run.scalar_stores.find(address);
  return store == run.scalar_stores.end() ? 0 : store->second.signal.meeting.key;
}

void Follow(Core& core, const Signal& signal) {
  const uint32_t block = signal.origin.block;
  if (block == core.origin.block && signal.origin.slot == core.origin.slot) return;
  if (block > core.origin.block && block >= core.run.resident_blocks) {
    Fail("deadlock", "it waits for block %u, but the chip runs only %u at once", block,
         core.run.resident_blocks);
  }
  core.trace.Add(Step::kAwait, PIPE_S);
  core.trace.meetings.push_back(signal.meeting);
  if (!core.checks) return;
  auto all = std::make_shared<Frontier::Blocks>(core.run.blocks.size());
  signal.frontier.MergeInto(*all, block);
  core.Learn(PIPE_S, {(*all)[core.origin.block], all});
}

void Poll(Core& core, Ref source, void* value) {
  core.RequireAllocated(source, SizeOf(source.type));
  uint64_t work = 0;
  for (int pipe = PIPE_V; pipe < kPipes; ++pipe) work += core.issued[pipe];
  DataCache& cache = core.data_cache;
  const auto [entry, first] = cache.polled.insert({source.address, {0, work}});
  DataCache::Seen& seen = entry->second;
  // Polls that find nothing are free: their number here is the host's doing.
  if (first) core.Charge(core.rates.l2_latency);
  std::unique_lock lock(core.run.global_mutex);
  if (!first && KeyAt(core.run, source.address) == seen.key) {
    const uint64_t stores = core.run.scalar_store_count;
    lock.unlock();
    core.Suspend(Core::kPolling);
    lock.lock();
    const bool idle = work == seen.work && stores == core.run.scalar_store_count;
    cache.idle_polls = idle ? cache.idle_polls + 1 : 0;
    if (cache.idle_polls == kMostIdlePolls)
      Fail("deadlock", "it keeps reading global memory that no core's scalar pipe changes");
  }
  std::memcpy(value, reinterpret_cast<const void*>(source.address), SizeOf(source.type));
  const uint64_t key = KeyAt(core.run, source.address);
  if (key != seen.key) Follow(core, core.run.scalar_stores.at(source.address).signal);
  seen = {key, work};
}

// A cache writes whole lines back, so two cores may not both hold changes to one.
void CheckLineIsOwn(Core& core, uint64_t address) {
  const Access access{core.origin, core.issued[PIPE_S], uint8_t(core.origin.slot * kLanesInCore),
                      Access::kWrite, true};
  const auto conflict = core.run.cache_line_history.Record(LineOf(address), {DataCache::kLineBytes},
                                                           access, core.frontiers[PIPE_S]);
  if (!conflict) return;
  core.Report(
      {"race",
       "another core writes to the same 64-byte line of the data cache, and either may undo "
       "the other; use DataCopyPad or WriteGmByPassDCache",
       {},
       conflict->earlier.origin});
}

void WriteGlobal(Core& core, Ref destination, const void* value, bool cached) {
  const uint64_t size = SizeOf(destination.type);
  RequireMultiple("the address", destination.address, size);
  const View view = core.Write(destination, {size});
  core.Charge(core.rates.issue);
  Run& run = core.run;
  std::lock_guard lock(run.global_mutex);
  core.Store(view, 0, static_cast<const uint8_t*>(value), nullptr, size, false);
  const npu_sim::Meeting meeting{ScalarStore::kKeys | ++run.scalar_store_count, 1};
  const ScalarStore store{{meeting, core.origin, core.checks ? core.Completed(PIPE_S) : Frontier{}},
                          size};
  run.scalar_stores.insert_or_assign(destination.address, store);
  core.trace.Add(Step::kSignal, PIPE_S);
  core.trace.meetings.push_back(meeting);
  if (!cached || !core.checks) return;
  CheckLineIsOwn(core, destination.address);
  run.unflushed.insert_or_assign(destination.address, store);
  core.data_cache.dirty.insert(destination.address);
}

}  // namespace

void ReadScalar(Ref source, void* value) {
  Issue(ASCEND_SIM_CALLER, "GetValue", [&](Core& core) {
    core.Start(PIPE_S, true);
    const bool global = source.memory == Memory::kGm;
    if (global && core.data_cache.invalidated.erase(LineOf(source.address)))
      return Poll(core, source, value);
    if (!global) RequireMemory("a local tensor that the scalar pipe reads", source, Memory::kUb);
    if (!global && !core.computes)
      Fail("unsupported", "timing-only mode computes no value for it to read");
    const uint64_t size = SizeOf(source.type);
    const View view = core.Read(source, {size});
    core.Charge(global ? core.rates.l2_latency : core.rates.vector_latency);
    std::memcpy(value, view.data, size);
    if (IsKnown(view, 0, size)) return;
    // Scalars carry no shadow, and may steer the kernel, so this counts as reaching the output.
    const int64_t start = source.address - (view.range ? view.range->start() : 0);
    core.Report(
        {"uninitialised",
         "it reads a value that nothing has written",
         {view.range ? view.range->name : NameOf(source.memory), start, start + int64_t(size)}});
  });
}

void WriteScalar(Ref destination, const void* value) {
  Issue(ASCEND_SIM_CALLER, "SetValue", [&](Core& core) {
    core.Start(PIPE_S, true);
    if (destination.memory == Memory::kGm) return WriteGlobal(core, destination, value, true);
    RequireMemory("the tensor", destination, Memory::kUb);
    const uint64_t size = SizeOf(destination.type);
    core.Store(core.Write(destination, {size}), 0, static_cast<const uint8_t*>(value), nullptr,
               size, false);
    core.Charge(core.rates.issue);
  });
}

void ReadUncached(const char* name, Ref source, void* value) {
  Issue(ASCEND_SIM_CALLER, name, [&](Core& core) {
    core.Start(PIPE_S, true);
    Poll(core, source, value);
  });
}

void WriteUncached(const char* name, Ref destination, const void* value) {
  Issue(ASCEND_SIM_CALLER, name, [&](Core& core) {
    core.Start(PIPE_S, true);
    WriteGlobal(core, destination, value, false);
  });
}

void FlushDataCache(Ref line, bool whole) {
  Issue(ASCEND_SIM_CALLER, "DataCacheCleanAndInvalid", [&](Core& core) {
    DataCache& cache = core.data_cache;
    const uint64_t start = LineOf(line.address);
    cache.invalidated.insert(start);
    const auto first = whole ? cache.dirty.begin() : cache.dirty.lower_bound(start);
    const auto last =
        whole ? cache.dirty.end() : cache.dirty.lower_bound(start + DataCache::kLineBytes);
    std::lock_guard lock(core.run.global_mutex);
    std::for_each(first, last, [&](uint64_t address) { core.run.unflushed.erase(address); });
    cache.dirty.erase(first, last);
  });
}

// It orders nothing and takes no time, so that adding one hides no race.
void Dump(Ref tensor, uint32_t label, uint32_t count) {
  Issue(ASCEND_SIM_CALLER, "DumpTensor", [&](Core& core) {
    const uint64_t size = SizeOf(tensor.type), bytes = count * size;
    View view{reinterpret_cast<uint8_t*>(tensor.address), nullptr};
    if (tensor.memory == Memory::kGm) {
      core.RequireAllocated(tensor, bytes);
    } else {
      if (tensor.address + bytes > core.run.capacity[static_cast<int>(tensor.memory)])
        core.FailLocal(tensor, bytes, 1, Access::kRead);
      // Each kind of core passes over the other's buffers.
      if ((tensor.memory == Memory::kUb) == core.IsCube()) return;
      const Buffer& buffer = core.block.storage->BufferOf(tensor.memory, core.origin.slot);
      view = {buffer.data + tensor.address, core.checks ? buffer.shadow + tensor.address : nullptr};
    }
    if (!core.computes) return;
    std::string text = Format("DumpTensor %u: block %u, %s in %s:", label, core.origin.block,
                              NameOf(tensor.type), NameOf(tensor.memory));
    for (uint64_t at = 0; at < bytes; at += size) {
      const uint8_t* const element = view.data + at;
      text += !IsKnown(view, at, size)    ? " ?"
              : tensor.type == Type::kB64 ? Format(" %ld", LoadAs<int64_t>(element))
                                          : Format(" %.10g", NumberAt(element, tensor.type));
    }
    std::puts(text.c_str());
  });
}

}  // namespace AscendSim
