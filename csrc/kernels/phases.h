// The barrier among all blocks that parts the phases of one launch.
//
// Two kernels with such a barrier, on different streams, could each hold some of the cores and wait
// for the others for ever. In batch mode a kernel starts only when all of its cores are free. A
// compiler that has no batch mode gets a launch for each phase.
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

// The modes of a cross-core flag, and for each side the ids that Ring leaves to a barrier.
constexpr uint8_t kAllOfOneSide = 0;
constexpr uint8_t kWithinBlock = 2;
template <Side kSide>
constexpr uint16_t kPhaseFlag = kSide == Side::kCube ? 2 : 5;
template <Side kSide>
constexpr uint16_t kBarrierFlag = kSide == Side::kCube ? 3 : 4;

// Every core calls it once. Whatever `kFrom` has stored in any block, `kTo` may then load.
template <Side kFrom, Side kTo>
CATLASS_DEVICE void HandOver() {
  constexpr pipe_t kStores = kFrom == Side::kCube ? PIPE_FIX : PIPE_MTE3;
  if constexpr (RunsOn(kFrom)) {
    AscendC::CrossCoreSetFlag<kAllOfOneSide, kStores>(kBarrierFlag<kFrom>);
    AscendC::CrossCoreWaitFlag<kAllOfOneSide, PIPE_MTE2>(kBarrierFlag<kFrom>);
    if constexpr (kFrom != kTo)
      AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE2>(kPhaseFlag<kFrom>);
  } else if constexpr (RunsOn(kTo)) {
    AscendC::CrossCoreWaitFlag<kWithinBlock, PIPE_MTE2>(kPhaseFlag<kFrom>);
  }
}

}  // namespace npu_inductor
