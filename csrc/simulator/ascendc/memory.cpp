// Every access to memory passes through here: bounds, alignment, races and unknown bytes.
#include <cstring>

#include "elements.h"
#include "machine.h"

namespace AscendSim {
namespace {

const char* VerbOf(Access::Mode mode) {
  return mode == Access::kRead ? "reads" : mode == Access::kWrite ? "writes" : "atomically updates";
}

Place PlaceIn(const GlobalRange* range, uint64_t start, uint64_t end) {
  const uint64_t base = range ? range->start() : 0;
  return {range ? range->name : NameOf(Memory::kGm), int64_t(start - base), int64_t(end - base)};
}

void RequireWithinRows(const GlobalRange& range, uint64_t address, const Shape& shape) {
  if (range.row_stride <= range.row_bytes) return;
  auto check = [&](uint64_t offset, uint64_t bytes) {
    const uint64_t start = address + offset;
    if ((start - range.start()) % range.row_stride + bytes <= range.row_bytes) return;
    throw Finding{"bounds", Format("it writes between the rows of %s", range.name),
                  PlaceIn(&range, start, start + bytes)};
  };
  const bool in_step =
      shape.inner.stride == range.row_stride && shape.middle.count * shape.outer.count == 1;
  if (in_step) return check(0, shape.bytes);
  shape.ForEachRun(check);
}

// The operand that holds an access. Null if the launch names none and an allocation holds it.
const GlobalRange* FindRange(const Run& run, uint64_t start, uint64_t end, Access::Mode mode) {
  if (run.operands.empty()) {
    int32_t device;
    void* base;
    size_t bytes;
    if (npuSimFindAllocation(reinterpret_cast<void*>(start), &device, &base, &bytes) &&
        device == run.device && end <= reinterpret_cast<uint64_t>(base) + bytes) {
      return nullptr;
    }
    throw Finding{"bounds", Format("it %s outside the device's allocations", VerbOf(mode)),
                  PlaceIn(nullptr, start, end)};
  }
  const GlobalRange* nearest = nullptr;
  uint64_t least_excess = UINT64_MAX;
  for (const GlobalRange& range : run.operands) {
    const uint64_t first = range.start(), last = first + range.bytes;
    const uint64_t excess = (start < first ? first - start : 0) + (end > last ? end - last : 0);
    if (excess == 0 && (mode == Access::kRead || range.use != Use::kInput)) return &range;
    if (excess < least_excess) nearest = &range, least_excess = excess;
  }
  const std::string message =
      least_excess == 0 ? Format("it %s %s, which is an input", VerbOf(mode), nearest->name)
                        : Format("it %s outside every operand; the nearest is %s, of %lu bytes",
                                 VerbOf(mode), nearest->name, nearest->bytes);
  throw Finding{"bounds", message, PlaceIn(nearest, start, end)};
}

// Whether anything may write these bytes. If not, reading them cannot race.
bool IsWritable(const Run& run, uint64_t start, uint64_t end) {
  for (const GlobalRange& range : run.operands) {
    if (range.use != Use::kInput && start < range.start() + range.bytes && range.start() < end)
      return true;
  }
  return run.operands.empty();
}

std::optional<Conflict> Record(const Core& core, History& history, Ref ref, const Shape& shape,
                               Access::Mode mode) {
  const pipe_t pipe = core.origin.pipe;
  const int lane = pipe == PIPE_FIX && ref.memory == Memory::kL0C ? kL0CReadLane : pipe;
  const Access access{
      core.origin, core.issued[pipe], uint8_t(core.origin.slot * kLanesInCore + lane),
      mode,        core.in_order,     core.changes_nothing};
  return history.Record(ref.address, shape, access, core.frontiers[pipe]);
}

void ReportRace(Core& core, const Conflict& conflict, Access::Mode mode, Place place) {
  const Origin& other = conflict.earlier.origin;
  const bool same_core = other.block == core.origin.block && other.slot == core.origin.slot;
  const bool same_pipe = same_core && other.pipe == core.origin.pipe;
  if (same_pipe && conflict.earlier.number == core.issued[other.pipe]) {
    return core.Report({"limit", "its destination overlaps itself", place});
  }
  const std::string fix =
      !same_core  ? "cross-core flag"
      : same_pipe ? Format("PipeBarrier<PIPE_%s>", NameOf(other.pipe))
                  : Format("flag from %s to %s", NameOf(other.pipe), NameOf(core.origin.pipe));
  core.Report({"race",
               Format("it %s what an earlier %s %s, and no %s orders them", VerbOf(mode),
                      other.instruction, VerbOf(conflict.earlier.mode), fix.c_str()),
               place, other});
}

template <class T, class Wide>
void Combine(Atomic atomic, uint8_t* to, const uint8_t* from, uint64_t bytes) {
  for (uint64_t at = 0; at + sizeof(T) <= bytes; at += sizeof(T)) {
    const Wide a = LoadAs<T>(to + at), b = LoadAs<T>(from + at);
    StoreAs<T>(to + at, T(atomic == Atomic::kAdd   ? a + b
                          : atomic == Atomic::kMax ? Larger(a, b)
                                                   : Smaller(a, b)));
  }
}

// The first stretch of unknown bytes in a shadow, as offsets.
std::optional<std::pair<uint64_t, uint64_t>> FirstUnknown(const uint8_t* shadow, uint64_t bytes) {
  auto* first =
      shadow ? static_cast<const uint8_t*>(std::memchr(shadow, kUnknown, bytes)) : nullptr;
  if (!first) return std::nullopt;
  return std::pair(first - shadow, std::find(first, shadow + bytes, kKnown) - shadow);
}

// Copies move whole blocks, so without knowing which bytes are wanted only an empty one is a fault.
std::optional<std::pair<uint64_t, uint64_t>> FirstUnknownBlock(const uint8_t* shadow,
                                                               uint64_t bytes) {
  if (!FirstUnknown(shadow, bytes)) return std::nullopt;
  for (uint64_t at = 0; at < bytes; at += kBlockBytes) {
    if (!std::memchr(shadow + at, kKnown, std::min(kBlockBytes, bytes - at)))
      return std::pair(at, at + FirstUnknown(shadow + at, bytes - at)->second);
  }
  return std::nullopt;
}

}  // namespace

void Core::FailLocal(Ref ref, uint64_t extent, uint64_t alignment, Access::Mode mode) const {
  const uint64_t capacity = run.capacity[static_cast<int>(ref.memory)];
  const Place place{NameOf(ref.memory), int64_t(ref.address), int64_t(ref.address + extent)};
  if (ref.memory == Memory::kNone)
    Fail("bounds", "it %s a tensor that was never given memory", VerbOf(mode));
  if (ref.address % alignment) {
    throw Finding{"limit", Format("the address must be a multiple of %lu bytes", alignment), place};
  }
  const bool buffer = ref.address + extent > capacity;
  throw Finding{"bounds",
                Format("it %s past the end of %s, at byte %lu", VerbOf(mode),
                       buffer ? place.memory : "its tensor", buffer ? capacity : ref.end),
                place};
}

void Core::CheckLocal(Buffer& buffer, Ref ref, Shape shape, Access::Mode mode) {
  queues.CheckHeld(*this, ref, shape.Extent());
  if (auto conflict = Record(*this, buffer.history, ref, shape, mode)) {
    ReportRace(*this, *conflict, mode,
               {NameOf(ref.memory), int64_t(conflict->start), int64_t(conflict->end)});
  }
  if (mode == Access::kRead) return;
  const uint64_t first = ref.address / Buffer::kPageBytes,
                 last = (ref.address + shape.Extent() - 1) / Buffer::kPageBytes;
  buffer.written_pages |= (uint64_t{2} << last) - (uint64_t{1} << first);
}

View Core::TouchGlobal(Ref ref, Shape shape, Access::Mode mode) {
  const uint64_t start = ref.address, end = start + shape.Extent();
  if (end < start) Fail("bounds", "it %s at an address that wraps around", VerbOf(mode));
  const GlobalRange* range = FindRange(run, start, end, mode);
  if (range && mode != Access::kRead) RequireWithinRows(*range, start, shape);
  if (checks && IsWritable(run, start, end)) {
    std::lock_guard lock(run.global_mutex);
    if (auto conflict = Record(*this, run.global_history, ref, shape, mode)) {
      ReportRace(*this, *conflict, mode, PlaceIn(range, conflict->start, conflict->end));
    }
    if (!run.unflushed.empty()) CheckWrittenBack(start, shape, range);
  }
  uint8_t* shadow =
      range && range->shadow ? range->shadow.get() + (start - range->start()) : nullptr;
  return {reinterpret_cast<uint8_t*>(start), shadow, range};
}

bool Core::IsAllocated(Ref ref, uint64_t bytes) const {
  int32_t device;
  void* base;
  size_t size;
  return npuSimFindAllocation(reinterpret_cast<void*>(ref.address), &device, &base, &size) &&
         bytes <= reinterpret_cast<uint64_t>(base) + size - ref.address;
}

void Core::RequireAllocated(Ref ref, uint64_t bytes) const {
  FindRange(run, ref.address, ref.address + bytes, Access::kRead);
}

void Core::CheckWrittenBack(uint64_t start, const Shape& shape, const GlobalRange* range) {
  shape.ForEachRun([&](uint64_t offset, uint64_t bytes) {
    const auto next = run.unflushed.lower_bound(start + offset + bytes);
    if (next == run.unflushed.begin()) return;
    const auto& [address, store] = *std::prev(next);
    const Origin& writer = store.signal.origin;
    const bool own =
        origin.pipe == PIPE_S && writer.block == origin.block && writer.slot == origin.slot;
    if (own || address + store.bytes <= start + offset) return;
    Report({"race",
            "an earlier SetValue of these bytes may still be in a data cache; call "
            "DataCacheCleanAndInvalid after it",
            PlaceIn(range, address, address + store.bytes), writer});
  });
}

View Core::WriteOut(Ref ref, const Shape& shape) {
  if (!IsAtomic(ref)) return Write(ref, shape);
  if (registers.atomic_type != ref.type) {
    Fail("limit", "the atomic mode was set for %s, but the tensor holds %s",
         NameOf(registers.atomic_type), NameOf(ref.type));
  }
  if (!IsOneOf(ref.type,
               {Type::kI8, Type::kI16, Type::kI32, Type::kF16, Type::kBf16, Type::kF32})) {
    Fail("unsupported", "there are no atomic updates of %s", NameOf(ref.type));
  }
  RequireMultiple("the address of an atomic update", ref.address, SizeOf(ref.type));
  return Touch(ref, shape, Access::kAtomic, origin.slot);
}

void Core::Store(const View& to, uint64_t offset, const uint8_t* data, const uint8_t* shadow,
                 uint64_t bytes, bool atomic) {
  std::unique_lock lock(run.global_mutex, std::defer_lock);
  if (atomic) {
    lock.lock();
    WithType(registers.atomic_type, [&](auto zero) {
      using T = decltype(zero);
      Combine<T, std::conditional_t<std::is_integral_v<T>, int64_t, float>>(
          registers.atomic, to.data + offset, data, bytes);
    });
  } else {
    std::memcpy(to.data + offset, data, bytes);
  }
  if (!checks) return;
  if (to.shadow) {
    uint8_t* const kept = to.shadow + offset;
    if (!atomic) std::memset(kept, kKnown, bytes);
    for (uint64_t i = 0; shadow && i < bytes; ++i) kept[i] &= shadow[i];
    shadow = kept;
  }
  const bool is_output = to.range ? to.range->use != Use::kWorkspace : !to.shadow;
  if (!is_output) return;
  if (auto unknown =
          run.kernel.direct ? FirstUnknownBlock(shadow, bytes) : FirstUnknown(shadow, bytes)) {
    const uint64_t start = reinterpret_cast<uint64_t>(to.data + offset);
    Report({"uninitialised", "what it stores depends on memory that nothing has written",
            PlaceIn(to.range, start + unknown->first, start + unknown->second)});
  }
}

void Core::Charge(const npu_sim::GlobalPath& path, Ref global, const Shape& shape, bool converts) {
  // A plain copy of rows that touch is one burst; a change of layout goes row by row.
  const bool dense = shape.inner.count == 1 || shape.inner.stride == shape.bytes;
  const bool joined = dense && !converts;
  const uint64_t bytes = joined ? shape.bytes * shape.inner.count : shape.bytes;
  const uint64_t rows = joined ? 1 : shape.inner.count;
  uint64_t requests = 0;
  for (uint64_t matrix = 0; matrix < shape.middle.count; ++matrix) {
    requests += npu_sim::CountRequests(global.address + matrix * shape.middle.stride, bytes, rows,
                                       shape.inner.stride);
  }
  trace.transfers.push_back({global.address, bytes, rows, shape.inner.stride, shape.middle.count,
                             shape.middle.stride, path.Cycles(requests, shape.Total()),
                             origin.pipe == PIPE_MTE2 && !joined, global.bypasses_l2});
  trace.Add(Step::kTransfer, origin.pipe);
  if (run.options.timeline) labels.push_back(origin);
}

void FindUnwritten(const Run& run, std::vector<Finding>& findings) {
  for (const GlobalRange& range : run.operands) {
    if (range.use != Use::kOutput || !range.shadow) continue;
    const bool gaps = range.row_stride > range.row_bytes;
    const uint64_t bytes = gaps ? range.row_bytes : range.bytes;
    for (uint64_t row = 0; row + bytes <= range.bytes; row += gaps ? range.row_stride : bytes) {
      if (auto unknown = FirstUnknown(range.shadow.get() + row, bytes)) {
        findings.push_back(
            {"uninitialised",
             Format("the kernel ended without writing all of %s", range.name),
             {range.name, int64_t(row + unknown->first), int64_t(row + unknown->second)}});
        break;
      }
    }
  }
}

}  // namespace AscendSim
