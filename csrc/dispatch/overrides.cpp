// The Python module through which eager mode registers its overrides, and answers them.
#include "dispatch/override.h"
#include "dispatch/python.h"

namespace npu_inductor {
namespace {

PyObject* NewOverride(PyObject*, Arguments given) {
  return Wrap(std::make_shared<Override>(c10::Dispatcher::singleton().findSchemaOrThrow(
      PyUnicode_AsUTF8(given[0]), PyUnicode_AsUTF8(given[1]))));
}

PyObject* Register(PyObject*, Arguments given) {
  Override::Register(Held<Override>(given[0]));
  Py_RETURN_NONE;
}

PyObject* Unregister(PyObject*, Arguments given) {
  Held<Override>(given[0])->Unregister();
  Py_RETURN_NONE;
}

PyObject* Forget(PyObject*, Arguments given) {
  Held<Override>(given[0])->Forget();
  Py_RETURN_NONE;
}

PyObject* GiveAnswer(PyObject*, Arguments given) {
  if (question == nullptr) Py_RETURN_NONE;  // Another override has called Python's kernel.
  Answer answer{nullptr, given[1] == Py_True ? Answer::kPython : Answer::kVendor};
  if (given[0] != Py_None) {
    answer.launch = Held<const PackedLaunch>(given[0]);
    const size_t tensors = question->tensors + answer.launch->results.size();
    for (size_t place : answer.launch->places) TORCH_INTERNAL_ASSERT(place < tensors);
  }
  question->answer = std::move(answer);
  Py_RETURN_NONE;
}

PyObject* WasAnswered(PyObject*, Arguments) {
  return PyBool_FromLong(question && question->was_answered);
}

PyObject* SetVendorOnly(PyObject*, Arguments given) {
  return PyBool_FromLong(std::exchange(vendor_only, given[0] == Py_True));
}

}  // namespace
}  // namespace npu_inductor

PyMODINIT_FUNC PyInit_npu_inductor_overrides() {
  using namespace npu_inductor;
  static PyMethodDef functions[] = {
      Define<NewOverride>("new_override"),
      Define<Register>("register"),
      Define<Unregister>("unregister"),
      Define<Forget>("forget"),
      Define<GiveAnswer>("answer"),
      Define<WasAnswered>("was_answered"),
      Define<SetVendorOnly>("set_vendor_only"),
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "npu_inductor_overrides", nullptr, -1,
                               functions};
  return PyModule_Create(&module);
}
