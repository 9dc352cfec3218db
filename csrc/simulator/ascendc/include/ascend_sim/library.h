// What the simulator's library exports to kernels. Each call acts on the core that is running.
#pragma once

#include <cstdint>

#include "numbers.h"
#include "params.h"

// The library finds an instruction's source line from its return address, so calls must stay apart.
#ifdef __clang__
#define ASCEND_SIM_CALL __attribute__((nomerge))
#else
#define ASCEND_SIM_CALL
#endif

#pragma GCC visibility push(default)
namespace AscendSim {

enum class Memory : uint8_t { kNone, kGm, kL1, kL0A, kL0B, kL0C, kBiasTable, kFixpipe, kUb };
enum class Type : uint8_t {
  kI8,
  kU8,
  kI16,
  kU16,
  kF16,
  kBf16,
  kI32,
  kU32,
  kF32,
  kB64,
  kOtherB8,
  kE4M3,
  kE5M2
};

// A tensor: a host address in global memory, else an offset into one of the core's buffers.
struct Ref {
  uint64_t address = 0;
  uint32_t end = 0;  // Of an on-chip tensor.
  Memory memory = Memory::kNone;
  Type type = Type::kU8;
  bool bypasses_l2 = false;
};

enum class Use : uint8_t { kInput, kOutput, kInputOutput, kWorkspace };

// A range of global memory that a kernel may use. An output's rows may have gaps between them.
struct Operand {
  const char* name;
  const void* address;
  uint64_t bytes;
  Use use;
  uint64_t row_bytes = 0;
  uint64_t row_stride = 0;
};

using Entry = void (*)(const void* arguments);

struct Kernel {
  const char* name;
  int32_t arch;
  Entry cube, vector;  // One is null unless the kernel is mixed.
  const void* arguments;
  uint64_t argument_bytes;
  bool cubes_alone = false;  // `__mix__(1, 0)`: it has no vector cores, but its flags are served.
  // Launched by the stub that the compiler writes for an .asc file, which sets up cross-core flags.
  bool direct = false;
  bool auto_sync = false;
  uint8_t vectors_per_cube = 2;
};

int Enqueue(const Kernel& kernel, uint32_t blocks, void* stream, const Operand* operands,
            uint64_t count);

struct Padding {
  bool given;
  int64_t left, right;
  uint64_t bits;
};

struct Drain : AscendC::FixpipeFields {
  AscendC::CO2Layout layout;
  bool relu, split_channels;
  bool ascend950_units;  // Of the strides between fractal columns and between matrices.
  const AscendC::Nz2NdParams* batch;  // Null: as SetFixpipeNz2ndFlag left it.
  int64_t src_row_stride = 1, split_between_cores = 0, vector_core = 0;
  Ref scales = {};
};

// clang-format off
enum class VectorOp : uint8_t {
  kExp, kLn, kAbs, kReciprocal, kSqrt, kRsqrt, kRelu, kSilu, kCast, kCopy, kDuplicate,
  kAdd, kSub, kMul, kDiv, kMax, kMin, kMulAddDst, kPrelu, kAnd, kOr,
  kAdds, kMuls, kMaxs, kMins, kLeakyRelu, kAxpy, kDivs, kDivideScalar, kShiftLeft, kShiftRight,
  kNot, kAddRelu, kSubRelu, kFusedMulAdd, kMulAddRelu,
};
// clang-format on

// Which elements a vector instruction covers.
struct Lanes {
  enum Form : uint8_t { kCount, kLeading, kBits, kFromRegister } form;
  uint64_t low, high = 0;
  int64_t repeats = 1;
  int64_t block_stride[3] = {1, 1, 1}, repeat_stride[3] = {8, 8, 8};  // Destination first.
};

struct Identity {
  int64_t block, blocks, index_in_block, cores_in_block;
};

enum class Atomic : uint8_t { kNone, kAdd, kMax, kMin };

// The settings that outlast an instruction.
struct Registers {
  Identity identity;
  uint64_t sync_address = 0;
  uint32_t allocated[9] = {};  // By TPipe, for each Memory.
  Atomic atomic = Atomic::kNone;
  Type atomic_type = Type::kF32;
  bool hf32 = false, hf32_ties_to_zero = false;
  struct {
    int64_t height = -1, width = 0;
    bool padded = false;
  } feature_map[2];
  AscendC::Nz2NdParams nz2nd{0, 0, 0};
  uint64_t fixpipe_scale = 0;
  Ref fixpipe_scales;
  bool pad_is_set = false;
  uint64_t pad_bits = 0;
  bool mask_counts = false;
  uint64_t mask_low = ~uint64_t{0}, mask_high = ~uint64_t{0};
};

Registers& CoreRegisters();

ASCEND_SIM_CALL void Refuse(const char* instruction);
ASCEND_SIM_CALL void FailAssertion(const char* condition);
ASCEND_SIM_CALL void Trap(const char* caller);

ASCEND_SIM_CALL void ReadScalar(Ref source, void* value);
ASCEND_SIM_CALL void WriteScalar(Ref destination, const void* value);
// These two pass the scalar pipe's data cache by. A read is how one core waits for another.
ASCEND_SIM_CALL void ReadUncached(const char* name, Ref source, void* value);
ASCEND_SIM_CALL void WriteUncached(const char* name, Ref destination, const void* value);
ASCEND_SIM_CALL void FlushDataCache(Ref line, bool whole);
ASCEND_SIM_CALL void Dump(Ref tensor, uint32_t label, uint32_t count);

ASCEND_SIM_CALL void CopyElements(Ref dst, Ref src, int64_t count);
ASCEND_SIM_CALL void CopyBlocks(Ref dst, Ref src, const AscendC::DataCopyParams&);
ASCEND_SIM_CALL void CopyPadded(Ref dst, Ref src, const AscendC::DataCopyExtParams&,
                                const Padding&);
ASCEND_SIM_CALL void CopyToFractals(Ref dst, Ref src, const AscendC::Nd2NzParams&,
                                    bool column_major);
ASCEND_SIM_CALL void FillBlocks(Ref dst, int64_t repeats, int64_t blocks, int64_t gap,
                                uint64_t bits);

ASCEND_SIM_CALL void Load2d(Ref dst, Ref src, const AscendC::LoadData2DParams&);
ASCEND_SIM_CALL void Load2dV2(Ref dst, Ref src, const AscendC::LoadData2DParamsV2&);
ASCEND_SIM_CALL void LoadTransposed(Ref dst, Ref src, const AscendC::LoadData2dTransposeParams&);
ASCEND_SIM_CALL void Load3d(Ref dst, Ref src, const AscendC::Load3dFields&);
ASCEND_SIM_CALL void Multiply(Ref c, Ref a, Ref b, const Ref* bias, const AscendC::MmadParams&);
ASCEND_SIM_CALL void DrainL0C(Ref dst, Ref src, const Drain&);

ASCEND_SIM_CALL void Compute(VectorOp, Ref dst, Ref src0, Ref src1, double scalar, const Lanes&,
                             AscendC::RoundMode = AscendC::RoundMode::CAST_NONE);
ASCEND_SIM_CALL void Broadcast(Ref dst, Ref src, int64_t repeats, const AscendC::BrcbRepeatParams&);

ASCEND_SIM_CALL void SetEvent(pipe_t from, pipe_t to, int64_t id);
ASCEND_SIM_CALL void WaitEvent(pipe_t from, pipe_t to, int64_t id);
ASCEND_SIM_CALL void ClearUnitFlags();
ASCEND_SIM_CALL void Barrier(pipe_t);
ASCEND_SIM_CALL void SignalCores(int mode, pipe_t, int64_t id);
ASCEND_SIM_CALL void AwaitCores(int mode, pipe_t, int64_t id);
ASCEND_SIM_CALL void SyncAllCores(bool vector_only);

}  // namespace AscendSim
#pragma GCC visibility pop
