// Makes copies of `a` and `b` that are quick to load. A row that is not aligned takes several
// requests for each line of L2, and a row stride of 65,536 or more takes an instruction for each
// row. So the vector cores copy the operand into FRACTAL_NZ, L1's own layout.
#pragma once

#include "kernels/gemm.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::gemm {

template <class F>
class Repack : public NoPrologue<F> {
 public:
  static constexpr bool kExists = true;
  static constexpr bool kChangesB = true;

  static const char* WhyNot(const Matmul& matmul) {
    const bool splits_b = F::kIsMerged && Tiling::Of(matmul).options & kRepackB;
    return splits_b && matmul.out.columns % kPanel != 0 ? "the halves of b meet within a fractal"
                                                        : nullptr;
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) { return Copies(matmul).bytes; }
  static int64_t Blocks(const Matmul& matmul) { return matmul.cube_cores; }

  CATLASS_HOST_DEVICE static int64_t Lead(const Matmul& matmul) {
    return Tiling::Of(matmul).options >> kLeadShift & 0xFF;
  }

  CATLASS_DEVICE static void Run(const Matmul& matmul) {
    const Copies copies(matmul);
    const int64_t lead = Lead(matmul);
    const int64_t cores =
        Min(CoresOfOwnSide(), lead == 0 ? INT64_MAX : CoresToKeepUp(matmul, lead));
    if (AscendC::GetBlockIdx() >= cores) return;
    Buffers buffers;
    uint32_t slot = 0;
    for (uint32_t free = 0; free < 2; ++free) {
      AscendC::SetFlag<HardEvent::V_MTE2>(free);
      AscendC::SetFlag<HardEvent::MTE3_V>(free);
    }
    Copy(buffers, matmul.a, copies.a, cores, slot);
    Copy(buffers, matmul.b, copies.b, cores, slot);
    for (uint32_t free = 0; free < 2; ++free) {
      AscendC::WaitFlag<HardEvent::V_MTE2>(free);
      AscendC::WaitFlag<HardEvent::MTE3_V>(free);
    }
  }

  CATLASS_DEVICE static void Apply(Matmul& matmul) {
    const Copies copies(matmul);
    matmul.a = copies.a;
    matmul.b = copies.b;
  }

 private:
  using T = typename F::Element;
  static constexpr uint32_t kPanel = Catlass::BYTE_PER_C0 / sizeof(T);
  static constexpr uint32_t kChunkLines = 80;
  static constexpr uint32_t kChunkLength = 512 / sizeof(T);
  static constexpr uint32_t kChunkBytes = kChunkLines * kChunkLength * sizeof(T);

  // The operands as the cube cores see them. One that is not repacked is the original.
  struct Copies {
    CATLASS_HOST_DEVICE explicit Copies(const Matmul& matmul) : a(matmul.a), b(matmul.b) {
      const Tiling tiling = Tiling::Of(matmul);
      if (tiling.options & kRepackA) Place(a, matmul.copies);
      if (tiling.options & kRepackB) Place(b, matmul.copies);
    }

    CATLASS_HOST_DEVICE void Place(Operand& x, GM_ADDR workspace) {
      if (x.panel != 0 || x.PanelLines() >= kPanelLinesLimit) return;
      const bool transposed = x.Transposed();
      x.data = workspace + bytes;
      x.panel = kPanel;
      x.row_stride = transposed ? 1 : x.panel;
      x.column_stride = transposed ? x.panel : 1;
      const bool shared = x.batch_stride == 0;
      x.batch_stride = shared ? 0 : x.PanelledElements();
      bytes += RoundUp<512>((shared ? 1 : x.batches) * x.PanelledElements() * int64_t{sizeof(T)});
    }

    Operand a;
    Operand b;
    int64_t bytes = 0;
  };

  // Any more would take from the cube cores the share of HBM that they need meanwhile.
  CATLASS_DEVICE static int64_t CoresToKeepUp(const Matmul& matmul, int64_t lead) {
    constexpr int64_t kProductsEachCycle = 4096, kBytesEachCycle = 36;
    const Tiling tiling = Tiling::Of(matmul);
    const int64_t cycles = lead * tiling.m * tiling.n * matmul.a.columns / kProductsEachCycle;
    return CeilDiv(Copies(matmul).bytes, Max(cycles * kBytesEachCycle, int64_t{1}));
  }

  CATLASS_DEVICE static void Copy(const Buffers& buffers, const Operand& original,
                                  const Operand& copy, int64_t cores, uint32_t& slot) {
    if (copy.panel == original.panel) return;
    Operand from = original.InLines();
    if (from.batch_stride == 0) from.batches = 1;
    const Operand to = copy.InLines();
    const TileScheduler chunks(from, {kChunkLines, kChunkLength});
    for (int64_t i = AscendC::GetBlockIdx(); i < chunks.Count(); i += cores, slot ^= 1) {
      Chunk(buffers, from, to, chunks.Tile(i), slot);
    }
  }

  // The vector unit turns lines into panels, so that both copies through memory are long runs.
  CATLASS_DEVICE static void Chunk(const Buffers& buffers, const Operand& from, const Operand& to,
                                   const Region& chunk, uint32_t slot) {
    const Local<T> lines = buffers.ubBuf.template GetBufferByByte<T>(slot * kChunkBytes);
    const Local<T> panels = buffers.ubBuf.template GetBufferByByte<T>((2 + slot) * kChunkBytes);
    const uint32_t count = CeilDiv<kPanel>(chunk.columns), run = chunk.rows * kPanel;

    AscendC::WaitFlag<HardEvent::V_MTE2>(slot);
    GmToUb(lines, from, chunk);
    AscendC::SetFlag<HardEvent::MTE2_V>(slot);

    AscendC::WaitFlag<HardEvent::MTE2_V>(slot);
    AscendC::WaitFlag<HardEvent::MTE3_V>(slot);
    const auto gap = static_cast<uint16_t>(RoundUp<kFractal>(chunk.columns) / kPanel - 1);
    const AscendC::DataCopyParams gather(static_cast<uint16_t>(chunk.rows), 1, gap, 0);
    for (uint32_t panel = 0; panel < count; ++panel) {
      AscendC::DataCopy(panels[panel * RoundUp<kFractal>(run)], lines[panel * kPanel], gather);
    }
    AscendC::SetFlag<HardEvent::V_MTE2>(slot);
    AscendC::SetFlag<HardEvent::V_MTE3>(slot);

    AscendC::WaitFlag<HardEvent::V_MTE3>(slot);
    GM_ADDR first = to.data + to.Offset(chunk) * sizeof(T);
    UbToGm(Operand::Dense<T>(first, 1, count, run, to.PanelLines() * kPanel), {0, 0, 0, count, run},
           panels);
    AscendC::SetFlag<HardEvent::MTE3_V>(slot);
  }
};

// All cores repack, and then only as many start as the products need.
template <class F>
struct RepackFirst : Repack<F> {
  static constexpr bool kHasOwnLaunch = true;
};

}  // namespace npu_inductor::gemm
