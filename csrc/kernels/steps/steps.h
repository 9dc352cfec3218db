// The nodes of an epilogue tree. Numbers in their types name areas of UB.
//
// The arithmetic goes through CATLASS's VisitorCompute and VisitorCast. Its visitors that load and
// store know no batches, and fix the kind of a broadcast at compile time, so those are ours.
#pragma once

#include "catlass/epilogue/fusion/fusion.hpp"
#include "kernels/form.h"
#include "kernels/scalars.h"
#include "kernels/steps/chunk.h"
#include "kernels/steps/operations.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::gemm {

namespace evg = Catlass::Epilogue::Fusion;

// A step has a visitor's three stages. `Load` issues a chunk to MTE2, `Compute` a strip to the
// vector unit, ending in a barrier, and `Store` a chunk to MTE3. What must wait for the cube core
// is loaded apart, by `LoadSums`.
struct Step {
  static constexpr uint32_t kRowFloats = 0;  // Where its own rows end.
  static constexpr bool kScales = false;     // Whether it applies alpha, beta and the bias.

  CATLASS_DEVICE static void LoadSums(const Chunk&) {}
  CATLASS_DEVICE static void Load(const Chunk&) {}
  CATLASS_DEVICE static void Store(const Chunk&) {}
};

template <class Callbacks, class... Inputs>
CATLASS_DEVICE void Visit(Callbacks callbacks, const Chunk& chunk, const Inputs&... inputs) {
  const Catlass::MatrixCoord unread;
  callbacks.template visit<evg::VisitStage::COMPUTE, Arch>(chunk, unread, unread, inputs...);
}

template <class To, class From>
CATLASS_DEVICE void Convert(const Local<To>& to, const Local<From>& from, const Chunk& chunk) {
  if constexpr (std::is_same_v<To, From>) {
    AscendC::Muls(to, from, 1.0f, chunk.Count());
    InOrder();
  } else {
    using Mode = AscendC::RoundMode;
    constexpr Mode kMode = sizeof(To) < sizeof(From) ? Mode::CAST_RINT : Mode::CAST_NONE;
    using Callbacks = typename evg::VisitorCast<To, From, kMode>::Callbacks;
    Visit(Callbacks(to, chunk.Count()), chunk, from);
  }
}

CATLASS_DEVICE float FloatWithBits(uint32_t bits) {
  union {
    uint32_t bits;
    float value;
  } word{bits};
  return word.value;
}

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

// Reads a chunk of an operand as floats. The strides tell how it is broadcast.
template <class T>
class Reader {
 public:
  CATLASS_DEVICE Reader(const Operand& operand, const Chunk& chunk, uint32_t staged)
      : operand_(operand), chunk_(chunk), staged_(chunk.Staged<T>(staged)) {}

  CATLASS_DEVICE void Load() const {
    if (operand_.column_stride == 0) return;
    Region region = chunk_.region;
    if (operand_.row_stride == 0) region.rows = 1;
    GmToUb(staged_, operand_, region);
  }

  CATLASS_DEVICE void Widen(const Local<float>& to) const {
    if (operand_.column_stride != 0 && operand_.row_stride != 0) {
      return Convert(to, staged_[chunk_.StripStart()], chunk_);
    }
    const uint32_t rows = chunk_.strip_rows, pitch = chunk_.Pitch();
    if (operand_.column_stride != 0) {
      RepeatRow(to, rows, pitch);
    } else if (operand_.row_stride == 0) {
      AscendC::Duplicate(to, FirstOf(0), chunk_.Count());
    } else {
      for (uint32_t row = 0; row < rows; ++row) {
        AscendC::Duplicate(to[row * pitch], FirstOf(chunk_.strip_row + row), pitch);
      }
    }
    InOrder();
  }

 private:
  // The floats that an instruction takes in one repeat, and that make one block.
  static constexpr uint32_t kLanes = 64;
  static constexpr uint32_t kBlockFloats = 8;

  // Each repeat reads the same columns of the row, and writes them one row further down.
  CATLASS_DEVICE void RepeatRow(const Local<float>& to, uint32_t rows, uint32_t pitch) const {
    const AscendC::UnaryRepeatParams down(1, 1, pitch / kBlockFloats, 0);
    for (uint32_t first = 0; first < pitch; first += kLanes) {
      const uint64_t lanes = Min(kLanes, pitch - first);
      if constexpr (std::is_same_v<T, float>) {
        AscendC::Muls(to[first], staged_[first], 1.0f, lanes, rows, down);
      } else {
        AscendC::Cast(to[first], staged_[first], AscendC::RoundMode::CAST_NONE, lanes, rows, down);
      }
    }
  }

  CATLASS_DEVICE float FirstOf(uint32_t row) const {
    const int64_t index = row * operand_.row_stride;
    if constexpr (std::is_same_v<T, bfloat16_t>) {
      // The scalar unit has no bfloat16, which is the upper half of a float.
      return FloatWithBits(uint32_t{ReadForVectors(operand_.At<uint16_t>(chunk_.region), index)}
                           << 16);
    } else {
      return static_cast<float>(ReadForVectors(operand_.At<T>(chunk_.region), index));
    }
  }

  const Operand& operand_;
  const Chunk& chunk_;
  Local<T> staged_;
};

template <class F, uint32_t kNumber, class T, uint32_t kTo, uint32_t kStaged>
struct Extra : Step {
  CATLASS_DEVICE static void Load(const Chunk& chunk) { Of(chunk).Load(); }
  CATLASS_DEVICE static void Compute(const Chunk& chunk) { Of(chunk).Widen(chunk.Area(kTo)); }

  CATLASS_DEVICE static Reader<T> Of(const Chunk& chunk) {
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

}  // namespace npu_inductor::gemm
