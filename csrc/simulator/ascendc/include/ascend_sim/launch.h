// What stands in for `kernel<<<blocks, nullptr, stream>>>(arguments...)`.
//
// A mixed kernel's file is compiled twice, because g_coreType is a constant. The vector object's
// symbols are then made local, and its half of each kernel reaches the cube object through a list.
#pragma once

#include <initializer_list>
#include <typeinfo>

#include "language.h"

namespace AscendSim {

struct VectorHalf {
  VectorHalf(const std::type_info& kernel, Entry run);
  const char* key;
  Entry entry;
  const VectorHalf* next;
};

extern __attribute__((visibility("hidden"))) const VectorHalf* vector_halves;
#if defined(ASCEND_SIM_MIXED) && !defined(ASCEND_SIM_VECTOR_CORE)
const VectorHalf* vector_halves = nullptr;
#endif

inline VectorHalf::VectorHalf(const std::type_info& kernel, Entry run)
    : key(kernel.name()), entry(run), next(vector_halves) {
  vector_halves = this;
}

template <class Call>
struct Half {
  static void Run(const void* call) { (*static_cast<const Call*>(call))(); }
  static inline const VectorHalf listed{typeid(Call), Run};
};

template <class Call>
Kernel KernelOf(const char* name, const Call& call) {
  static_assert(std::is_trivially_destructible_v<Call>, "A kernel's arguments are copied as bytes");
  Kernel kernel{name, __NPU_ARCH__, nullptr, nullptr, &call, sizeof call};
#if defined(ASCEND_SIM_VECTOR_CORE) && defined(ASCEND_SIM_MIXED)
  kernel.vector = Half<Call>::listed.entry;
#elif defined(ASCEND_SIM_VECTOR_CORE)
  kernel.vector = Half<Call>::Run;
#else
  kernel.cube = Half<Call>::Run;
#ifdef ASCEND_SIM_MIXED
  for (const VectorHalf* half = vector_halves; half; half = half->next) {
    if (__builtin_strcmp(half->key, typeid(Call).name()) == 0) kernel.vector = half->entry;
  }
  if (!kernel.vector)
    kernel.vector = [](const void*) { Refuse("A launch that the vector side does not compile"); };
#endif
#endif
  return kernel;
}

// Queues a kernel on a stream and returns an aclError. With no operands, the runtime's allocations
// are the bounds. `kCubesAlone` stands for `__mix__(1, 0)`.
template <auto kKernel, bool kCubesAlone = false, class... Arguments>
int Launch(const char* name, uint32_t blocks, void* stream, std::initializer_list<Operand> operands,
           Arguments... arguments) {
  auto call = [=] { kKernel(arguments...); };
  Kernel kernel = KernelOf(name, call);
  if (kCubesAlone) kernel.vector = nullptr, kernel.cubes_alone = true;
  return Enqueue(kernel, blocks, stream, operands.begin(), operands.size());
}

// A launch as the compiler of .asc files makes it, with `cubes` and `vectors` cores in a block.
template <class Body>
struct DirectLaunch {
  template <class... Arguments>
  int operator()(Arguments... arguments) const {
    auto call = [body = body, arguments...] { body(arguments...); };
    Kernel kernel = KernelOf(name, call);
    if (cubes == 0) kernel.cube = nullptr;
    if (vectors == 0) kernel.vector = nullptr;
    kernel.vectors_per_cube = vectors;
    kernel.direct = true;
#ifndef ASCEND_SIM_NO_AUTO_SYNC
    kernel.auto_sync = true;
#endif
    return Enqueue(kernel, blocks, stream, operands, operand_count);
  }

  const char* name;
  int cubes, vectors;
  Body body;
  uint32_t blocks;
  void* stream;
  const Operand* operands = nullptr;
  uint64_t operand_count = 0;
};

// The last three parameters are what stands between <<< and >>>.
template <class Body, class Unused = int>
DirectLaunch<Body> Direct(const char* name, int cubes, int vectors, Body body, uint32_t blocks,
                          Unused = {}, void* stream = nullptr) {
  return {name, cubes, vectors, body, blocks, stream};
}

}  // namespace AscendSim
