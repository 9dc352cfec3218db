// What a kernel's operands are for: its weights, each with a bias and a scale, and its outputs.
#pragma once

#include "kernels/matmul.h"

namespace npu_inductor::fusion {

// As in catlass_templates/problem.py. A scale or bias belongs to the last weight before it.
enum class Role { kInput, kScale, kTokenScale, kGroupList, kWeight, kBias, kOutput };

// An extra. With no `T`, the kernel reads its dtype at run time.
template <Role kRoleOf, class T = void>
struct Is {
  static constexpr Role kRole = kRoleOf;
  static constexpr DType kDType = kDTypeOf<T>;
};

enum class Weights {
  kJoined,     // One epilogue reads all of their products.
  kMerged,     // The same, but they are the two halves of `b`.
  kSideBySide  // Each has an output of its own.
};

// The last extra is always absent, and stands for whatever a kernel does not have.
constexpr uint32_t kNowhere = kMaxExtras - 1;
constexpr uint32_t kMostWeights = 4;

template <class... Extras>
CATLASS_HOST_DEVICE constexpr uint32_t BitsOf([[maybe_unused]] Role role) {
  uint32_t bits = 0;
  [[maybe_unused]] uint32_t bit = 1;
  ((bits |= Extras::kRole == role ? bit : 0, bit <<= 1), ...);
  return bits;
}

// A byte for each weight: the place of its extra with that role. Outputs go by their number.
template <class... Extras>
CATLASS_HOST_DEVICE constexpr uint32_t PlacesOf(Role role) {
  const uint32_t wanted = BitsOf<Extras...>(role);
  const uint32_t counted = BitsOf<Extras...>(role == Role::kOutput ? role : Role::kWeight);
  uint32_t places = kNowhere * 0x01010101;
  for (uint32_t place = 0, shift = 0; place < sizeof...(Extras); ++place) {
    if (counted >> place & 1) shift += 8;
    if (wanted >> place & 1) places = (places & ~(0xFFu << shift)) | place << shift;
  }
  return places;
}

// `a` holds `A`, and `out` holds `Out`. Each product is rounded to `Rounded`. If there are scales,
// the weights are int8, and an `a` that is not has to be quantised.
template <class A, class Rounded, class Out, Weights kWeightsAre, class... Extras>
struct Form {
  template <Role kRole>
  static constexpr uint32_t kBits = BitsOf<Extras...>(kRole);

  static constexpr bool kIsInt8 = kBits<Role::kScale> != 0;
  static constexpr bool kIsGrouped = kBits<Role::kGroupList> != 0;
  static constexpr bool kIsMerged = kWeightsAre == Weights::kMerged;
  static constexpr bool kIsSideBySide = kWeightsAre == Weights::kSideBySide;
  static constexpr bool kQuantises = kIsInt8 && !std::is_same_v<A, int8_t>;
  static constexpr uint32_t kExtras = sizeof...(Extras);
  static constexpr uint32_t kWeights = (1 + ... + (Extras::kRole == Role::kWeight));
  static constexpr uint32_t kOutputs = (1 + ... + (Extras::kRole == Role::kOutput));
  // Those that one tile of the output needs.
  static constexpr uint32_t kProducts = kIsMerged ? 2 : kIsSideBySide ? 1 : kWeights;
  // A kernel that quantises moves `a` to a spare extra, and makes the tokens' scales another.
  static constexpr uint32_t kUnquantised = kExtras;
  static constexpr uint32_t kTokens =
      kQuantises ? kExtras + 1 : PlacesOf<Extras...>(Role::kTokenScale) & 0xFF;
  static_assert(kExtras + 2 * kQuantises <= kNowhere && kWeights <= kMostWeights);

  using Given = A;
  using Element = std::conditional_t<kIsInt8, int8_t, A>;
  using Product = Rounded;
  using Output = Out;

  // `M` is Matmul, const or not. The halves of a merged `b` are weights 0 and 1 here.
  template <class M>
  CATLASS_HOST_DEVICE static auto& B(M& matmul, uint32_t weight) {
    return weight == 0 || kIsMerged ? matmul.b : Nth<Role::kWeight>(matmul, weight);
  }

  template <class M>
  CATLASS_HOST_DEVICE static auto& Bias(M& matmul, uint32_t weight) {
    return weight == 0 || kIsMerged ? matmul.bias : Nth<Role::kBias>(matmul, weight);
  }

  template <class M>
  CATLASS_HOST_DEVICE static auto& Scale(M& matmul, uint32_t weight) {
    return Nth<Role::kScale>(matmul, kIsMerged ? 0 : weight);
  }

  // Of those three.
  CATLASS_HOST_DEVICE static int64_t FirstColumn(const Matmul& matmul, uint32_t weight) {
    return kIsMerged ? weight * matmul.out.columns : 0;
  }

  template <class M>
  CATLASS_HOST_DEVICE static auto& NthOutput(M& matmul, uint32_t index) {
    return index == 0 ? matmul.out : Nth<Role::kOutput>(matmul, index);
  }

  // Of those extras that name one.
  static bool HasDTypes(const Matmul& matmul) {
    constexpr DType kDTypes[kMaxExtras] = {Extras::kDType...};
    for (uint32_t i = 0; i < kMaxExtras; ++i) {
      const bool is_any = i < kExtras && kDTypes[i] == DType::kAbsent;
      if (!is_any && matmul.extras[i].dtype != kDTypes[i]) return false;
    }
    return matmul.a.dtype == kDTypeOf<A> && matmul.b.dtype == kDTypeOf<Element> &&
           matmul.out.dtype == kDTypeOf<Out>;
  }

 private:
  template <Role kRole, class M>
  CATLASS_HOST_DEVICE static auto& Nth(M& matmul, uint32_t index) {
    constexpr uint32_t kPlaces = PlacesOf<Extras...>(kRole);
    return matmul.extras[kPlaces >> 8 * index & 0xFF];
  }
};

}  // namespace npu_inductor::fusion
