// What each vector operation is called, takes, costs and computes.
#pragma once

#include "finding.h"

namespace AscendSim {

struct VectorOpInfo {
  const char* name;
  int sources;
  uint32_t atlas_a2_types, ascend950_types;  // A bit for each Type.
  float cycles, cycles_16_bit;               // For each 256 bytes.
};

const VectorOpInfo& InfoOf(VectorOp op);

// Operands are the destination and then the sources.
struct VectorCall {
  VectorOp op;
  Type types[3];
  double scalar;
  AscendC::RoundMode rounding;
  bool atlas_a2;

  bool ReadsDestination() const {
    return op == VectorOp::kMulAddDst || op == VectorOp::kAxpy || op == VectorOp::kFusedMulAdd ||
           op == VectorOp::kMulAddRelu;
  }
};

// Fails unless the architecture has this operation on these types.
void RequireTypes(const VectorCall& call);

// Computes `count` consecutive elements.
void Apply(const VectorCall& call, uint8_t* const operands[3], uint64_t count);

}  // namespace AscendSim
