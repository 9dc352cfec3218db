// The ways to get on-chip memory: TPipe with its queues, buffers and pools, and LocalMemAllocator.
#pragma once

#include "queue_calls.h"
#include "sync_api.h"
#include "tensor.h"

namespace AscendSim {

constexpr uint64_t WholeBlocks(uint64_t bytes) { return (bytes + 31) / 32 * 32; }

// A route that Ascend C does not have starts at PIPE_S.
constexpr Route RouteOf(AscendC::TPosition source, AscendC::TPosition destination, int32_t depth) {
  using M = Memory;
  const M from = AscendC::MemoryAt(source), to = AscendC::MemoryAt(destination);
  const bool to_cube = to == M::kL0A || to == M::kL0B || to == M::kBiasTable;
  if (from == M::kGm && to == M::kUb) return {PIPE_MTE2, PIPE_V, to, depth};
  if (from == M::kGm && to == M::kL1) return {PIPE_MTE2, PIPE_MTE1, to, depth};
  if (from == M::kUb && to == M::kGm) return {PIPE_V, PIPE_MTE3, from, depth};
  if (from == M::kUb && to == M::kUb) return {PIPE_MTE2, PIPE_MTE3, to, depth};
  if (from == M::kL1 && to_cube) return {PIPE_MTE1, PIPE_M, to, depth};
  if (from == M::kL1 && to == M::kFixpipe) return {PIPE_MTE1, PIPE_FIX, to, depth};
  if (from == M::kL0C && to == M::kGm) return {PIPE_M, PIPE_FIX, from, depth};
  return {PIPE_S, PIPE_S, M::kUb, depth};
}

// The two ends of a TQue at a position.
constexpr AscendC::TPosition EndOf(AscendC::TPosition position, bool source) {
  using P = AscendC::TPosition;
  if (position == P::VECCALC) return P::MAX;
  if (position == P::VECOUT || position == P::CO1) return source ? position : P::GM;
  if (!source) return position;
  return position == P::VECIN || AscendC::MemoryAt(position) == Memory::kL1 ? P::GM : P::A1;
}

template <class>
class Carver;

}  // namespace AscendSim

namespace AscendC {

template <TPosition kSource, TPosition kDestination, int32_t kDepth, auto kMask = 0>
class TQueBind {
 public:
  template <class T>
  __forceinline__ LocalTensor<T> AllocTensor() {
    static_assert(kDepth != 0, "A queue of depth 0 takes AllocTensor(tensor)");
    return LocalTensor<T>(AscendSim::AllocBuffer(handle_));
  }
  template <class T>
  __forceinline__ void AllocTensor(LocalTensor<T>& tensor) {
    static_assert(kDepth == 0, "Only a queue of depth 0 works in place");
    tensor = LocalTensor<T>(AscendSim::AllocBuffer(handle_));
  }
  template <class T>
  __forceinline__ bool EnQue(const LocalTensor<T>& tensor) {
    return EnQue<kSource, kDestination>(tensor);
  }
  template <TPosition kFrom, TPosition kTo, class T>
  __forceinline__ bool EnQue(const LocalTensor<T>& tensor) {
    AscendSim::PushBuffer(handle_, tensor.At(), AscendSim::RouteOf(kFrom, kTo, kDepth));
    return true;
  }
  template <class T>
  __forceinline__ LocalTensor<T> DeQue() {
    return DeQue<kSource, kDestination, T>();
  }
  template <TPosition kFrom, TPosition kTo, class T>
  __forceinline__ LocalTensor<T> DeQue() {
    static_assert(kDepth != 0, "A queue of depth 0 takes DeQue(tensor)");
    return LocalTensor<T>(
        AscendSim::PopBuffer(handle_, nullptr, AscendSim::RouteOf(kFrom, kTo, kDepth)));
  }
  template <class T>
  __forceinline__ void DeQue(LocalTensor<T>& tensor) {
    static_assert(kDepth == 0, "Only a queue of depth 0 works in place");
    const AscendSim::Ref ref = tensor.At();
    AscendSim::PopBuffer(handle_, &ref, kRoute);
  }
  template <class T>
  __forceinline__ void FreeTensor(LocalTensor<T>& tensor) {
    AscendSim::FreeBuffer(handle_, tensor.At());
  }
  __forceinline__ void FreeAllEvent() { AscendSim::FreeQueueEvents(handle_); }

