// The operations that CATLASS lacks, in the form that its VisitorCompute calls. `to` may be `x`.
//
// Reciprocal is only an estimate on Atlas A2, so all of these divide.
#pragma once

#include "kernels/steps/chunk.h"

namespace npu_inductor::gemm {

// What an operation may overwrite.
struct Scratch {
  Local<float> first;
  Local<float> second;
  Local<float> third;

  CATLASS_DEVICE static Scratch Of(const Chunk& chunk) {
    return {chunk.Area(0), chunk.Area(1), chunk.Area(2)};
  }

  // first = x * x.
  CATLASS_DEVICE void Square(const Local<float>& x, uint32_t count) const {
    AscendC::Mul(first, x, x, count);
    InOrder();
  }

  // second = the polynomial in `first` with these coefficients, highest first.
  template <uint32_t kTerms>
  CATLASS_DEVICE void Polynomial(const float (&terms)[kTerms], uint32_t count) const {
    AscendC::Muls(second, first, terms[0], count);
    InOrder();
    AscendC::Adds(second, second, terms[1], count);
    InOrder();
    for (uint32_t i = 2; i < kTerms; ++i) {
      AscendC::Mul(second, second, first, count);
      InOrder();
      AscendC::Adds(second, second, terms[i], count);
      InOrder();
    }
  }

  // to = x / (1 + exp(second)). Where exp overflows, that is the 0 that it should be.
  CATLASS_DEVICE void Logistic(const Local<float>& to, const Local<float>& x,
                               uint32_t count) const {
    AscendC::Exp(second, second, count);
    InOrder();
    AscendC::Adds(second, second, 1.0f, count);
    InOrder();
    AscendC::Div(to, x, second, count);
  }
};

CATLASS_DEVICE void Clamp(const Local<float>& to, const Local<float>& x, float most,
                          uint32_t count) {
  AscendC::Mins(to, x, most, count);
  InOrder();
  AscendC::Maxs(to, to, -most, count);
}

template <class T>
struct Fill {
  T value;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count) const {
    AscendC::Duplicate(to, value, count);
  }
};

template <class T>
struct Abs {
  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    AscendC::Abs(to, x, count);
  }
};

template <class T>
struct Neg {
  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    AscendC::Muls(to, x, T{-1}, count);
  }
};

struct Selecting {};

// 1 where it holds, else 0. Compare takes whole repeats, for which every area has room.
template <AscendC::CMPMODE kMode>
struct Comparison {
  template <class T>
  struct Of : Selecting {
    Scratch scratch;

    CATLASS_DEVICE explicit Of(const Scratch& scratch) : scratch(scratch) {}
    CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x,
                                   const Local<T>& y) const {
      const auto bits = scratch.first.template ReinterpretCast<uint8_t>();
      AscendC::Compare(bits, x, y, kMode, RoundUp<kLanes>(count));
      AscendC::Duplicate(scratch.second, T{1}, count);
      InOrder();
      AscendC::Select(to, bits, scratch.second, T{0}, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE,
                      count);
    }
  };
};

template <class T>
struct Where : Selecting {
  Scratch scratch;

  CATLASS_DEVICE explicit Where(const Scratch& scratch) : scratch(scratch) {}
  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& condition,
                                 const Local<T>& x, const Local<T>& y) const {
    const auto bits = scratch.first.template ReinterpretCast<uint8_t>();
    AscendC::CompareScalar(bits, condition, T{0}, AscendC::CMPMODE::NE, RoundUp<kLanes>(count));
    InOrder();
    AscendC::Select(to, bits, x, y, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
  }
};

template <class T>
struct Sigmoid {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    AscendC::Duplicate(scratch.first, T{1}, count);
    AscendC::Muls(scratch.second, x, T{-1}, count);
    InOrder();
    scratch.Logistic(to, scratch.first, count);
  }
};

// CATLASS's calls a library function that takes no destination equal to its source.
template <class T>
struct Silu {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    AscendC::Muls(scratch.second, x, T{-1}, count);
    InOrder();
    scratch.Logistic(to, x, count);
  }
};

// relu(x) - |x| * Q(|x|), where Q is the tail of the normal distribution. With m = -0.667 * |x|,
// ln Q is very nearly a parabola in m plus a multiple of exp(m). The constants are a minimax fit of
// the result, which is good to 1e-6. A polynomial that good takes half as long again.
template <class T>
struct Gelu {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    const Local<T> m = scratch.first, tail = scratch.second, bend = scratch.third;
    AscendC::Mins(m, x, 10.0f, count);  // Else +inf would be multiplied by 0.
    InOrder();
    AscendC::Abs(m, m, count);
    AscendC::Relu(to, x, count);
    InOrder();
    AscendC::Muls(m, m, -0.667f, count);
    InOrder();
    AscendC::Exp(bend, m, count);
    AscendC::Adds(tail, m, -0.196583569f, count);
    InOrder();
    AscendC::Mul(tail, tail, tail, count);
    InOrder();
    AscendC::Muls(tail, tail, -1.09645808f, count);
    InOrder();
    AscendC::Axpy(tail, bend, 0.765358031f, count);
    InOrder();
    AscendC::Exp(tail, tail, count);
    InOrder();
    AscendC::Mul(tail, tail, m, count);
    InOrder();
    AscendC::Axpy(to, tail, 0.363795608f, count);
  }
};

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u)), and u is sqrt(2 / pi) * (x + 0.044715 * x^3).
constexpr float kGeluLinear = 1.59576912f;
constexpr float kGeluCubic = 7.13548163e-2f;

