// All that decides what runs for a call, but its tensors' addresses, as a key.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch_npu/csrc/core/NPUStorageImpl.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace npu_inductor {

using Words = c10::SmallVector<int64_t, 96>;
using Tensors = c10::SmallVector<const at::Tensor*, 16>;

// Each value starts with its kind, so that no two calls have the same words.
enum Kind : int64_t { kNone, kTensor, kInteger, kReal, kList, kText };

struct Signature {
  Words words;
  Tensors tensors;

  void Add(Kind kind, int64_t value = 0) {
    words.push_back(kind);
    words.push_back(value);
  }

  void AddReal(double value) {
    int64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    Add(kReal, bits);
  }

  // False for all but a dense `npu` tensor whose memory holds its values as they are.
  bool Add(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kPlain({Key::PrivateUse1, Key::AutogradPrivateUse1,
                                          Key::ADInplaceOrView, Key::AutocastPrivateUse1});
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (impl.key_set().raw_repr() & ~kPlain.raw_repr() || !impl.has_storage()) return false;
    const auto& storage =
        static_cast<torch_npu::NPUStorageImpl*>(impl.storage().unsafeGetStorageImpl())->npu_desc_;
    Add(kTensor, int64_t{storage.npu_format_} << 48 | impl.dim() << 32 |
                     int64_t{uint8_t(impl.device().index())} << 16 | int64_t(tensor.scalar_type()));
    for (int64_t size : impl.sizes()) words.push_back(size);
    for (int64_t stride : impl.strides()) words.push_back(stride);
    if (storage.npu_format_ ==
        ACL_FORMAT_FRACTAL_NZ) {  // It goes by what the storage was made for.
      Add(kInteger, impl.storage_offset());
      Add(kList, storage.base_sizes_.size());
      words.append(storage.base_sizes_.begin(), storage.base_sizes_.end());
    }
    tensors.push_back(&tensor);
    return true;
  }

  // It comes last. False if there is no tensor to tell the device.
  bool AddCurrentStream() {
    if (tensors.empty()) return false;
    const c10::Device device = tensors[0]->device();
    words.push_back(c10::impl::getDeviceGuardImpl(device.type())->getStream(device).id());
    return true;
  }
};

// It starts again when it is full, so that sizes without end take no memory without end.
template <class Value>
class BySignature {
 public:
  std::optional<Value> Find(const Words& words) {
    const uint64_t hash = Hash(words);
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(hash);
    if (found == entries_.end() || !c10::IntArrayRef(words).equals(found->second.first)) return {};
    return found->second.second;
  }

  void Put(const Words& words, Value value) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= kCapacity) entries_.clear();
    entries_[Hash(words)] = {{words.begin(), words.end()}, std::move(value)};
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    entries_.clear();
  }

 private:
  static constexpr size_t kCapacity = 16384;

  static uint64_t Hash(const Words& words) {
    uint64_t hash = 0;
    for (int64_t word : words) hash = ((hash << 23 | hash >> 41) ^ word) * 0x9E3779B97F4A7C15;
    return hash;
  }

  std::mutex mutex_;
  std::unordered_map<uint64_t, std::pair<std::vector<int64_t>, Value>> entries_;
};

}  // namespace npu_inductor
