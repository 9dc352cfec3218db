#include "races.h"

#include <algorithm>

namespace AscendSim {
namespace {

void Raise(Frontier::Lanes& lanes, const Frontier::Lanes& other) {
  for (size_t lane = 0; lane < lanes.size(); ++lane)
    lanes[lane] = std::max(lanes[lane], other[lane]);
}

bool SameLane(const Access& a, const Access& b) {
  return a.lane == b.lane && a.origin.block == b.origin.block;
}

bool Races(const Access& earlier, const Access& later, const Frontier& frontier) {
  if (earlier.number == 0 || (earlier.mode == later.mode && later.mode != Access::kWrite))
    return false;
  if (later.changes_nothing && earlier.mode == Access::kWrite &&
      earlier.origin.block != later.origin.block)
    return false;
  if (SameLane(earlier, later)) {
    // One copy may not write a byte twice, but an instruction may work in place.
    if (earlier.number == later.number) {
      return earlier.mode == later.mode && later.origin.pipe != PIPE_V;
    }
    if (earlier.in_order) return false;
  }
  return !frontier.Covers(earlier, later.origin.block);
}

}  // namespace

void Frontier::Join(const Frontier& other) {
  Raise(own, other.own);
  if (!other.others || other.others == others) return;
  if (!others) {
    others = other.others;
    return;
  }
  Blocks merged = *others;
  for (size_t block = 0; block < merged.size(); ++block)
    Raise(merged[block], (*other.others)[block]);
  if (merged == *other.others) {
    others = other.others;
  } else if (merged != *others) {
    others = std::make_shared<const Blocks>(std::move(merged));
  }
}

void Frontier::MergeInto(Blocks& all, uint32_t block) const {
  Raise(all[block], own);
  for (size_t other = 0; others && other < all.size(); ++other) Raise(all[other], (*others)[other]);
}

bool Frontier::Covers(const Access& access, uint32_t own_block) const {
  if (access.origin.block == own_block) return access.number <= own[access.lane];
  return others && access.number <= (*others)[access.origin.block][access.lane];
}

History::Stretches::iterator History::SplitAt(Stretches::iterator holder, uint64_t address) {
  if (holder->first == address) return holder;
  return stretches_.emplace_hint(std::next(holder), address, holder->second);
}

std::optional<Conflict> History::Record(uint64_t address, const Shape& shape, const Access& access,
                                        const Frontier& frontier) {
  if (stretches_.empty()) stretches_ = {{0, {}}, {UINT64_MAX, {}}};
  std::optional<Conflict> conflict;
  shape.ForEachRun([&](uint64_t offset, uint64_t bytes) {
    const uint64_t start = address + offset, end = start + bytes;
    auto stretch = SplitAt(std::prev(stretches_.upper_bound(start)), start);
    while (stretch->first < end) {
      auto next = std::next(stretch);
      if (next->first > end) next = SplitAt(stretch, end);
      auto& [write, since] = stretch->second;
      auto test = [&](const Access& earlier) {
        if (!Races(earlier, access, frontier)) return;
        if (!conflict) conflict = {earlier, stretch->first, next->first};
        if (conflict->end == stretch->first) conflict->end = next->first;
      };
      test(write);
      Access* own = nullptr;
      for (Access& earlier : since) {
        test(earlier);
        if (SameLane(earlier, access) && earlier.mode == access.mode) own = &earlier;
      }
      if (access.mode == Access::kWrite) {
        write = access;
        since.clear();
      } else if (own) {
        *own = access;
      } else {
        since.push_back(access);
      }
      stretch = next;
    }
  });
  return conflict;
}

}  // namespace AscendSim
