// Sums, maxima and minima: of pairs, of blocks, of repeats and of whole tensors.
#include "ascend_sim/vector_calls.h"
#include "lanes.h"

namespace AscendSim {
namespace {

using AscendC::ReduceOrder;
using AscendC::ReduceType;

constexpr float kCyclesPerTree = 7;  // For each repeat, from the reference's table of rates.

struct Partial {
  float value = 0;
  uint32_t index = 0;
  bool present = false, known = true;
};

struct Reducer {
  // Every sum is rounded to the elements' type. Of equal values, the first one's index stays.
  Partial Join(const Partial& a, const Partial& b) const {
    if (!a.present || !b.present) return a.present ? a : b;
    Partial joined = a;
    if (kind == ReduceType::SUM) {
      joined.value = type == Type::kF16 ? float(half(a.value + b.value)) : a.value + b.value;
    } else if (a.value == a.value &&
               !(kind == ReduceType::MAX ? b.value <= a.value : b.value >= a.value)) {
      joined = b;
    }
    joined.known = a.known && b.known;
    return joined;
  }

  // Joins neighbours, level by level, until each group of `group` is in its first place.
  void Fold(Partial* partials, uint64_t count, uint64_t group) const {
    for (uint64_t step = 1; step < group; step *= 2) {
      for (uint64_t i = 0; i + step < count; i += 2 * step)
        partials[i] = Join(partials[i], partials[i + step]);
    }
  }

  void FoldRepeat(Core& core, const Sweep& sweep, Ref src, uint64_t repeat, uint64_t group,
                  Partial* partials) const {
    uint8_t data[kRepeatBytes] = {}, shadow[kRepeatBytes] = {};
    const View held{data, core.checks ? shadow : nullptr};
    sweep.Transfer(src, 1, repeat, held, Access::kRead);
    for (uint32_t lane = 0; lane < sweep.width; ++lane) {
      const uint8_t* const element = data + lane * sweep.size;
      partials[lane] = {type == Type::kF16 ? float(LoadAs<half>(element)) : LoadAs<float>(element),
                        lane, sweep.Has(repeat, lane),
                        IsKnown(held, lane * sweep.size, sweep.size)};
    }
    if (core.computes) Fold(partials, sweep.width, group);
  }

  uint64_t BytesOf(ReduceOrder order) const {
    if (order == ReduceOrder::ORDER_ONLY_INDEX) return 4;
    return (order == ReduceOrder::ORDER_ONLY_VALUE ? 1 : 2) * SizeOf(type);
  }

  // An index is stored as an integer of the value's size.
  void Store(Core& core, Ref dst, uint64_t offset, uint64_t alignment, const Partial& result,
             ReduceOrder order) const {
    const uint64_t size = SizeOf(type), bytes = BytesOf(order);
    const View view = TouchAt(core, dst, offset, bytes, Access::kWrite, alignment);
    SetKnown(view, 0, bytes, result.known);
    if (order == ReduceOrder::ORDER_ONLY_INDEX) return StoreAs(view.data, result.index);
    const bool index_first = order == ReduceOrder::ORDER_INDEX_VALUE;
    StoreNumber(view.data + index_first * size, type, result.value);
    if (bytes > size) std::memcpy(view.data + !index_first * size, &result.index, size);
  }

