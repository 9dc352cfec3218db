// The host's 16-bit floats, which CATLASS's examples take from CANN.
#pragma once

namespace op {
using fp16_t = half;
using bfloat16 = bfloat16_t;
}  // namespace op
