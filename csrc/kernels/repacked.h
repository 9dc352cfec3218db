// Runs a kernel on copies of `a` and `b` that are quick to load. A row that is not aligned takes
// several requests for each line of L2, and a row stride of 65,536 or more takes an instruction for
// each row. So the vector cores copy the operand into FRACTAL_NZ, L1's own layout.
//
// For a kernel on cube cores alone that is the same launch, and the cube cores need not wait: with
// a lead, each takes that many tiles from the originals meanwhile. Other kernels follow in a launch
// of their own.
#pragma once

#include "kernels/cube_matmul.h"
#include "kernels/epilogue.h"
#include "kernels/phases.h"

namespace npu_inductor {

template <class T, class Inner>
class Repacked : public Inner {
 public:
  static int64_t WorkspaceBytes(const Matmul& matmul) {
    if constexpr (kUsesWorkspace<Inner>) {
      return Copies(matmul).bytes + Inner::WorkspaceBytes(matmul);
    } else {
      return Copies(matmul).bytes;
    }
  }

  static aclError Launch(const Call& call) {
    if constexpr (kHasBatchMode && Inner::kTakesWatcher) {
      return Enqueue<Together>(call, call.matmul.cube_cores);
    } else {
      const Copies copies(call.matmul);
      Call repack = call, inner = call;
      repack.matmul.out = Operand{};
      if (const aclError error = Enqueue<Repack>(repack, call.matmul.cube_cores)) return error;
      inner.matmul.a = copies.a;
      inner.matmul.b = copies.b;
      inner.matmul.workspace += copies.bytes;
      inner.matmul.workspace_bytes -= copies.bytes;
      return Inner::Launch(inner);
    }
  }

 private:
  static constexpr uint32_t kPanel = Catlass::BYTE_PER_C0 / sizeof(T);
  static constexpr uint32_t kChunkLines = 80;
  static constexpr uint32_t kChunkLength = 512 / sizeof(T);
  static constexpr uint32_t kChunkBytes = kChunkLines * kChunkLength * sizeof(T);

  // The operands as `Inner` sees them. One that is not repacked is the original.
  struct Copies {
    CATLASS_HOST_DEVICE explicit Copies(const Matmul& matmul) : a(matmul.a), b(matmul.b) {
      const Tiling tiling = Tiling::Of(matmul);
      if (tiling.options & kRepackA) Place(a, matmul.workspace);
      if (tiling.options & kRepackB) Place(b, matmul.workspace);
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

  struct Repack : KernelBase<T> {
    // Only the first `most` vector cores work.
    CATLASS_DEVICE static void Run(const Matmul& matmul, int64_t most = INT64_MAX) {
      if constexpr (g_coreType == AscendC::AIV) {
        const Copies copies(matmul);
        const int64_t cores = Min(CoresOfOwnSide(), most);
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
      UbToGm(Operand::Dense<T>(first, 1, count, run, to.PanelLines() * kPanel),
             {0, 0, 0, count, run}, panels);
      AscendC::SetFlag<HardEvent::MTE3_V>(slot);
    }
  };

  // After the lead, it waits for the copies and puts them in `matmul`.
  struct Switch {
    Matmul& matmul;
    const Copies& copies;
    int64_t lead;

    template <class Tasks>
    struct Watched {
      Tasks tasks;
      Switch& watcher;

      CATLASS_DEVICE bool Next(Task& task) {
        const bool more = tasks.Next(task);
        if (more && watcher.lead-- == 0) watcher.Throw();
        return more;
      }
    };

    template <class Tasks>
    CATLASS_DEVICE Watched<Tasks> Of(Tasks tasks) {
      return {tasks, *this};
    }

    CATLASS_DEVICE void Throw() {
      HandOver<Side::kVector, Side::kCube>();
      matmul.a = copies.a;
      matmul.b = copies.b;
    }
  };

  struct Together : KernelBase<T> {
    static constexpr bool kCrossCoreFlags = true;
    static constexpr Start kStart = Start::kInBatch;

    CATLASS_DEVICE static void Run(const Matmul& matmul) {
      const Tiling tiling = Tiling::Of(matmul);
      const int64_t lead = tiling.options >> kLeadShift & 0xFF;
      if constexpr (RunsOn(Side::kVector)) {
        Repack::Run(matmul, lead == 0 ? INT64_MAX : CoresToKeepUp(matmul, lead));
        HandOver<Side::kVector, Side::kCube>();
      } else if constexpr (RunsOn(Side::kCube)) {
        const Copies copies(matmul);
        Matmul inner = matmul;
        inner.workspace += copies.bytes;
        Switch watcher{inner, copies, lead};
        Inner::Run(inner, watcher);
        if (watcher.lead >= 0) watcher.Throw();
      }
    }

    // Any more would take from the cube cores the share of HBM that they need meanwhile.
    CATLASS_DEVICE static int64_t CoresToKeepUp(const Matmul& matmul, int64_t lead) {
      constexpr int64_t kProductsEachCycle = 4096, kBytesEachCycle = 36;
      const Tiling tiling = Tiling::Of(matmul);
      const int64_t cycles = lead * tiling.m * tiling.n * matmul.a.columns / kProductsEachCycle;
      return CeilDiv(Copies(matmul).bytes, Max(cycles * kBytesEachCycle, int64_t{1}));
    }
  };
};

}  // namespace npu_inductor
