// How the host code of samples asks CANN about the chip.
#pragma once

#include "simulator/runtime/npu_sim.h"

namespace platform_ascendc {

enum class CoreMemType { L0_A, L0_B, L0_C, L1, L2, UB };

struct PlatformAscendCManager {
  static PlatformAscendCManager* GetInstance() {
    static PlatformAscendCManager only;
    return &only;
  }
  uint32_t GetCoreNumAic() const { return npuSimChip()->cube_cores; }
  uint32_t GetCoreNumAiv() const { return npuSimChip()->vector_cores; }
  void GetCoreMemSize(CoreMemType type, uint64_t& bytes) const {
    const NpuSimChip& chip = *npuSimChip();
    const int64_t sizes[] = {chip.l0a_bytes, chip.l0b_bytes, chip.l0c_bytes,
                             chip.l1_bytes,  chip.l2_bytes,  chip.ub_bytes};
    bytes = sizes[static_cast<int>(type)];
  }
};

}  // namespace platform_ascendc
