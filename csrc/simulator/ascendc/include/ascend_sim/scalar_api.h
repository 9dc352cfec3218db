// The scalar pipe's own instructions, and the ways for cores to wait that are built on them.
#pragma once

#include "sync_api.h"
#include "tensor.h"

extern "C" double sqrt(double) noexcept;

namespace AscendSim {

template <class T>
Ref GlobalRef(const T* address) {
  return {reinterpret_cast<uint64_t>(address), 0, Memory::kGm, TypeOf<T>()};
}

// A word of global memory through which vector cores take turns. Each step drains the core's pipes.
struct Mailbox {
  __forceinline__ int32_t Read() const {
    int32_t value;
    ReadUncached(name, word, &value);
    return value;
  }
  __forceinline__ void Await(int32_t value) const {
    Barrier(PIPE_ALL);
    while (Read() != value) continue;
  }
  __forceinline__ void Post(int32_t value) const {
    Barrier(PIPE_ALL);
    WriteUncached(name, word, &value);
  }

  const char* name;
  Ref word;
};

}  // namespace AscendSim

namespace AscendC {

enum class CacheLine : uint64_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst : uint64_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT };
enum class MemDsbT : uint8_t { ALL, DDR, UB, SEQ };

template <class T, CacheLine kExtent, DcciDst = DcciDst::CACHELINE_OUT>
__forceinline__ void DataCacheCleanAndInvalid(const GlobalTensor<T>& tensor) {
  AscendSim::FlushDataCache(tensor.At(), kExtent == CacheLine::ENTIRE_DATA_CACHE);
}

template <class T>
__forceinline__ T ReadGmByPassDCache(T* address) {
  T value;
  AscendSim::ReadUncached("ReadGmByPassDCache", AscendSim::GlobalRef(address), &value);
  return value;
}

template <class T>
__forceinline__ void WriteGmByPassDCache(T* address, T value) {
  AscendSim::WriteUncached("WriteGmByPassDCache", AscendSim::GlobalRef(address), &value);
}

// The simulator keeps a core's scalar accesses in order anyway.
template <MemDsbT>
void DataSyncBarrier() {}

// Hints that change no result. The last two act only when TorchAir joins kernels into one.
inline void ICachePreLoad(int64_t) {}
template <pipe_t = PIPE_MTE3, pipe_t = PIPE_FIX, bool = false>
void SetNextTaskStart() {}
template <auto...>
void WaitPreTaskEnd() {}

inline float ToFloat(bfloat16_t value) { return value; }
inline bfloat16_t ToBfloat16(float value) { return value; }

#define ASCEND_SIM_BETWEEN_BLOCKS(Name, found, left)                                         \
  template <bool kVectorOnly = true>                                                         \
  __forceinline__ void Name(const GlobalTensor<int32_t>& flags, const LocalTensor<int32_t>&, \
                            int32_t block, int32_t event) {                                  \
    if ASCEND_IS_AIC                                                                         \
      return;                                                                                \
    const int64_t cores = GetBlockNum() * (kVectorOnly ? 1 : 2);                             \
    const AscendSim::Mailbox flag{#Name, flags.At(8 * (cores * event + block))};             \
    flag.Await(found), flag.Post(left);                                                      \
  }
ASCEND_SIM_BETWEEN_BLOCKS(IBSet, 0, 1)
ASCEND_SIM_BETWEEN_BLOCKS(IBWait, 1, 0)
#undef ASCEND_SIM_BETWEEN_BLOCKS

// Each core counts its arrivals in a block of its own.
template <bool kVectorOnly = true>
__forceinline__ void SyncAll(const GlobalTensor<int32_t>& flags, const LocalTensor<int32_t>&,
                             int32_t cores = 0) {
  if ASCEND_IS_AIC
    return;
  if (cores == 0) cores = GetBlockNum() * (kVectorOnly ? 1 : GetTaskRatio());
  const AscendSim::Mailbox own{"SyncAll", flags.At(8 * GetBlockIdx())};
  const int32_t arrivals = own.Read() + 1;
  own.Post(arrivals);
  for (int32_t core = 0; core < cores; ++core) {
    while (AscendSim::Mailbox{"SyncAll", flags.At(8 * core)}.Read() < arrivals) continue;
  }
}

// The workspace's first word holds the block whose turn it is.
template <class Local>
__forceinline__ void InitDetermineComputeWorkspace(const GlobalTensor<int32_t>& turn,
                                                   const Local&) {
  if ASCEND_IS_AIC
    return;
  if (GetBlockIdx() == 0) AscendSim::Mailbox{"InitDetermineComputeWorkspace", turn.At()}.Post(0);
}

template <class Local>
__forceinline__ void WaitPreBlock(const GlobalTensor<int32_t>& turn, const Local&) {
  if ASCEND_IS_AIV
    AscendSim::Mailbox{"WaitPreBlock", turn.At()}.Await(GetBlockIdx());
}

template <class Local>
__forceinline__ void NotifyNextBlock(const GlobalTensor<int32_t>& turn, const Local&) {
  if ASCEND_IS_AIC
    return;
  AscendSim::Mailbox{"NotifyNextBlock", turn.At()}.Post((GetBlockIdx() + 1) % GetBlockNum());
}

}  // namespace AscendC