  ReduceType kind;
  Type type;
};

Reducer StartReduction(Core& core, ReduceType kind, Ref dst, Ref src) {
  StartVector(core, {dst, src});
  RequireType(core, src.type, {Type::kF16, Type::kF32});
  RequireType(core, dst.type, {src.type});
  return {kind, src.type};
}

}  // namespace

void ReduceGroups(const char* name, ReduceType kind, Group group, Ref dst, Ref src,
                  const Lanes& lanes, ReduceOrder order) {
  Issue(ASCEND_SIM_CALLER, name, [&](Core& core) {
    const Reducer reducer = StartReduction(core, kind, dst, src);
    if (group == Group::kPair && kind != ReduceType::SUM)
      Fail("unsupported", "pairs can only be summed");
    if (group != Group::kRepeat || kind == ReduceType::SUM) order = ReduceOrder::ORDER_ONLY_VALUE;
    const Sweep sweep(core, lanes, src.type);
    const uint64_t length =
        group == Group::kPair ? 2 : sweep.width / (group == Group::kBlock ? 8 : 1);
    const uint64_t bytes = reducer.BytesOf(order), repeat_bytes = sweep.width / length * bytes;
    Partial partials[kRepeatBytes / 2];
    for (uint64_t repeat = 0; repeat < sweep.repeats;
         repeat = NextRepeat(core, repeat, sweep.repeats)) {
      reducer.FoldRepeat(core, sweep, src, repeat, length, partials);
      for (uint64_t first = 0; first < sweep.width; first += length) {
        bool chosen = false;
        for (uint64_t lane = first; lane < first + length; ++lane)
          chosen |= sweep.Has(repeat, lane);
        if (!chosen && !core.atlas_a2)
          partials[first] = {0, 0, true, false};  // What Ascend 950 leaves there is not simulated.
        if (!chosen && core.atlas_a2) continue;
        reducer.Store(core, dst,
                      repeat * lanes.repeat_stride[0] * repeat_bytes + first / length * bytes,
                      std::min(repeat_bytes, kBlockBytes), partials[first], order);
      }
    }
    const bool slow = group == Group::kRepeat || (group == Group::kBlock && src.type == Type::kF16);
    if (sweep.repeats > 0) ChargeVector(core, sweep.repeats * (slow ? kCyclesPerTree : 1));
  });
}

void ReduceAll(ReduceType kind, Ref dst, Ref src, Ref scratch, const Lanes& lanes,
               bool with_index) {
  const bool sums = kind == ReduceType::SUM;
  const char* const name = sums ? "ReduceSum" : kind == ReduceType::MAX ? "ReduceMax" : "ReduceMin";
  Issue(ASCEND_SIM_CALLER, name, [&](Core& core) {
    const Reducer reducer = StartReduction(core, kind, dst, src);
    const Sweep sweep(core, lanes, src.type, core.run.chip.ub_bytes);
    if (sweep.repeats == 0) return;
    // This form adds the repeats in turn, in a register, and the scalar pipe stores the sum.
    const bool accumulates =
        sums && core.atlas_a2 && lanes.form != Lanes::kLeading && lanes.form != Lanes::kBits;
    std::vector<Partial> results;
    Partial partials[kRepeatBytes / 2];
    for (uint64_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      reducer.FoldRepeat(core, sweep, src, repeat, sweep.width, partials);
      partials[0].index += repeat * sweep.width;
      if (accumulates && repeat > 0) {
        results[0] = reducer.Join(results[0], partials[0]);
      } else {
        results.push_back(partials[0]);
      }
    }
    reducer.Fold(results.data(), results.size(), results.size());
    const bool two_passes = core.atlas_a2 && !accumulates;
    if (two_passes) {
      RequireMemory("the temporary buffer", scratch, Memory::kUb);
      const uint64_t bytes = sweep.repeats * (sums ? 1 : 2) * sweep.size;
      SetKnown(TouchAt(core, scratch, 0, bytes, Access::kWrite), 0, bytes, false);
    }
    const ReduceOrder order =
        with_index ? ReduceOrder::ORDER_VALUE_INDEX : ReduceOrder::ORDER_ONLY_VALUE;
    reducer.Store(core, dst, 0, sweep.size, results[0], order);
    ChargeVector(core, sweep.repeats * kCyclesPerTree +
                           two_passes * (core.rates.vector_latency +
                                         CeilDiv(sweep.repeats, sweep.width) * kCyclesPerTree));
    core.last_sum = results[0].value;
    if (accumulates) core.Order(PIPE_V, PIPE_S);
  });
}

double LastSum() {
  Issue(ASCEND_SIM_CALLER, "GetReduceRepeatSumSpr", [](Core& core) {
    if (!core.computes) Fail("unsupported", "timing-only mode computes no value for it to read");
  });
  return current_core->last_sum;
}

}  // namespace AscendSim
