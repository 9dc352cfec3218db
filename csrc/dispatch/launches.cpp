// A Python module that packs launches, and repeats them. It keeps clear of the
// dispatcher's headers, which take three times as long to compile.
#include "dispatch/any_call.h"
#include "dispatch/packed_launch.h"
#include "dispatch/python.h"

namespace npu_inductor {
namespace {

using Launches = BySignature<SharedLaunch>;

PyTypeObject* tensor_type = nullptr;

// How a torch.Tensor starts.
struct TensorObject {
  PyObject base;
  at::Tensor tensor;
};

const at::Tensor& Unwrap(PyObject* object) {
  return reinterpret_cast<TensorObject*>(object)->tensor;
}

std::vector<int64_t> Integers(PyObject* tuple) {
  std::vector<int64_t> values;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
    values.push_back(PyLong_AsLongLong(PyTuple_GetItem(tuple, i)));
  }
  return values;
}

// `kAny` is for the kernels of `load_kernel`, here and below. The others are matmuls.
template <bool kAny>
bool Read(Arguments values, Signature& signature) {
  for (PyObject* value : values) {
    if (PyObject_TypeCheck(value, tensor_type)) {
      if (!signature.Add(Unwrap(value))) return false;
    } else if (value == Py_None || PyBool_Check(value)) {
      signature.Add(value == Py_None ? kNone : kInteger, value == Py_True);
    } else if (PyFloat_Check(value)) {
      signature.AddReal(PyFloat_AS_DOUBLE(value));
    } else if (!kAny || !AddByValue(value, signature)) {
      return false;
    }
  }
  return (!kAny || AddMemories(signature)) && signature.AddCurrentStream();
}

bool EnqueueWithoutGil(const PackedLaunch& launch, const Tensors& tensors) {
  const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(
      PyEval_SaveThread(), PyEval_RestoreThread);
  if (tensors.empty()) return launch.Enqueue(tensors);
  const OnDeviceOf guard(*tensors[0]);
  return launch.Enqueue(tensors);
}

PyObject* Start(PyObject*, Arguments given) {
  tensor_type = Py_TYPE(given[0]);
  return PyLong_FromVoidPtr(Unwrap(given[0]).unsafeGetTensorImpl());
}

PyObject* Pack(PyObject*, Arguments given) {
  auto launch = std::make_shared<PackedLaunch>();
  launch->prepare = reinterpret_cast<decltype(launch->prepare)>(PyLong_AsVoidPtr(given[0]));
  launch->launch = reinterpret_cast<decltype(launch->launch)>(PyLong_AsVoidPtr(given[1]));
  launch->name = PyBytes_AsString(given[2]);
  launch->call.assign(PyBytes_AsString(given[3]), PyBytes_Size(given[3]));
  launch->offsets = Integers(given[4]);
  launch->places = Integers(given[5]);
  launch->workspace_offset = PyLong_AsLongLong(given[6]);
  launch->writes = PyLong_AsSize_t(given[7]);
  for (PyObject* like : given.slice(8)) {
    launch->results.push_back({Unwrap(like).sizes().vec(), Unwrap(like).scalar_type()});
  }
  return Wrap<const PackedLaunch>(std::move(launch));
}

PyObject* Enqueue(PyObject*, Arguments given) {
  Tensors tensors;
  for (PyObject* tensor : given.slice(1)) tensors.push_back(&Unwrap(tensor));
  return PyBool_FromLong(EnqueueWithoutGil(*Held<const PackedLaunch>(given[0]), tensors));
}

template <bool kAny>
PyObject* LaunchIfKnown(PyObject* launches, Arguments given) {
  Signature signature;
  if ((kAny && IsIntercepted()) || !Read<kAny>(given, signature)) Py_RETURN_FALSE;
  const std::optional<SharedLaunch> launch = Held<Launches>(launches)->Find(signature.words);
  if (!launch || (kAny && !CountWrites(**launch, signature.tensors))) Py_RETURN_FALSE;
  return PyBool_FromLong(EnqueueWithoutGil(**launch, signature.tensors));
}

template <bool kAny>
PyObject* NewLaunches(PyObject*, Arguments) {
  static PyMethodDef definition = Define<LaunchIfKnown<kAny>>("launch_if_known");
  PyObject* launches = Wrap(std::make_shared<Launches>());
  PyObject* function = PyCFunction_New(&definition, launches);
  Py_DECREF(launches);
  return function;
}

template <bool kAny>
PyObject* Remember(PyObject*, Arguments given) {
  if (Signature signature; Read<kAny>(given.slice(2), signature)) {
    Held<Launches>(PyCFunction_GetSelf(given[0]))
        ->Put(signature.words, Held<const PackedLaunch>(given[1]));
  }
  Py_RETURN_NONE;
}

}  // namespace
}  // namespace npu_inductor

PyMODINIT_FUNC PyInit_npu_inductor_launches() {
  using namespace npu_inductor;
  static PyMethodDef functions[] = {
      Define<Start>("start"),
      Define<Pack>("pack"),
      Define<Enqueue>("enqueue"),
      Define<NewLaunches<false>>("new_launches"),
      Define<NewLaunches<true>>("new_launches_of_any"),
      Define<Remember<false>>("remember"),
      Define<Remember<true>>("remember_any"),
      {},
  };
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "npu_inductor_launches", nullptr, -1,
                               functions};
  return PyModule_Create(&module);
}
