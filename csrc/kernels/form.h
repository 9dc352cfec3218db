// What a kernel's operands are for. catlass_templates/graph/fusion.py puts them in their order.
#pragma once

#include "kernels/tiles.h"

namespace npu_inductor::gemm {

enum class Role {
  kInput,
  kScale,
  kTokenScale,
  kGroupList,
  kWeight,
  kBias,
  kOutput,
  kA,
  kLeftFactor,
  kRightFactor,
  kNormWeight,
  kResidual,
  kSum
};

// How the elements of an input or an output stand to the product's.
enum class Extent {
  kWhole,      // One for one. An input may be broadcast.
  kPerRow,     // An output with one for each row.
  kPerColumn,  // An output with one for each column.
  kPerPair,    // An output with a pair of MXFP8's scales for each 64 along a row.
  kScattered,  // An output in which an input says where each row goes.
  kPerBlock    // An input with one row for each of some equal blocks of rows.
};

// An operand: input, output or weight number `kWhich`, or that weight's bias, scale or factor. With
// no `T`, the kernel reads its dtype at run time.
template <Role kRoleOf, uint32_t kWhich, class T = void, Extent kExtentOf = Extent::kWhole>
struct Is {
  using Type = T;
  static constexpr Role kRole = kRoleOf;
  static constexpr uint32_t kNumber = kWhich;
  static constexpr Extent kExtent = kExtentOf;
};

enum class Weights {
  kJoined,     // One epilogue reads all of their products.
  kMerged,     // The same, but they are the two halves of `b`.
  kSideBySide  // Each has an output of its own.
};

// Extras that no caller gives. The last stays absent, and stands for what a kernel does not have.
constexpr uint32_t kMadeTokens = 11;
constexpr uint32_t kMovedOut = 12;
constexpr uint32_t kNowhere = kMaxExtras - 1;

template <class... Extras>
CATLASS_HOST_DEVICE constexpr uint32_t BitsOf([[maybe_unused]] Role role) {
  uint32_t bits = 0;
  [[maybe_unused]] uint32_t bit = 1;
  ((bits |= Extras::kRole == role ? bit : 0, bit <<= 1), ...);
  return bits;
}

// A byte for each number: the place of the extra that has it with that role.
template <class... Extras>
CATLASS_HOST_DEVICE constexpr uint32_t PlacesOf([[maybe_unused]] Role role) {
  uint32_t places = kNowhere * 0x01010101;
  [[maybe_unused]] uint32_t place = 0;
  ((places ^= Extras::kRole == role ? (kNowhere ^ place) << 8 * Extras::kNumber : 0, ++place), ...);
  return places;
}

// `a` holds `A`, the weights `B` and any bias `C`. Each product is rounded to `Rounded`.
template <class A, class B, class C, class Rounded, Weights kWeightsAre, class Out, class... Extras>
struct Form {
  template <Role kRole>
  static constexpr uint32_t kBits = BitsOf<Extras...>(kRole);

  using Given = A;
  using Element = B;
  using BiasElement = C;
  using Product = Rounded;
  using Output = typename Out::Type;
  using Factor = std::conditional_t<
      ((Extras::kRole == Role::kLeftFactor && std::is_same_v<typename Extras::Type, float>) || ...),
      float, B>;

  static constexpr bool kIsInt8 = std::is_same_v<B, int8_t>;
  static constexpr bool kIsGrouped = kBits<Role::kGroupList> != 0;
  static constexpr bool kHasTerms = kBits<Role::kLeftFactor> != 0;
  static constexpr bool kAreApart = kBits<Role::kA> != 0;  // Each weight has an `a` of its own.
  static constexpr bool kIsMerged = kWeightsAre == Weights::kMerged;
  static constexpr bool kIsSideBySide = kWeightsAre == Weights::kSideBySide;
  static constexpr bool kQuantises = !std::is_same_v<A, B>;
  static constexpr bool kRequantises = sizeof(Output) == 1;  // Output 1 then has its scales.
  static constexpr uint32_t kWeights = (1 + ... + (Extras::kRole == Role::kWeight));
  static constexpr uint32_t kInputs = (0 + ... + (Extras::kRole == Role::kInput));
  static constexpr uint32_t kOutputs = (1 + ... + (Extras::kRole == Role::kOutput));
  // Those that one tile of the output needs.
  static constexpr uint32_t kProducts = kIsMerged ? 2 : kIsSideBySide ? 1 : kWeights;
  static_assert(sizeof...(Extras) <= kMadeTokens && ((Extras::kNumber < 4) && ...));

  // Schedules take their shape from `out`. If it has another, it makes way for a bare shape.
  static constexpr bool kMovesOut = Out::kExtent != Extent::kWhole;
  static constexpr bool kScatters =
      ((Out::kExtent == Extent::kScattered) || ... || (Extras::kExtent == Extent::kScattered));

  static constexpr Extent ExtentOf(Role role, uint32_t number) {
    Extent extent = role == Role::kOutput && number == 0 ? Out::kExtent : Extent::kWhole;
    ((extent = Extras::kRole == role && Extras::kNumber == number ? Extras::kExtent : extent), ...);
    return extent;
  }

  // `M` is Matmul, const or not. The halves of a merged `b` are weights 0 and 1 here.
  template <Role kRole, class M>
  CATLASS_HOST_DEVICE static auto& Get(M& matmul, uint32_t number = 0) {
    constexpr uint32_t kPlaces = PlacesOf<Extras...>(kRole);
    if (kIsMerged && kRole != Role::kInput && kRole != Role::kOutput) number = 0;
    if (kRole == Role::kTokenScale && kQuantises) return matmul.extras[kMadeTokens];
    if (kRole == Role::kOutput && number == 0)
      return kMovesOut ? matmul.extras[kMovedOut] : matmul.out;
    if (kRole == Role::kA && (number == 0 || !kAreApart)) return matmul.a;
    if (kRole == Role::kWeight && number == 0) return matmul.b;
    if (kRole == Role::kBias && number == 0) return matmul.bias;
    return matmul.extras[kPlaces >> 8 * number & 0xFF];
  }

  // Of a weight, its bias and its scale.
  CATLASS_HOST_DEVICE static int64_t FirstColumn(const Matmul& matmul, uint32_t weight) {
    return kIsMerged ? weight * matmul.out.columns : 0;
  }

  // Whether a scale keeps only the 19 bits that npu_trans_quant_param would encode, as it does in
  // npu_quant_matmul when it is the only one for a float16 output.
  CATLASS_HOST_DEVICE static bool Encodes(const Matmul& matmul) {
    return std::is_same_v<Rounded, half> && !kIsGrouped && !kQuantises &&
           !Get<Role::kTokenScale>(matmul).Exists();
  }

  // Of those operands that name one.
  static bool HasDTypes(const Matmul& matmul) {
    constexpr DType kDTypes[kMaxExtras] = {kDTypeOf<typename Extras::Type>...};
    for (uint32_t i = 0; i < kMaxExtras; ++i) {
      const bool is_any = i + 1 <= sizeof...(Extras) && kDTypes[i] == DType::kAbsent;
      if (!is_any && matmul.extras[i].dtype != kDTypes[i]) return false;
    }
    return matmul.a.dtype == kDTypeOf<A> && matmul.b.dtype == kDTypeOf<B> &&
           matmul.out.dtype == kDTypeOf<Output>;
  }
};

}  // namespace npu_inductor::gemm
