#include "finding.h"

#include <cstdarg>
#include <cstdio>

namespace AscendSim {
namespace {

std::string FormatList(const char* format, va_list arguments) {
  char text[1024];
  std::vsnprintf(text, sizeof text, format, arguments);
  return text;
}

}  // namespace

const char* NameOf(Memory memory) {
  constexpr const char* kNames[] = {
      "no memory",      "global memory",      "L1", "L0A", "L0B", "L0C",
      "the bias table", "the fixpipe buffer", "UB"};
  return kNames[static_cast<int>(memory)];
}

const char* NameOf(Type type) {
  constexpr const char* kNames[] = {"int8_t",
                                    "uint8_t",
                                    "int16_t",
                                    "uint16_t",
                                    "half",
                                    "bfloat16_t",
                                    "int32_t",
                                    "uint32_t",
                                    "float",
                                    "a 64-bit type",
                                    "a 4-bit or 8-bit type",
                                    "fp8_e4m3fn_t",
                                    "fp8_e5m2_t"};
  return kNames[static_cast<int>(type)];
}

const char* NameOf(pipe_t pipe) {
  constexpr const char* kNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX", "ALL"};
  return kNames[pipe];
}

std::string Format(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  return text;
}

void Fail(const char* kind, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string text = FormatList(format, arguments);
  va_end(arguments);
  throw Finding{kind, text};
}

}  // namespace AscendSim
