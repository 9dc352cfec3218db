// Products that are stored as they were summed: in float for 16-bit operands, in int32 for int8.
#pragma once

#include "kernels/cube_matmul.h"
#include "kernels/epilogue.h"
#include "kernels/ring.h"
#include "kernels/scaled_matmul.h"
#include "kernels/split_k_matmul.h"

namespace npu_inductor {

template <class T, class Bias>
bool TakesWideTypes(Matmul matmul) {
  if (matmul.bias.Exists() && matmul.bias.dtype != kDTypeOf<Bias>) return false;
  matmul.bias = Operand{};
  return KernelBase<T, Accumulator<T>>::TakesTypes(matmul);
}

// As CubeMatmul.
template <class T>
struct WideCubeMatmul : TiledKernel<T, float> {
  static const char* WhyNot(const Matmul& matmul) { return CubeMatmul<T>::WhyNot(matmul); }

  static aclError Launch(const Call& call) {
    return Enqueue<WideCubeMatmul>(call, TileCount(call.matmul));
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    if constexpr (g_coreType == AscendC::AIC) {
      DirectSink<float> sink{matmul.out};
      BlockLoop<T, DirectSink<float>>(matmul, matmul.bias, sink).Run(TileTasks(matmul));
    }
  }
};

template <class T, class Bias>
struct WideScaledMatmul : ScaledMatmul<T, Epilogue<Bias, float>> {
  static bool TakesTypes(const Matmul& matmul) { return TakesWideTypes<T, Bias>(matmul); }
};

template <class T, class Bias>
struct WideSplitKMatmul : SplitKMatmul<T, Epilogue<Bias, float>> {
  static bool TakesTypes(const Matmul& matmul) { return TakesWideTypes<T, Bias>(matmul); }
};

template <class T>
struct WideSplitKOnCube : SplitKMatmul<T, CubeAdder<float>> {
  static bool TakesTypes(const Matmul& matmul) { return TakesWideTypes<T, T>(matmul); }
};

// Moves int32 sums to the output through UB. The cube pads int8 tiles, so it cannot store them.
class SumCopier {
 public:
  CATLASS_DEVICE explicit SumCopier(const Matmul& matmul) : out_(matmul.out) {
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot);
  }

  CATLASS_DEVICE void Run(const Task& task, const Operand& sums, Region source) {
    Region region = task.tile;
    const uint32_t most = kEpilogueSums / RoundUp<kFractal>(region.columns);
    for (uint32_t left = region.rows; left > 0; left -= region.rows, slot_ ^= 1) {
      region.rows = source.rows = Min(most, left);
      const Local<int32_t> rows =
          buffers_.ubBuf.template GetBufferByByte<int32_t>(slot_ * kEpilogueSums * sizeof(int32_t));
      AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot_);
      GmToUb(rows, sums, source);
      AscendC::SetFlag<HardEvent::MTE2_MTE3>(slot_);
      AscendC::WaitFlag<HardEvent::MTE2_MTE3>(slot_);
      UbToGm(out_, region, rows);
      AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot_);
      region.row += region.rows;
      source.row += region.rows;
    }
  }

  CATLASS_DEVICE void Finish() {
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot);
  }

 private:
  Buffers buffers_;
  const Operand& out_;
  uint32_t slot_ = 0;
};

struct IntegerMatmul : ScaledMatmul<int8_t, SumCopier> {
  static bool TakesTypes(const Matmul& matmul) {
    return !matmul.bias.Exists() && TakesWideTypes<int8_t, int8_t>(matmul);
  }

  static bool TakesShapes(Matmul& matmul) {
    EvenRows(matmul);
    matmul.parameters[0] = RoundUp<kTileStep<int8_t>>(matmul.parameters[0]);
    return Broadcast(matmul);
  }

  static const char* WhyNot(const Matmul& matmul) {
    return matmul.alpha != 1 ? "alpha is not 1" : WhyNotTiling<int8_t>(Tiling::Of(matmul), false);
  }
};

}  // namespace npu_inductor
