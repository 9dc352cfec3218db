// Printing from a kernel. It is the host's printf, which also learns the 16-bit floats.
#pragma once

#include "tensor.h"

extern "C" int printf(const char* format, ...);

namespace AscendSim {

template <class T>
constexpr bool kIsFloat16 = std::is_same_v<T, half> || std::is_same_v<T, bfloat16_t>;

}  // namespace AscendSim

template <class... Values, class = std::enable_if_t<(AscendSim::kIsFloat16<Values> || ...)>>
int printf(const char* format, Values... values) {
  return printf(format,
                std::conditional_t<AscendSim::kIsFloat16<Values>, float, Values>(values)...);
}

namespace AscendSim {

// The message of an assertion that fails, if it has one.
template <class... Values>
void Explain(Values... values) {
  if constexpr (sizeof...(values) > 0) printf(values...);
}

}  // namespace AscendSim

namespace AscendC {

using ::printf;

template <class... Values>
void PRINTF(const char* format, Values... values) {
  printf(format, values...);
}

// The default argument names the caller, for the finding.
__forceinline__ void Trap(const char* caller = __builtin_FUNCTION()) { AscendSim::Trap(caller); }

template <class T>
__forceinline__ void DumpTensor(const AscendSim::Tensor<T>& tensor, uint32_t label,
                                uint32_t count) {
  AscendSim::Dump(tensor.At(), label, count);
}

}  // namespace AscendC