template <class T>
struct GeluTanh {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    const float terms[] = {-kGeluCubic, -kGeluLinear};
    scratch.Square(x, count);
    scratch.Polynomial(terms, count);
    AscendC::Mul(scratch.second, scratch.second, x, count);
    InOrder();
    scratch.Logistic(to, x, count);
  }
};

// to = dy * s * (1 + u * (1 - s)), which is dy times the slope of x * s where s is the sigmoid of
// something whose slope is u / x. `second` has minus that something.
CATLASS_DEVICE void ThroughLogistic(const Scratch& scratch, const Local<float>& to,
                                    const Local<float>& dy, const Local<float>& u, uint32_t count) {
  const Local<float> s = scratch.second, slope = scratch.third;
  AscendC::Duplicate(slope, 1.0f, count);
  scratch.Logistic(s, slope, count);
  InOrder();
  AscendC::Sub(slope, slope, s, count);
  InOrder();
  AscendC::Mul(slope, slope, u, count);
  InOrder();
  AscendC::Adds(slope, slope, 1.0f, count);
  InOrder();
  AscendC::Mul(slope, slope, s, count);
  InOrder();
  AscendC::Mul(to, dy, slope, count);
}

template <class T>
struct SiluBackward {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& dy,
                                 const Local<T>& x) const {
    AscendC::Muls(scratch.second, x, T{-1}, count);
    InOrder();
    ThroughLogistic(scratch, to, dy, x, count);
  }
};

template <class T>
struct GeluTanhBackward {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& dy,
                                 const Local<T>& x) const {
    const Local<T> u = scratch.first;
    scratch.Square(x, count);
    AscendC::Mins(u, u, 1e4f, count);  // Else a cube that overflows would be multiplied by 0.
    InOrder();
    const float terms[] = {-kGeluCubic, -kGeluLinear};
    scratch.Polynomial(terms, count);
    AscendC::Mul(scratch.second, scratch.second, x, count);
    AscendC::Muls(u, u, 3 * kGeluCubic, count);
    InOrder();
    AscendC::Adds(u, u, kGeluLinear, count);
    InOrder();
    AscendC::Mul(u, u, x, count);
    ThroughLogistic(scratch, to, dy, u, count);
  }
};

// The slope is 1/2 + sign(x) * (1/2 - Q(|x|) + |x| * p(x)), where p is the normal density. Its tail
// Q is p times a polynomial in 1 / (1 + c * |x|), to within 7.5e-8: Abramowitz and Stegun, 26.2.17.
template <class T>
struct GeluBackward {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& dy,
                                 const Local<T>& x) const {
    const float terms[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    const Local<T> t = scratch.first, slope = scratch.second, size = scratch.third;
    AscendC::Abs(size, x, count);
    AscendC::Duplicate(t, 1 / 0.2316419f, count);
    InOrder();
    AscendC::Add(slope, size, t, count);
    InOrder();
    AscendC::Div(t, t, slope, count);
    InOrder();
    scratch.Polynomial(terms, count);
    AscendC::Mul(slope, slope, t, count);
    InOrder();
    AscendC::Sub(slope, size, slope, count);
    scratch.Square(x, count);
    AscendC::Muls(t, t, -0.5f, count);
    AscendC::Muls(size, x, 1e30f, count);
    InOrder();
    AscendC::Exp(t, t, count);
    Clamp(size, size, 1.0f, count);  // The sign, or less where it multiplies next to nothing.
    AscendC::Mul(slope, slope, t, count);
    InOrder();
    AscendC::Muls(slope, slope, 0.398942280f, count);
    InOrder();
    AscendC::Adds(slope, slope, 0.5f, count);
    InOrder();
    AscendC::Mul(slope, slope, size, count);
    InOrder();
    AscendC::Adds(slope, slope, 0.5f, count);
    InOrder();
    AscendC::Mul(to, dy, slope, count);
  }
};

// x * P(x * x) / Q(x * x), fitted for relative error on [0, 9], beyond which tanh rounds to 1.
// A formula in exp would cancel near 0.
template <class T>
struct Tanh {
  Scratch scratch;

  CATLASS_DEVICE void operator()(Local<T>& to, uint32_t count, const Local<T>& x) const {
    const float p[] = {1.34198244e-8f, 2.0661264e-5f, 3.49899614e-3f, 0.133839801f, 1.0f};
    const float q[] = {7.80473044e-7f, 3.29103845e-4f, 2.58902069e-2f, 0.46717301f, 1.0f};
    Clamp(to, x, 9.0f, count);
    InOrder();
    scratch.Square(to, count);
    scratch.Polynomial(p, count);
    AscendC::Mul(to, to, scratch.second, count);
    InOrder();
    scratch.Polynomial(q, count);
    AscendC::Div(to, to, scratch.second, count);
    InOrder();
    Clamp(to, to, 1.0f, count);
  }
};

}  // namespace npu_inductor::gemm