  __forceinline__ int32_t GetTensorCountInQue() { return AscendSim::CountBuffers(handle_).queued; }
  __forceinline__ bool HasTensorInQue() { return GetTensorCountInQue() > 0; }
  __forceinline__ bool VacantInQue() { return GetTensorCountInQue() < kDepth; }
  __forceinline__ bool HasIdleBuffer() { return AscendSim::CountBuffers(handle_).idle > 0; }

 private:
  template <class>
  friend class AscendSim::Carver;
  static constexpr AscendSim::Route kRoute = AscendSim::RouteOf(kSource, kDestination, kDepth);
  uint32_t handle_ = 0;
};

template <TPosition kPosition, int32_t kDepth, auto kMask = 0>
class TQue : public TQueBind<AscendSim::EndOf(kPosition, true), AscendSim::EndOf(kPosition, false),
                             kDepth, kMask> {};

template <TPosition kPosition = TPosition::LCM>
class TBuf {
 public:
  template <class T>
  LocalTensor<T> Get() const {
    return LocalTensor<T>(ref_);
  }
  template <class T>
  LocalTensor<T> Get(uint32_t count) const {
    return GetWithOffset<T>(count, 0);
  }
  template <class T>
  LocalTensor<T> GetWithOffset(uint32_t count, uint32_t bytes) const {
    const uint64_t start = ref_.address + bytes;
    return LocalTensor<T>(
        {start,
         uint32_t(min<uint64_t>(start + AscendSim::WholeBlocks(count * sizeof(T)), ref_.end)),
         ref_.memory});
  }

 private:
  template <class>
  friend class AscendSim::Carver;
  AscendSim::Ref ref_;
};

}  // namespace AscendC

namespace AscendSim {

// What a TPipe and a TBufPool both do. `Owner::Take` gives the start of so many bytes.
template <class Owner>
class Carver {
 public:
  template <AscendC::TPosition kPosition>
  __forceinline__ bool InitBuffer(AscendC::TBuf<kPosition>& buffer, uint32_t bytes) {
    constexpr Memory kMemory = AscendC::MemoryAt(kPosition);
    // Whether a TBuf fits the chip is checked when it is used: CATLASS declares more than it
    // touches.
    const uint32_t start = owner().Take(kMemory, WholeBlocks(bytes), false);
    buffer.ref_ = {start, uint32_t(start + WholeBlocks(bytes)), kMemory};
    return true;
  }
  template <class Queue>
  __forceinline__ bool InitBuffer(Queue& queue, uint8_t count, uint32_t bytes) {
    const uint32_t start = owner().Take(Queue::kRoute.memory, count * WholeBlocks(bytes), true);
    queue.handle_ = AddQueue(Queue::kRoute, owner().Pool(), start, count, WholeBlocks(bytes));
    return true;
  }
  template <class Pool>
  __forceinline__ bool InitBufPool(Pool& pool, uint32_t bytes) {
    pool.Place(owner().Take(Pool::kMemory, WholeBlocks(bytes), true), WholeBlocks(bytes));
    return true;
  }
  template <class Pool, class Shared>
  __forceinline__ bool InitBufPool(Pool& pool, uint32_t bytes, Shared& shared) {
    static_assert(Pool::kMemory == Shared::kMemory,
                  "Pools that share memory must be in one buffer");
    RequireRoom("InitBufPool", Pool::kMemory, shared.start_ + WholeBlocks(bytes), shared.end_);
    pool.Place(shared.start_, shared.end_ - shared.start_);
    return true;
  }

 private:
  Owner& owner() { return static_cast<Owner&>(*this); }
};

}  // namespace AscendSim

namespace AscendC {

template <TPosition kPosition, uint32_t kMostBuffers = 4>
class TBufPool : public AscendSim::Carver<TBufPool<kPosition, kMostBuffers>> {
 public:
  __forceinline__ void Reset() {
    AscendSim::ResetPool(this);
    next_ = start_;
  }

