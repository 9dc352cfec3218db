#include <utility>

#include "ascend_sim/queue_calls.h"
#include "machine.h"

namespace AscendSim {
namespace {

constexpr int kMostBuffers = 64;
// On Atlas A2's cube core, a TPipe keeps M_MTE1 flags 0 to 2 set while it lives.
constexpr int kPipeCubeFlags = 3;

Place PlaceOf(const QueueBuffer& buffer) {
  return {NameOf(buffer.ref.memory), int64_t(buffer.ref.address), buffer.ref.end};
}

bool Holds(const QueueBuffer& buffer, Ref ref) {
  return ref.memory == buffer.ref.memory && buffer.ref.address <= ref.address &&
         ref.address < buffer.ref.end;
}

int FreeEventId(const Core& core, pipe_t from, pipe_t to) {
  const int id = __builtin_ctz(~unsigned{core.queues.taken_events[from][to]});
  if (id < kEventIds) return id;
  Fail("queue", "all %d ids of event %s_%s are taken; use fewer buffers, or call FreeAllEvent",
       kEventIds, NameOf(from), NameOf(to));
}

void SetFlagOf(Core& core, QueueBuffer& buffer, pipe_t from, pipe_t to) {
  buffer.event = FreeEventId(core, from, to);
  core.queues.taken_events[from][to] |= 1 << buffer.event;
  core.Set(from, to, buffer.event);
}

void AwaitFlagOf(Core& core, QueueBuffer& buffer, pipe_t from, pipe_t to) {
  if (buffer.event < 0) return;
  core.Wait(from, to, buffer.event);
  core.queues.taken_events[from][to] &= ~(1 << buffer.event);
  buffer.event = -1;
}

void AwaitFreed(Core& core, Queue& queue) {
  for (QueueBuffer& buffer : queue.buffers) {
    if (buffer.state == QueueBuffer::kFreed)
      AwaitFlagOf(core, buffer, queue.consumer, queue.producer);
  }
}

Queue& QueueOf(Core& core, uint32_t handle) {
  if (handle == 0) Fail("queue", "the queue has no buffers; call InitBuffer first");
  if (handle <= core.queues.forgotten)
    Fail("queue", "the queue's TPipe has been reset or destroyed; call InitBuffer again");
  return core.queues.all.at(handle - core.queues.forgotten - 1);
}

QueueBuffer& BufferOf(Queue& queue, Ref tensor) {
  for (QueueBuffer& buffer : queue.buffers) {
    if (Holds(buffer, tensor)) return buffer;
  }
  Fail("queue", "the tensor does not come from this queue");
}

QueueBuffer& HeldBufferOf(Queue& queue, Ref tensor) {
  QueueBuffer& buffer = BufferOf(queue, tensor);
  if (buffer.state == QueueBuffer::kHeld) return buffer;
  throw Finding{"queue",
                buffer.state == QueueBuffer::kQueued
                    ? "the tensor is still in the queue; call DeQue first"
                    : "the tensor has already been freed",
                PlaceOf(buffer), buffer.changed};
}

void Change(const Core& core, QueueBuffer& buffer, QueueBuffer::State state) {
  buffer.state = state;
  buffer.changed = core.origin;
}

void EndQueues(Core& core, const void* pool) {
  core.queues.ReportUnfreed(core, pool);
  for (Queue& queue : core.queues.all) {
    if (pool && queue.pool != pool) continue;
    AwaitFreed(core, queue);
    for (QueueBuffer& buffer : queue.buffers) buffer.state = QueueBuffer::kIdle;
  }
}

void ForgetQueues(Core& core) {
  core.queues.forgotten += core.queues.all.size();
  core.queues.all.clear();
  std::fill_n(&core.queues.taken_events[0][0], sizeof core.queues.taken_events, 0);
  for (uint32_t& used : core.registers.allocated) used = 0;
}

const void*& PipeCubeFlag(Core& core, int id) {
  return core.events[(PIPE_M * kPipes + PIPE_MTE1) * kEventIds + id];
}

}  // namespace

void Queues::CheckHeld(Core& core, Ref ref, uint64_t bytes) const {
  const QueueBuffer* withheld = nullptr;
  for (const Queue& queue : all) {
    for (const QueueBuffer& buffer : queue.buffers) {
      if (!Holds(buffer, ref) || buffer.state == QueueBuffer::kIdle) continue;
      if (buffer.state == QueueBuffer::kHeld) return;  // Pools may share memory.
      withheld = &buffer;
    }
  }
  if (!withheld) return;
  core.Report({"queue",
               withheld->state == QueueBuffer::kQueued
                   ? "it uses a tensor that is still in its queue; call DeQue first"
                   : "it uses a tensor after FreeTensor",
               {NameOf(ref.memory), int64_t(ref.address), int64_t(ref.address + bytes)},
               withheld->changed});
}

void Queues::ReportUnfreed(Core& core, const void* pool) {
  const Origin current = core.origin;
  for (const Queue& queue : all) {
    if (pool && queue.pool != pool) continue;
    for (const QueueBuffer& buffer : queue.buffers) {
      const bool queued = buffer.state == QueueBuffer::kQueued;
      if (!queued && buffer.state != QueueBuffer::kHeld) continue;
      core.origin = queued ? buffer.changed : buffer.allocated;
      core.Report(
          {"queue",
           queued ? "no DeQue ever takes this tensor" : "no FreeTensor ever frees this tensor",
           PlaceOf(buffer)});
    }
  }
  core.origin = current;
}

void StartPipe() {
  Core& core = *current_core;
  ForgetQueues(core);
  core.registers.atomic = Atomic::kNone;
  core.registers.mask_counts = false;
  core.registers.mask_low = core.registers.mask_high = ~uint64_t{0};
  if (!core.atlas_a2 || !core.IsCube()) return;
  for (int id = 0; id < kPipeCubeFlags; ++id) PipeCubeFlag(core, id) = ASCEND_SIM_CALLER;
  core.queues.taken_events[PIPE_M][PIPE_MTE1] = (1 << kPipeCubeFlags) - 1;
  core.queues.holds_cube_flags = true;
}

void EndPipe(bool destroys, bool drains) {
  if (!current_core) return;
  Issue(ASCEND_SIM_CALLER, destroys ? "TPipe::Destroy" : "TPipe::Reset", [&](Core& core) {
    EndQueues(core, nullptr);
    ForgetQueues(core);
    if (destroys && std::exchange(core.queues.holds_cube_flags, false)) {
      for (int id = 0; id < kPipeCubeFlags; ++id) {
        if (!std::exchange(PipeCubeFlag(core, id), nullptr))
          Fail("deadlock", "it waits for M_MTE1 id %d, its own flag, which the kernel took", id);
      }
    }
    // CATLASS destroys its TPipe before any instruction, when there is nothing to wait for.
    if (drains && !core.trace.steps.empty()) core.BarrierAll();
  });
}

void ResetPool(const void* pool) {
  Issue(ASCEND_SIM_CALLER, "TBufPool::Reset", [&](Core& core) { EndQueues(core, pool); });
}

void RequireRoom(const char* name, Memory memory, uint64_t end, uint64_t pool_end) {
  Issue(ASCEND_SIM_CALLER, name, [&](Core& core) {
    const uint64_t capacity = core.run.capacity[static_cast<int>(memory)];
    if (end <= std::min(capacity, pool_end)) return;
    Fail("bounds", "the buffers would end at byte %lu of %s, but %s ends at %lu", end,
         NameOf(memory), pool_end < capacity ? "their pool" : "it", std::min(capacity, pool_end));
  });
}

uint32_t AddQueue(const Route& route, const void* pool, uint32_t start, int64_t count,
                  uint32_t bytes) {
  uint32_t handle = 0;
  Issue(ASCEND_SIM_CALLER, "InitBuffer", [&](Core& core) {
    if (route.producer == PIPE_S)
      Fail("unsupported", "the simulator has no queue at this position");
    RequireRange("the number of buffers", count, 1, kMostBuffers);
    RequireRange("a buffer's length", bytes, 1, UINT32_MAX);
    Queue queue{route.producer, route.consumer, size_t(route.depth), pool, {}};
    for (; count > 0; --count, start += bytes)
      queue.buffers.push_back({{start, start + bytes, route.memory}});
    core.queues.all.push_back(std::move(queue));
    handle = core.queues.forgotten + core.queues.all.size();
  });
  return handle;
}

Ref AllocBuffer(uint32_t handle) {
  Ref ref;
  Issue(ASCEND_SIM_CALLER, "AllocTensor", [&](Core& core) {
    Queue& queue = QueueOf(core, handle);
    for (size_t tries = queue.buffers.size(); tries > 0; --tries) {
      QueueBuffer& buffer = queue.buffers[queue.next++ % queue.buffers.size()];
      if (buffer.state == QueueBuffer::kHeld || buffer.state == QueueBuffer::kQueued) continue;
      AwaitFlagOf(core, buffer, queue.consumer, queue.producer);
      Change(core, buffer, QueueBuffer::kHeld);
      buffer.allocated = core.origin;
      ref = buffer.ref;
      return;
    }
    const QueueBuffer& oldest = queue.buffers[queue.next % queue.buffers.size()];
    throw Finding{"queue",
                  Format("every buffer of the queue (it has %zu) is in use, so a card would hang "
                         "here; call FreeTensor first",
                         queue.buffers.size()),
                  PlaceOf(oldest), oldest.allocated};
  });
  return ref;
}

void PushBuffer(uint32_t handle, Ref tensor, const Route& route) {
  Issue(ASCEND_SIM_CALLER, "EnQue", [&](Core& core) {
    Queue& queue = QueueOf(core, handle);
    QueueBuffer& buffer = HeldBufferOf(queue, tensor);
    if (queue.depth > 0 && queue.waiting.size() == queue.depth) {
      throw Finding{
          "queue",
          Format("the queue overflows: its depth is %zu; call DeQue first, or raise the depth",
                 queue.depth),
          {},
          queue.buffers[queue.waiting.front()].changed};
    }
    queue.waiting.push_back(&buffer - queue.buffers.data());
    SetFlagOf(core, buffer, route.producer, route.consumer);
    Change(core, buffer, QueueBuffer::kQueued);
  });
}

Ref PopBuffer(uint32_t handle, const Ref* in_place, const Route& route) {
  Ref ref;
  Issue(ASCEND_SIM_CALLER, "DeQue", [&](Core& core) {
    Queue& queue = QueueOf(core, handle);
    auto entry = queue.waiting.begin();
    if (in_place)
      entry =
          std::find(entry, queue.waiting.end(), &BufferOf(queue, *in_place) - queue.buffers.data());
    if (entry == queue.waiting.end()) Fail("queue", "there is no tensor to take; call EnQue first");
    QueueBuffer& buffer = queue.buffers[*entry];
    queue.waiting.erase(entry);
    AwaitFlagOf(core, buffer, route.producer, route.consumer);
    Change(core, buffer, QueueBuffer::kHeld);
    ref = buffer.ref;
  });
  return ref;
}

void FreeBuffer(uint32_t handle, Ref tensor) {
  Issue(ASCEND_SIM_CALLER, "FreeTensor", [&](Core& core) {
    Queue& queue = QueueOf(core, handle);
    QueueBuffer& buffer = HeldBufferOf(queue, tensor);
    SetFlagOf(core, buffer, queue.consumer, queue.producer);
    Change(core, buffer, QueueBuffer::kFreed);
  });
}

void FreeQueueEvents(uint32_t handle) {
  Issue(ASCEND_SIM_CALLER, "FreeAllEvent",
        [&](Core& core) { AwaitFreed(core, QueueOf(core, handle)); });
}

QueueCounts CountBuffers(uint32_t handle) {
  QueueCounts counts{};
  Issue(ASCEND_SIM_CALLER, "TQue", [&](Core& core) {
    for (const QueueBuffer& buffer : QueueOf(core, handle).buffers) {
      counts.queued += buffer.state == QueueBuffer::kQueued;
      counts.idle += buffer.state == QueueBuffer::kIdle || buffer.state == QueueBuffer::kFreed;
    }
  });
  return counts;
}

int TakeEventId(pipe_t from, pipe_t to, bool keeps) {
  int id = 0;
  Issue(ASCEND_SIM_CALLER, keeps ? "AllocEventID" : "FetchEventID", [&](Core& core) {
    id = FreeEventId(core, from, to);
    core.queues.taken_events[from][to] |= keeps << id;
  });
  return id;
}

void ReleaseEventId(pipe_t from, pipe_t to, int id) {
  Issue(ASCEND_SIM_CALLER, "ReleaseEventID", [&](Core& core) {
    RequireRange("the event id", id, 0, kEventIds - 1);
    uint8_t& taken = core.queues.taken_events[from][to];
    if (!(taken >> id & 1)) Fail("queue", "AllocEventID did not give id %d of this event", id);
    taken &= ~(1 << id);
  });
}

}  // namespace AscendSim
