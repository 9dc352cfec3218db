// Happens-before between instructions, and the past accesses to a memory that it is tested on.
//
// Instructions on a lane are numbered as they are issued. A lane is a pipe of a core, except that
// the fixpipe has a second for its reads of L0C, which unit flags order ahead of its writes.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "finding.h"
#include "region.h"

namespace AscendSim {

constexpr int kCoresInBlock = 3, kLanesInCore = 8, kL0CReadLane = 7;

struct Access {
  enum Mode : uint8_t { kRead, kWrite, kAtomic };
  Origin origin;
  uint32_t number = 0;  // 0: no access yet.
  uint8_t lane = 0;     // Among its block's.
  Mode mode = kRead;
  bool in_order = false;         // The hardware finishes it before later instructions of its pipe.
  bool changes_nothing = false;  // Cores may all store the same result.
};

// The instructions that are known to be complete at some point of a block's program.
struct Frontier {
  using Lanes = std::array<uint32_t, kCoresInBlock * kLanesInCore>;
  using Blocks = std::vector<Lanes>;

  Lanes own{};
  // Only barriers over all cores tell of other blocks, so frontiers can share what they know.
  std::shared_ptr<const Blocks> others;

  void Join(const Frontier& other);
  // Adds this frontier of block `block` to a view of all blocks.
  void MergeInto(Blocks& all, uint32_t block) const;
  bool Covers(const Access& access, uint32_t own_block) const;
};

struct Conflict {
  Access earlier;
  uint64_t start, end;
};

// For each byte of a memory, its last write and each lane's last read or atomic update since.
class History {
 public:
  // Records an access made at `frontier`. Returns the first one before it that is not ordered.
  std::optional<Conflict> Record(uint64_t address, const Shape& shape, const Access& access,
                                 const Frontier& frontier);

 private:
  struct Stretch {
    Access write;
    std::vector<Access> since;
  };
  using Stretches = std::map<uint64_t, Stretch>;  // Each lasts until the next one starts.

  Stretches::iterator SplitAt(Stretches::iterator holder, uint64_t address);

  Stretches stretches_;
};

}  // namespace AscendSim
