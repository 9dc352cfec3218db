// The arguments of a kernel from `load_kernel`. Python checks them once for each signature, so the
// signature must hold all that those checks depend on, and what it cannot hold is checked here.
#pragma once

#include <Python.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "dispatch/packed_launch.h"

namespace npu_inductor {

// A dispatch mode or a tracer must see the call as an operator.
inline bool IsIntercepted() {
  const c10::DispatchKeySet keys = c10::impl::tls_local_dispatch_key_set().included_;
  return keys.has(c10::DispatchKey::Python) || keys.has(c10::DispatchKey::PreDispatch);
}

// An integer of up to 64 bits, or the bytes of a structure or of a NumPy number.
inline bool AddByValue(PyObject* value, Signature& signature) {
  if (PyLong_Check(value)) {
    int overflow = 0;
    signature.Add(kInteger, PyLong_AsLongLongAndOverflow(value, &overflow));
    if (overflow > 0) signature.Add(kList, PyLong_AsUnsignedLongLong(value));
    if (overflow == 0 || (overflow > 0 && !PyErr_Occurred())) return true;
  } else if (Py_buffer view; PyObject_GetBuffer(value, &view, PyBUF_SIMPLE) == 0) {
    signature.Add(kText, view.len);
    signature.words.push_back(reinterpret_cast<intptr_t>(Py_TYPE(value)));
    const size_t start = signature.words.size();
    signature.words.resize(start + (view.len + sizeof(int64_t) - 1) / sizeof(int64_t), 0);
    std::memcpy(signature.words.data() + start, view.buf, view.len);
    PyBuffer_Release(&view);
    return true;
  }
  PyErr_Clear();
  return false;
}

// Adds how the tensors overlap. False if one has lost its memory, or autograd is following it.
inline bool AddMemories(Signature& signature) {
  c10::SmallVector<std::pair<intptr_t, intptr_t>, 16> spans;
  for (const at::Tensor* tensor : signature.tensors) {
    const c10::TensorImpl& impl = *tensor->unsafeGetTensorImpl();
    if (impl.autograd_meta()) {
      if (c10::GradMode::is_enabled() && impl.requires_grad()) return false;
      if (impl._fw_grad(0, *tensor).defined()) return false;
    }
    int64_t elements = impl.numel() > 0;
    for (int64_t axis = 0; elements && axis < impl.dim(); ++axis) {
      elements += (impl.sizes()[axis] - 1) * impl.strides()[axis];
    }
    const size_t first = impl.storage_offset() * impl.itemsize(),
                 bytes = elements * impl.itemsize();
    if (bytes && first + bytes > impl.storage().nbytes()) return false;
    const intptr_t start = reinterpret_cast<intptr_t>(impl.storage().data()) + first;
    const intptr_t end = start + bytes;
    for (size_t other = 0; other < spans.size(); ++other) {
      if (std::max(start, spans[other].first) < std::min(end, spans[other].second)) {
        signature.Add(kList, spans.size() << 32 | other);
        signature.words.push_back(start - spans[other].first);
      }
    }
    spans.emplace_back(start, end);
  }
  return true;
}

// As an in-place operator does. False, with nothing counted, for a write that torch would refuse.
inline bool CountWrites(const PackedLaunch& launch, const Tensors& tensors) {
  const c10::IntArrayRef written(launch.places.data(), launch.writes);
  for (int64_t place : written) {
    if (tensors[place]->is_inference() && !c10::InferenceMode::is_enabled()) return false;
  }
  for (int64_t place : written) {
    if (!tensors[place]->is_inference()) tensors[place]->unsafeGetTensorImpl()->bump_version();
  }
  return true;
}

}  // namespace npu_inductor