 private:
  template <class>
  friend class AscendSim::Carver;
  static constexpr AscendSim::Memory kMemory = MemoryAt(kPosition);

  const void* Pool() const { return this; }
  void Place(uint32_t start, uint32_t bytes) { next_ = start_ = start, end_ = start + bytes; }
  __forceinline__ uint32_t Take(AscendSim::Memory memory, uint64_t bytes, bool) {
    AscendSim::RequireRoom("InitBuffer", memory, next_ + bytes, end_);
    return (next_ += bytes) - bytes;
  }

  uint32_t start_ = 0, next_ = 0, end_ = 0;
};

// A TPipe's state is its core's, so the one that GetTPipePtr gives serves every core.
class TPipe : public AscendSim::Carver<TPipe> {
 public:
  __forceinline__ TPipe() { Init(); }
  __forceinline__ ~TPipe() {
    if (alive_) Destroy();
  }

  __forceinline__ void Init() { AscendSim::StartPipe(), alive_ = true; }
  __forceinline__ void Reset() { AscendSim::EndPipe(false, false), Init(); }
  __forceinline__ void Destroy() { AscendSim::EndPipe(true, true), alive_ = false; }
  __forceinline__ void DestroyWithoutPipeAll() { AscendSim::EndPipe(true, false), alive_ = false; }

  __forceinline__ TEventID FetchEventID(HardEvent event) {
    return AscendSim::TakeEventId(pipe_t(int(event) / 8), pipe_t(int(event) % 8), false);
  }
  template <HardEvent kEvent>
  __forceinline__ TEventID FetchEventID() {
    return FetchEventID(kEvent);
  }
  template <HardEvent kEvent>
  __forceinline__ TEventID AllocEventID() {
    return AscendSim::TakeEventId(pipe_t(int(kEvent) / 8), pipe_t(int(kEvent) % 8), true);
  }
  template <HardEvent kEvent>
  __forceinline__ void ReleaseEventID(TEventID id) {
    AscendSim::ReleaseEventId(pipe_t(int(kEvent) / 8), pipe_t(int(kEvent) % 8), id);
  }

 private:
  friend class AscendSim::Carver<TPipe>;
  friend TPipe* SharedPipe();
  constexpr explicit TPipe(std::nullptr_t) {}

  const void* Pool() const { return nullptr; }
  __forceinline__ uint32_t Take(AscendSim::Memory memory, uint64_t bytes, bool must_fit) {
    uint32_t& used = AscendSim::CoreRegisters().allocated[static_cast<int>(memory)];
    if (must_fit) AscendSim::RequireRoom("InitBuffer", memory, used + bytes, UINT64_MAX);
    return (used += bytes) - bytes;
  }

  bool alive_ = false;
};

inline TPipe* SharedPipe() {
  static TPipe pipe{nullptr};
  return &pipe;
}

template <Hardware kHardware = Hardware::UB>
class LocalMemAllocator {
 public:
  uint32_t GetCurAddr() const { return next_; }

  template <class T>
  LocalTensor<T> Alloc(uint32_t count) {
    using M = AscendSim::Memory;
    constexpr M kMemories[] = {M::kNone, M::kUb,  M::kL1,        M::kL0A,
                               M::kL0B,  M::kL0C, M::kBiasTable, M::kFixpipe};
    const uint32_t start = next_;
    next_ += count * sizeof(T);  // As on the device, it is not rounded up to a block.
    return LocalTensor<T>({start, next_, kMemories[static_cast<int>(kHardware)]});
  }
  template <class T, uint32_t kCount>
  LocalTensor<T> Alloc() {
    return Alloc<T>(kCount);
  }
  template <TPosition, class T>
  LocalTensor<T> Alloc(uint32_t count) {
    return Alloc<T>(count);
  }
  template <TPosition, class T, uint32_t kCount>
  LocalTensor<T> Alloc() {
    return Alloc<T>(kCount);
  }

 private:
  uint32_t next_ = 0;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() { return AscendC::SharedPipe(); }
