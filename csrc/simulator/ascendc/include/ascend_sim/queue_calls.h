// What the simulator's library does for TPipe and TQue. A queue's handle is 0 until InitBuffer.
#pragma once

#include "library.h"

#pragma GCC visibility push(default)
namespace AscendSim {

// The pipe that fills a queue's buffers, and the one that uses them.
struct Route {
  pipe_t producer, consumer;
  Memory memory;
  int32_t depth;
};

struct QueueCounts {
  int32_t queued, idle;
};

ASCEND_SIM_CALL void StartPipe();
ASCEND_SIM_CALL void EndPipe(bool destroys, bool drains);
ASCEND_SIM_CALL void ResetPool(const void* pool);
ASCEND_SIM_CALL void RequireRoom(const char* name, Memory, uint64_t end, uint64_t pool_end);

ASCEND_SIM_CALL uint32_t AddQueue(const Route&, const void* pool, uint32_t start, int64_t count,
                                  uint32_t bytes);
ASCEND_SIM_CALL Ref AllocBuffer(uint32_t queue);
ASCEND_SIM_CALL void PushBuffer(uint32_t queue, Ref tensor, const Route&);
ASCEND_SIM_CALL Ref PopBuffer(uint32_t queue, const Ref* in_place, const Route&);
ASCEND_SIM_CALL void FreeBuffer(uint32_t queue, Ref tensor);
ASCEND_SIM_CALL void FreeQueueEvents(uint32_t queue);
ASCEND_SIM_CALL QueueCounts CountBuffers(uint32_t queue);

ASCEND_SIM_CALL int TakeEventId(pipe_t from, pipe_t to, bool keeps);
ASCEND_SIM_CALL void ReleaseEventId(pipe_t from, pipe_t to, int id);

}  // namespace AscendSim
#pragma GCC visibility pop
