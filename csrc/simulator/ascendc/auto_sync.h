// The flags that the device compiler adds on a vector core with --cce-auto-sync: between dependent
// vector instructions, and between the scalar pipe and each other. It adds none among the others.
#pragma once

#include <vector>

#include "races.h"

namespace AscendSim {

struct Core;

class AutoSync {
 public:
  // Orders the core's current instruction after the earlier ones that this access depends on.
  void Before(Core& core, Ref ref, uint64_t bytes, Access::Mode mode);
  void AfterVectorBarrier() { since_barrier_.clear(); }

 private:
  struct Range {
    uint64_t start, end;
    bool writes;
    uint32_t number;  // Of the last instruction in it.
  };
  using Ranges = std::vector<Range>;

  static void Add(Ranges& ranges, const Range& range);
  static bool Depends(const Ranges& ranges, const Range& range, bool same_pipe);

  Ranges since_barrier_;
  // For each pipe, in UB and in global memory: what it has done that the scalar pipe has not waited
  // for, and the other way round.
  Ranges unseen_by_scalar_[PIPE_ALL][2], unseen_of_scalar_[PIPE_ALL][2];
};

}  // namespace AscendSim
