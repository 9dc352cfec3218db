// Functions and objects for Python. Only toolchain/ and eager/ call them, so they check no types.
#pragma once

#include <Python.h>
#include <c10/util/ArrayRef.h>

#include <exception>
#include <memory>

namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace npu_inductor {

using Arguments = c10::ArrayRef<PyObject*>;

template <class T>
PyObject* Wrap(std::shared_ptr<T> value) {
  return PyCapsule_New(new std::shared_ptr<T>(std::move(value)), nullptr, [](PyObject* capsule) {
    delete static_cast<std::shared_ptr<T>*>(PyCapsule_GetPointer(capsule, nullptr));
  });
}

template <class T>
const std::shared_ptr<T>& Held(PyObject* capsule) {
  return *static_cast<std::shared_ptr<T>*>(PyCapsule_GetPointer(capsule, nullptr));
}

template <PyObject* (*kFunction)(PyObject*, Arguments)>
PyObject* Guarded(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return kFunction(self, {arguments, static_cast<size_t>(count)});
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

template <PyObject* (*kFunction)(PyObject*, Arguments)>
PyMethodDef Define(const char* name) {
  const auto function = reinterpret_cast<void (*)()>(&Guarded<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

}  // namespace npu_inductor
