// Host-side checks of a launch's operands. Each returns a reason to refuse, or nullptr.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/matmul.h"

namespace npu_inductor {

// Tile coordinates are 32 bits wide, and so are the byte strides of copies to global memory.
constexpr int64_t kSizeLimit = int64_t{1} << 31;
constexpr int64_t kRowStrideLimit = int64_t{1} << 30;

inline bool IsEmpty(const Operand& x) { return x.batches == 0 || x.rows == 0 || x.columns == 0; }

inline int64_t Address(const Operand& x) { return reinterpret_cast<int64_t>(x.data); }

// From the first byte to just past the last.
inline int64_t SpanBytes(const Operand& x) {
  if (!x.Exists() || IsEmpty(x)) return 0;
  if (x.panel != 0) {
    return x.element_bytes * ((x.batches - 1) * x.batch_stride + x.PanelledElements());
  }
  return x.element_bytes * (1 + (x.batches - 1) * x.batch_stride + (x.rows - 1) * x.row_stride +
                            (x.columns - 1) * x.column_stride);
}

// Whether `x` is some of the columns of a matrix whose rows are `pitch` elements apart.
inline bool IsColumnSlice(const Operand& x, int64_t pitch) {
  return pitch > 0 && x.columns <= pitch && x.row_stride % pitch == 0 &&
         x.batch_stride % pitch == 0 && (x.columns == 1 || x.column_stride == 1);
}

inline bool SpansMeet(const Operand& out, const Operand& x) {
  const int64_t distance = Address(x) - Address(out);
  return x.Exists() && distance < SpanBytes(out) && -distance < SpanBytes(x);
}

// Whether they are the same elements.
inline bool Coincide(const Operand& out, const Operand& x) {
  return x.data == out.data && x.dtype == out.dtype && x.panel == 0 && x.batches == out.batches &&
         x.rows == out.rows && x.columns == out.columns &&
         (out.batches == 1 || x.batch_stride == out.batch_stride) &&
         (out.rows == 1 || x.row_stride == out.row_stride) &&
         (out.columns == 1 || x.column_stride == out.column_stride);
}

inline bool MayOverlap(const Operand& out, Operand x) {
  if (!SpansMeet(out, x)) return false;
  if (x.dtype != out.dtype || x.panel != 0) return true;
  // Inductor puts the parts of a `cat` side by side, and one part may be computed from another.
  x = x.InLines();
  const int64_t pitch = out.rows > 1 ? out.row_stride : out.batch_stride;
  if (!IsColumnSlice(out, pitch) || !IsColumnSlice(x, pitch)) return true;
  const int64_t first = ((Address(x) - Address(out)) / out.element_bytes % pitch + pitch) % pitch;
  return first < out.columns || first + x.columns > pitch;
}

inline bool OverlapsItself(const Operand& out) {
  const auto nested = [&](int64_t inner, int64_t inner_stride, int64_t outer, int64_t stride) {
    return (inner == 1 || inner_stride >= out.columns) &&
           (outer == 1 || stride >= (inner - 1) * inner_stride + out.columns);
  };
  return !nested(out.rows, out.row_stride, out.batches, out.batch_stride) &&
         !nested(out.batches, out.batch_stride, out.rows, out.row_stride);
}

inline bool BroadcastAxis(int64_t& size, int64_t& stride, int64_t wanted) {
  if (size != 1) return size == wanted;
  size = wanted;
  stride = 0;
  return true;
}

// Broadcasts `x` to the shape of `out`, unless it is absent. False if it cannot be.
inline bool BroadcastTo(Operand& x, const Operand& out) {
  return !x.Exists() || (BroadcastAxis(x.batches, x.batch_stride, out.batches) &&
                         BroadcastAxis(x.rows, x.row_stride, out.rows) &&
                         BroadcastAxis(x.columns, x.column_stride, out.columns));
}

// Broadcasts `a` and `b` to the batches of `out`. False if the shapes make no matmul.
inline bool BroadcastProduct(Matmul& matmul) {
  Operand &out = matmul.out, &a = matmul.a, &b = matmul.b;
  for (Operand* x : {&out, &a, &b}) {
    if (!BroadcastAxis(x->batches, x->batch_stride, out.batches)) return false;
  }
  return a.rows == out.rows && b.columns == out.columns && a.columns == b.rows;
}

// The same for all inputs.
inline bool Broadcast(Matmul& matmul) {
  for (Operand& extra : matmul.extras) {
    if (!BroadcastTo(extra, matmul.out)) return false;
  }
  return BroadcastProduct(matmul) && BroadcastTo(matmul.bias, matmul.out);
}

template <class Predicate>
bool AnyInput(const Matmul& matmul, Predicate holds) {
  return holds(matmul.a) || holds(matmul.b) || holds(matmul.bias) ||
         std::any_of(matmul.extras, matmul.extras + kMaxExtras, holds);
}

inline bool HasUnitStride(const Operand& x) {
  return x.rows == 1 || x.columns == 1 || x.row_stride == 1 || x.column_stride == 1;
}

// What no kernel takes. catlass_templates/operands.py tells the same of a problem.
inline const char* WhyNotOperands(const Matmul& matmul) {
  const Operand& out = matmul.out;
  if (matmul.a.columns == 0) return "k is 0";
  if (std::max({out.batches, out.rows, out.columns, matmul.a.columns}) >= kSizeLimit) {
    return "a size is 2^31 or more";
  }
  if (matmul.b.panel != 0 && matmul.b.PanelLines() >= kPanelLinesLimit) {
    return "b is in FRACTAL_NZ, with 2^20 lines or more";
  }
  if (!HasUnitStride(matmul.a)) return "a has no unit stride";
  if (!HasUnitStride(matmul.b)) return "b has no unit stride";
  if (out.columns > 1 && out.column_stride != 1) return "the output's rows are not contiguous";
  if (out.rows > 1 && out.row_stride >= kRowStrideLimit) {
    return "the output's row stride is 2^30 or more";
  }
  if (OverlapsItself(out)) return "the output overlaps itself";
  if (AnyInput(matmul, [&](const Operand& x) { return MayOverlap(out, x); })) {
    return "the output overlaps an input";
  }
  return nullptr;
}

}  // namespace npu_inductor
