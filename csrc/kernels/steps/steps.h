// The nodes of an epilogue tree. Numbers in their types name areas of UB.
//
// The arithmetic goes through CATLASS's VisitorCompute and VisitorCast. Its visitors that load and
// store know no batches, and fix the kind of a broadcast at compile time, so those are ours.
#pragma once

#include "kernels/form.h"
#include "kernels/steps/operations.h"
#include "kernels/steps/reader.h"

namespace npu_inductor::gemm {

// A step has a visitor's three stages. `Load` issues a chunk to MTE2, `Compute` a strip to the
// vector unit, ending in a barrier, and `Store` a chunk to MTE3. What must wait for the cube core
// is loaded apart, by `LoadSums`.
struct Step {
  static constexpr uint32_t kRowFloats = 0;  // Where its own rows end.
  static constexpr bool kScales = false;     // Whether it applies alpha, beta and the bias.
  static constexpr bool kSelects = false;
  static constexpr bool kReduces = false;

  static int64_t PartialBytes(const Matmul&) { return 0; }
  CATLASS_DEVICE static void Combine(const Matmul&) {}
  CATLASS_DEVICE static void LoadSums(const Chunk&) {}
  CATLASS_DEVICE static void Load(const Chunk&) {}
  CATLASS_DEVICE static void Store(const Chunk&) {}
};

// A constant among the launch's parameters, or else in the binary.
template <uint32_t kIndex>
struct Parameter {
  CATLASS_DEVICE static float Of(const Chunk& chunk) {
    return FloatWithBits(chunk.matmul.parameters[kIndex]);
  }
};

template <uint32_t kBits>
struct Literal {
  CATLASS_DEVICE static float Of(const Chunk&) { return FloatWithBits(kBits); }
};

// `Operation`, made from what `Settings` give: a constant, scratch or nothing.
template <template <class> class Operation, class... Settings>
struct Apply {
  template <uint32_t kTo, uint32_t... kFrom>
  struct On : Step {
    static constexpr bool kSelects = std::is_base_of_v<Selecting, Operation<float>>;

    CATLASS_DEVICE static void Compute(const Chunk& chunk) {
      using Visitor = evg::VisitorCompute<Operation, float, decltype(Settings::Of(chunk))...>;
      typename Visitor::Params params;
      params.scalars = typename Visitor::ScalarsTuple{Settings::Of(chunk)...};
      Visit(typename Visitor::Callbacks(chunk.Area(kTo), chunk.Count(), params), chunk,
            chunk.Area(kFrom)...);
    }
  };
};

// Rounds to what `T` holds.
template <class T, uint32_t kTo, uint32_t kFrom>
struct Round : Step {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Convert(chunk.Area<T>(0), chunk.Area(kFrom), chunk);
    Convert(chunk.Area(kTo), chunk.Area<T>(0), chunk);
  }
};

template <class F, uint32_t kNumber, class T, uint32_t kTo, uint32_t kStaged,
          bool kInBlocks = false>
struct Extra : Step {
  using Input = Reader<T, kInBlocks>;

  CATLASS_DEVICE static void Load(const Chunk& chunk) { Of(chunk).Load(); }
  CATLASS_DEVICE static void Compute(const Chunk& chunk) { Of(chunk).Widen(chunk.Area(kTo)); }

  CATLASS_DEVICE static Input Of(const Chunk& chunk) {
    return {F::template Get<Role::kInput>(chunk.matmul, kNumber), chunk, kStaged};
  }
};

// What the steps that take product number `kNth` from the cube share. It comes as `S`.
template <class S, uint32_t kNth, uint32_t kStaged>
struct FromCube : Step {
  CATLASS_DEVICE static void LoadSums(const Chunk& chunk) {
    PartsToUb(chunk.Staged<S>(kStaged), chunk.sums, chunk.SourceOf(kNth), chunk.parts,
              chunk.part_step);
  }

