// Tensors in global memory and on the chip.
#pragma once

#include "language.h"

struct float8_e4m3_t;
struct float8_e5m2_t;

namespace AscendSim {

template <class T>
constexpr Type TypeOf() {
  if constexpr (std::is_same_v<T, half>) return Type::kF16;
  if constexpr (std::is_same_v<T, bfloat16_t>) return Type::kBf16;
  if constexpr (std::is_same_v<T, float>) return Type::kF32;
  if constexpr (sizeof(T) == 8) return Type::kB64;
  if constexpr (sizeof(T) == 4) return std::is_signed_v<T> ? Type::kI32 : Type::kU32;
  if constexpr (sizeof(T) == 2) return std::is_signed_v<T> ? Type::kI16 : Type::kU16;
  if constexpr (std::is_same_v<T, float8_e4m3_t>) return Type::kE4M3;
  if constexpr (std::is_same_v<T, float8_e5m2_t>) return Type::kE5M2;
  if constexpr (!std::is_integral_v<T>) return Type::kOtherB8;
  return std::is_signed_v<T> ? Type::kI8 : Type::kU8;
}

template <class T>
uint64_t RawBits(T value) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
class Tensor {
 public:
  using PrimType = T;

  __forceinline__ T GetValue(uint64_t index) const {
    T value;
    ReadScalar(At(index), &value);
    return value;
  }
  __forceinline__ void SetValue(uint64_t index, T value) const { WriteScalar(At(index), &value); }

  // What `tensor(index)` gives: it can be read or assigned to.
  struct Element {
    __forceinline__ operator T() const { return tensor.GetValue(index); }
    __forceinline__ void operator=(T value) const { tensor.SetValue(index, value); }
    __forceinline__ void operator=(const Element& other) const { *this = T(other); }
    const Tensor& tensor;
    uint64_t index;
  };
  Element operator()(uint64_t index) const { return {*this, index}; }

  Ref At(uint64_t index = 0) const {
    return {address_ + index * sizeof(T), end_, memory_, TypeOf<T>(), bypasses_l2_};
  }

 protected:
  Tensor() = default;
  explicit Tensor(Ref ref)
      : address_(ref.address), end_(ref.end), memory_(ref.memory), bypasses_l2_(ref.bypasses_l2) {}

  uint64_t address_ = 0;
  uint32_t end_ = 0;
  Memory memory_ = Memory::kNone;
  bool bypasses_l2_ = false;
};

}  // namespace AscendSim

namespace AscendC {

// clang-format off
enum class TPosition : int32_t {
  GM, A1, A2, B1, B2, C1, C2, CO1, CO2, VECIN, VECOUT, VECCALC, C2PIPE2GM, MAX, LCM = VECCALC,
};
// clang-format on
using QuePosition = TPosition;
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF, MAX };
enum CacheRwMode { READ = 1, WRITE, RW };
enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };

constexpr AscendSim::Memory MemoryAt(TPosition position) {
  using M = AscendSim::Memory;
  constexpr M kMemories[] = {M::kGm,  M::kL1, M::kL0A, M::kL1, M::kL0B, M::kL1,      M::kBiasTable,
                             M::kL0C, M::kGm, M::kUb,  M::kUb, M::kUb,  M::kFixpipe, M::kNone};
  return kMemories[static_cast<int>(position)];
}

template <class T>
class LocalTensor : public AscendSim::Tensor<T> {
 public:
  LocalTensor() = default;
  explicit LocalTensor(AscendSim::Ref ref) : AscendSim::Tensor<T>(ref) {}
  LocalTensor(TPosition position, uint32_t address, uint32_t count)
      : LocalTensor(
            {address, static_cast<uint32_t>(address + count * sizeof(T)), MemoryAt(position)}) {}

  LocalTensor operator[](uint32_t index) const { return LocalTensor(this->At(index)); }
  template <class U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(this->At());
  }
  uint32_t GetSize() const { return (this->end_ - this->address_) / sizeof(T); }
  uint32_t GetLength() const { return this->end_ - this->address_; }
  uint64_t GetPhyAddr(uint32_t index = 0) const { return this->At(index).address; }
  template <class Address>
  __forceinline__ void SetAddr(const Address&) {
    AscendSim::Refuse("SetAddr");
  }
  void SetSize(uint32_t count) { this->end_ = this->address_ + count * sizeof(T); }
};

template <class T>
class GlobalTensor : public AscendSim::Tensor<T> {
 public:
  GlobalTensor() = default;
  explicit GlobalTensor(AscendSim::Ref ref) : AscendSim::Tensor<T>(ref) {}

  void SetGlobalBuffer(T* address, uint64_t /*count*/ = 0) {
    this->address_ = reinterpret_cast<uint64_t>(address);
    this->memory_ = AscendSim::Memory::kGm;
  }
  GlobalTensor operator[](uint64_t index) const { return GlobalTensor(this->At(index)); }
  template <class U>
  GlobalTensor<U> ReinterpretCast() const {
    return GlobalTensor<U>(this->At());
  }
  T* GetPhyAddr(uint64_t index = 0) const { return reinterpret_cast<T*>(this->At(index).address); }
  // Only a hint: results do not depend on it.
  template <auto...>
  void SetL2CacheHint(CacheMode mode) {
    this->bypasses_l2_ = mode == CacheMode::CACHE_MODE_DISABLE;
  }
};

}  // namespace AscendC
