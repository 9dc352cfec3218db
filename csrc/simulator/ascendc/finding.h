// What the checks report.
#pragma once

#include <string>
#include <vector>

#include "ascend_sim/library.h"

namespace AscendSim {

// An instruction of a running kernel.
struct Origin {
  const void* site = nullptr;  // Its return address in the kernel's code.
  const char* instruction = "";
  uint32_t block = 0;
  uint8_t slot = 0;  // In the block: 0 is the cube core, 1 and 2 the vector cores.
  pipe_t pipe = PIPE_S;
};

struct Place {
  const char* memory = "";  // A buffer's name, or an operand's.
  int64_t start = 0, end = 0;
};

// Thrown by an instruction that cannot go on; its core stops. Others are only recorded.
struct Finding {
  const char* kind;
  std::string message;
  Place place = {};
  Origin other = {};  // The instruction that this one conflicts with, if there is one.
  Origin origin = {};
};

const char* NameOf(Memory memory);
const char* NameOf(Type type);
const char* NameOf(pipe_t pipe);

inline constexpr uint8_t kTypeSizes[] = {1, 1, 2, 2, 2, 2, 4, 4, 4, 8, 1, 1, 1};
constexpr uint64_t SizeOf(Type type) { return kTypeSizes[static_cast<int>(type)]; }

__attribute__((format(printf, 1, 2))) std::string Format(const char* format, ...);
[[noreturn]] __attribute__((cold, format(printf, 2, 3))) void Fail(const char* kind,
                                                                   const char* format, ...);

inline void RequireRange(const char* field, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    Fail("limit", "%s is %ld; it must be from %ld to %ld", field, value, least, most);
  }
}

// A stride means nothing when there is only one of the things that it separates.
inline void RequireStride(int64_t count, const char* field, int64_t value, int64_t least,
                          int64_t most) {
  if (count > 1) RequireRange(field, value, least, most);
}

inline void RequireMultiple(const char* field, int64_t value, int64_t unit) {
  if (value % unit != 0)
    Fail("limit", "%s is %ld; it must be a multiple of %ld", field, value, unit);
}

inline void RequireMemory(const char* operand, Ref ref, Memory wanted) {
  if (ref.memory != wanted) {
    Fail("unsupported", "%s is in %s; it must be in %s", operand, NameOf(ref.memory),
         NameOf(wanted));
  }
}

}  // namespace AscendSim