  // The strip, with its parts added up.
  CATLASS_DEVICE static Local<S> Total(const Chunk& chunk) {
    const Local<S> sum = chunk.Staged<S>(kStaged)[chunk.StripStart()];
    if constexpr (sizeof(S) == 4) {
      for (uint32_t part = 1; part < chunk.parts; ++part) {
        AscendC::Add(sum, sum, sum[part * chunk.region.rows * chunk.Pitch()], chunk.Count());
        InOrder();
      }
    }
    return sum;
  }
};

// A product to which the cube has added any bias.
template <class S, uint32_t kNth, uint32_t kTo, uint32_t kStaged>
struct Sum : FromCube<S, kNth, kStaged> {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Convert(chunk.Area(kTo), Sum::Total(chunk), chunk);
  }
};

// alpha * sum + beta * bias. The bias holds `T`.
template <class T, uint32_t kTo, uint32_t kStaged, uint32_t kStagedBias>
struct ScaledSum : FromCube<float, 0, kStaged> {
  static constexpr bool kScales = true;

  CATLASS_DEVICE static void Load(const Chunk& chunk) {
    if (chunk.matmul.bias.Exists()) Reader<T>(chunk.matmul.bias, chunk, kStagedBias).Load();
  }

  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const Matmul& matmul = chunk.matmul;
    const Local<float> sum = ScaledSum::Total(chunk), to = chunk.Area(kTo), bias = chunk.Area(0);
    const bool scales = matmul.alpha != 1 || !matmul.bias.Exists();
    if (scales) AscendC::Muls(to, sum, matmul.alpha, chunk.Count());
    if (matmul.bias.Exists()) {
      Reader<T>(matmul.bias, chunk, kStagedBias).Widen(bias);
      if (matmul.beta != 1) {
        AscendC::Muls(bias, bias, matmul.beta, chunk.Count());
        InOrder();
      }
      AscendC::Add(to, scales ? to : sum, bias, chunk.Count());
    }
    InOrder();
  }
};

// Passes int32 sums on. The cube pads int8 tiles, so it cannot always store them itself.
template <uint32_t kStaged, uint32_t kStagedOut>
struct Integers : FromCube<int32_t, 0, kStaged> {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    const Local<int32_t> to = chunk.Staged<int32_t>(kStagedOut)[chunk.StripStart()];
    AscendC::Adds(to, Integers::Total(chunk), 0, chunk.Count());
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    UbToGm(chunk.matmul.out, chunk.region, chunk.Staged<int32_t>(kStagedOut));
  }
};

// A root: rounds to `T`, and writes output number `kNumber`, or that of the chunk's own weight.
template <class F, uint32_t kNumber, class T, uint32_t kFrom, uint32_t kStaged>
struct Output : Step {
  CATLASS_DEVICE static void Compute(const Chunk& chunk) {
    Convert(chunk.Staged<T>(kStaged)[chunk.StripStart()], chunk.Area(kFrom), chunk);
  }

  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    const Operand& out = F::template Get<Role::kOutput>(chunk.matmul, chunk.weight + kNumber);
    UbToGm(out, chunk.region, chunk.Staged<T>(kStaged));
  }
};

// The same, but input `kIndex`, of `I`, says where each row goes. Below 0, it goes nowhere.
template <class F, uint32_t kNumber, class T, uint32_t kFrom, uint32_t kStaged, uint32_t kIndex,
          class I>
struct Scatter : Output<F, kNumber, T, kFrom, kStaged> {
  CATLASS_DEVICE static void Store(const Chunk& chunk) {
    const Operand& out = F::template Get<Role::kOutput>(chunk.matmul, kNumber);
    const Operand& index = F::template Get<Role::kInput>(chunk.matmul, kIndex);
    const Region& region = chunk.region;
    for (uint32_t row = 0; row < region.rows; ++row) {
      const int64_t to = index.At<I>(region).GetValue(row * index.row_stride);
      AscendC::SetFlag<HardEvent::S_MTE3>(0);
      AscendC::WaitFlag<HardEvent::S_MTE3>(0);
      if (to >= out.rows) AscendC::Trap();
      if (to < 0) continue;
      UbToGm(out, {region.batch, to, region.column, 1, region.columns},
             chunk.Staged<T>(kStaged)[row * chunk.Pitch()]);
    }
  }
};

}  // namespace npu_inductor::gemm
