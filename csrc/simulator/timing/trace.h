// What a core did, in program order, reduced to what the clock needs.
#pragma once

#include <cstdint>
#include <vector>

namespace npu_sim {

constexpr int kPipes = 7;  // The scalar pipe, which issues for all, is number 0.
constexpr int kEventIds = 8;

struct Step {
  enum Kind : uint8_t {
    kWork,      // Occupies the pipe for `cycles`; the result is ready `detail` cycles later.
    kBatch,     // `detail` instructions in a row, with no latency, that take `cycles` together.
    kTransfer,  // The trace's next Transfer.
    kSet,       // Event `detail`.
    kWait,
    kBarrier,
    kBarrierAll,
    kSignal,  // The trace's next Meeting.
    kAwait,
    kFollow,   // The pipe's next instruction trails release number `release`, fractal by fractal.
    kRelease,  // The pipe's last instruction hands fractals of L0C over by unit flags.
  };
  Kind kind;
  uint8_t pipe;
  uint16_t detail;
  union {
    float cycles;
    uint32_t release;
  };
};

// Rows of global memory that one instruction reads or writes.
struct Transfer {
  uint64_t address, row_bytes, rows, row_stride, matrices, matrix_stride;
  float cycles;      // Of the transfers' clock, on its pipe, if L2 has every line and is idle.
  bool is_strided;   // A read that waits for each line that L2 has not.
  bool bypasses_l2;  // It goes to HBM, and leaves the L2 as it is.
};

// One completion of a cross-core flag: `senders` cores must signal it.
struct Meeting {
  uint64_t key;
  uint32_t senders;
  bool spans_blocks = false;
};

struct Trace {
  std::vector<Step> steps;
  std::vector<Transfer> transfers;
  std::vector<Meeting> meetings;
  int64_t follows = -1;  // The trace that must end before this one's core is free.

  void Add(Step::Kind kind, uint8_t pipe, uint16_t detail = 0, float cycles = 0) {
    steps.push_back({kind, pipe, detail, {cycles}});
  }

  // For an instruction that takes longer to run than to issue, joining a batch changes no time.
  void AddToBatch(uint8_t pipe, float cycles) {
    Step* const last = steps.empty() ? nullptr : &steps.back();
    if (!last || last->kind != Step::kBatch || last->pipe != pipe || last->detail == 255) {
      return Add(Step::kBatch, pipe, 1, cycles);
    }
    ++last->detail;
    last->cycles += cycles;
  }
};

}  // namespace npu_sim
