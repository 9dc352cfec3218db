// A core's TQues. Each call becomes the flag that it stands for, and misuse is reported.
#pragma once

#include <deque>
#include <vector>

#include "finding.h"

namespace AscendSim {

struct Core;

struct QueueBuffer {
  enum State : uint8_t { kIdle, kHeld, kQueued, kFreed };
  Ref ref;
  State state = kIdle;
  Origin allocated = {}, changed = {};
  int event = -1;  // The id of the flag that EnQue or FreeTensor has set.
};

struct Queue {
  pipe_t producer, consumer;
  size_t depth;
  const void* pool;  // The TBufPool that it is in, if any.
  std::vector<QueueBuffer> buffers;
  std::deque<size_t> waiting = {};
  size_t next = 0;
};

struct Queues {
  // Reports an access to a buffer that its queue has not handed to the kernel.
  void CheckHeld(Core& core, Ref ref, uint64_t bytes) const;
  // Of one pool's queues, or of all.
  void ReportUnfreed(Core& core, const void* pool);

  std::vector<Queue> all;
  uint32_t forgotten = 0;  // How many came before `all`, under a TPipe that has since been reset.
  uint8_t taken_events[PIPE_ALL][PIPE_ALL] = {};
  bool holds_cube_flags = false;
};

}  // namespace AscendSim
