// Two programs in one launch, with a barrier among all blocks between them.
//
// Two kernels with such a barrier, on different streams, could each hold some of the cores and wait
// for the others for ever. In batch mode a kernel starts only when all of its cores are free. A
// compiler that has no batch mode gets two launches instead.
#pragma once

#include "kernels/launch.h"

namespace npu_inductor {

enum class Side { kCube, kVector };

CATLASS_HOST_DEVICE constexpr bool RunsOn(Side side) {
  return g_coreType == (side == Side::kCube ? AscendC::AIC : AscendC::AIV);
}

// `GetBlockIdx` numbers them.
CATLASS_DEVICE int64_t CoresOfOwnSide() {
  return AscendC::GetBlockNum() * (RunsOn(Side::kVector) ? AscendC::GetSubBlockNum() : 1);
}

// The modes of a cross-core flag, and ids that Ring leaves to a barrier: the last is for each side.
constexpr uint8_t kAllOfOneSide = 0;
constexpr uint8_t kWithinBlock = 2;
constexpr uint16_t kPhaseFlag = 2;
template <Side kSide>
constexpr uint16_t kBarrierFlag = kSide == Side::kCube ? 3 : 4;

// Every core calls it once. Whatever `kFrom` has stored in any block, `kTo` may then load.
template <Side kFrom, Side kTo>
CATLASS_DEVICE void HandOver() {
  constexpr pipe_t kStores = kFrom == Side::kCube ? PIPE_FIX : PIPE_MTE3;
  if constexpr (RunsOn(kFrom)) {
    AscendC::CrossCoreSetFlag<kAllOfOneSide, kStores>(kBarrierFlag<kFrom>);
    AscendC::CrossCoreWaitFlag<kAllOfOneSide, PIPE_MTE2>(kBarrierFlag<kFrom>);
    if constexpr (kFrom != kTo) AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE2>(kPhaseFlag);
  } else if constexpr (RunsOn(kTo)) {
    AscendC::CrossCoreWaitFlag<kWithinBlock, PIPE_MTE2>(kPhaseFlag);
  }
}

// A phase is a program that also has the `kSide` that it runs on, and `Arguments(matmul)`, which
// turns the kernel's arguments into its own.
template <class First, class Second>
struct Phases : KernelBase<void> {
  static constexpr bool kCrossCoreFlags = true;
  static constexpr Start kStart = First::kSide == Side::kCube && Second::kSide == Side::kCube
                                      ? Start::kCubesInBatch
                                      : Start::kInBatch;

  static aclError Launch(const Call& call, int64_t blocks) {
    if constexpr (kHasBatchMode) {
      return Enqueue<Phases>(call, blocks);
    } else {
      const aclError error = LaunchAlone<First>(call, blocks);
      return error != ACL_SUCCESS ? error : LaunchAlone<Second>(call, blocks);
    }
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    First::Run(First::Arguments(matmul));
    HandOver<First::kSide, Second::kSide>();
    Second::Run(Second::Arguments(matmul));
  }

 private:
  template <class Phase>
  static aclError LaunchAlone(Call call, int64_t blocks) {
    call.matmul = Phase::Arguments(call.matmul);
    return Enqueue<Phase>(call, blocks);
  }
};

}  // namespace npu_inductor
