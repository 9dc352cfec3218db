// A list of tensors in global memory: the offset of their addresses, their shapes, the addresses.
#pragma once

#include "kernel_operator.h"

namespace AscendC {

class ListTensorDesc {
 public:
  ListTensorDesc() = default;
  ListTensorDesc(void* list, uint32_t = 0, uint32_t = 0) { Init(list); }

  void Init(void* list, uint32_t = 0, uint32_t = 0) {
    words_.SetGlobalBuffer(static_cast<uint64_t*>(list));
  }
  template <class T>
  __forceinline__ T* GetDataPtr(uint32_t index) const {
    return reinterpret_cast<T*>(words_.GetValue(words_.GetValue(0) / sizeof(uint64_t) + index));
  }

 private:
  GlobalTensor<uint64_t> words_;
};

}  // namespace AscendC
