// Mmad. Its operands are widened into the host's scratch memory and multiplied in vector registers.
#include "elements.h"
#include "machine.h"

namespace AscendSim {
namespace {

// A tile of L0C that stays in the host's registers: kTileRows rows of kTileFractals fractals.
#if defined(__AVX512F__)
constexpr uint64_t kVectorBytes = 64, kTileRows = 8, kTileFractals = 2;
#elif defined(__AVX__)
constexpr uint64_t kVectorBytes = 32, kTileRows = 4, kTileFractals = 1;
#elif defined(__aarch64__)
constexpr uint64_t kVectorBytes = 16, kTileRows = 4, kTileFractals = 1;
#else
constexpr uint64_t kVectorBytes = 16, kTileRows = 2, kTileFractals = 1;
#endif

// Below this many fractals of L0C, one Mmad can read a sum before the last has written it.
constexpr uint64_t kFractalsKeptInOrder = 10;

struct Product {
  uint64_t m, n, k;
  uint64_t c0;  // Elements along k in a fractal.
  uint64_t m_fractals, n_fractals, k_fractals;
  uint64_t a_row_stride, a_k_stride;  // In bytes, between fractals of A.
  bool gemv;                          // A is one plain row.
  bool accumulates;
  View a, b, c, bias;
};

// Rounds to ten bits of mantissa.
struct Hf32 {
  uint32_t tie_to_even;
  float operator()(float value) const {
    const uint32_t bits = BitsOf(value);
    const uint32_t rounded = (bits + 0xfff + (bits >> 13 & tie_to_even)) & ~0x1fffu;
    return FloatOf(Pick((bits & 0x7fffffffu) > 255u << 23, bits, rounded));
  }
};

template <class In, class Sum, class Round>
void Widen(Sum* __restrict to, const uint8_t* __restrict from, uint64_t count, Round round) {
  for (uint64_t i = 0; i < count; ++i) to[i] = round(Sum(LoadAs<In>(from + i * sizeof(In))));
}

// `a` is [k / kC0][16][kC0] from the tile's first row, and `b` is [fractal][k][16].
template <uint64_t kRows, uint64_t kFractals, uint64_t kC0, class Sum>
void MultiplyTile(uint8_t* c, uint64_t c_stride, const Sum* a, const Sum* b, uint64_t b_stride,
                  uint64_t k) {
  typedef Sum Vector __attribute__((vector_size(kVectorBytes), may_alias));
  constexpr uint64_t kParts = kL0CRowBytes / kVectorBytes, kVectors = kFractals * kParts;
  auto in_c = [&](uint64_t row, uint64_t v) -> Vector& {
    return reinterpret_cast<Vector*>(c + v / kParts * c_stride + row * kL0CRowBytes)[v % kParts];
  };
  Vector sums[kRows][kVectors];
#pragma GCC unroll 16
  for (uint64_t i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = in_c(i / kVectors, i % kVectors);
  for (uint64_t first = 0; first < k; first += kC0, a += kFractalRows * kC0) {
    const uint64_t count = std::min(kC0, k - first);
#pragma GCC unroll 1
    for (uint64_t step = 0; step < count; ++step, b += 16) {
#pragma GCC unroll 16
      for (uint64_t i = 0; i < kRows * kVectors; ++i) {
        const uint64_t row = i / kVectors, v = i % kVectors;
        sums[row][v] += a[row * kC0 + step] *
                        reinterpret_cast<const Vector*>(b + v / kParts * b_stride)[v % kParts];
      }
    }
  }
#pragma GCC unroll 16
  for (uint64_t i = 0; i < kRows * kVectors; ++i)
    in_c(i / kVectors, i % kVectors) = sums[i / kVectors][i % kVectors];
}

// Turns a fractal of B, whose 16 rows run along k, into kC0 rows of 16 along n.
template <class In, class Sum, class Round>
void WidenB(Sum* __restrict to, const uint8_t* __restrict from, Round round) {
  constexpr uint64_t kC0 = kBlockBytes / sizeof(In), kCount = kFractalRows * kC0;
  using Bits = std::conditional_t<sizeof(In) == 1, uint8_t,
                                  std::conditional_t<sizeof(In) == 2, uint16_t, uint32_t>>;
  alignas(64) Bits fractal[kCount];
  std::memcpy(fractal, from, kFractalBytes);
  Transpose<kFractalRows, kC0>(fractal);
  Widen<In>(to, reinterpret_cast<const uint8_t*>(fractal), kCount, round);
}

template <class In, class Sum, class Round>
void MultiplyData(const Product& p, uint8_t* scratch, Round round) {
  constexpr uint64_t kC0 = kBlockBytes / sizeof(In), kCount = kFractalRows * kC0;
  const uint64_t panel = p.k_fractals * kCount, c_stride = p.m_fractals * kL0CFractalBytes;
  Sum* const b = reinterpret_cast<Sum*>(scratch);
  Sum* const a = b + kTileFractals * panel;
  for (uint64_t i = 0; i < p.m_fractals; ++i) {
    for (uint64_t k = 0; k < p.k_fractals; ++k) {
      Sum* const to = a + i * panel + k * kCount;
      if (p.gemv) {
        std::fill_n(to, kCount, 0);
        Widen<In>(to, p.a.data + k * kBlockBytes, kC0, round);
      } else {
        Widen<In>(to, p.a.data + i * p.a_row_stride + k * p.a_k_stride, kCount, round);
      }
    }
  }
  for (uint64_t first = 0; first < p.n_fractals; first += kTileFractals) {
    const uint64_t fractals = std::min(kTileFractals, p.n_fractals - first);
    uint8_t* const c = p.c.data + first * c_stride;
    for (uint64_t j = 0; j < fractals; ++j) {
      for (uint64_t k = 0; k < p.k_fractals; ++k) {
        WidenB<In>(b + j * panel + k * kCount,
                   p.b.data + (k * p.n_fractals + first + j) * kFractalBytes, round);
      }
      if (!p.accumulates && !p.bias.data) std::memset(c + j * c_stride, 0, c_stride);
      for (uint64_t row = 0; p.bias.data && row < p.m_fractals * kFractalRows; ++row) {
        std::memcpy(c + j * c_stride + row * kL0CRowBytes, p.bias.data + (first + j) * kL0CRowBytes,
                    kL0CRowBytes);
      }
    }
    for (uint64_t row = 0; row < p.m; row += kTileRows) {
      const Sum* const rows = a + row / kFractalRows * panel + row % kFractalRows * kC0;
      auto* const multiply = fractals == kTileFractals
                                 ? MultiplyTile<kTileRows, kTileFractals, kC0, Sum>
                                 : MultiplyTile<kTileRows, 1, kC0, Sum>;
      multiply(c + row * kL0CRowBytes, c_stride, rows, b, panel, p.k);
    }
  }
}

// Whether each of 16 rows of a strip of fractals is known in its first `bytes` bytes.
void FindKnownRows(uint8_t* known, const uint8_t* shadow, uint64_t stride, uint64_t bytes) {
  alignas(64) uint8_t all[kFractalBytes];
  std::memset(all, kKnown, sizeof all);
  for (uint64_t k = 0; k < bytes / kBlockBytes; ++k) {
    for (uint64_t i = 0; i < kFractalBytes; ++i) all[i] &= shadow[k * stride + i];
  }
  const uint8_t* const last = shadow + bytes / kBlockBytes * stride;
  for (uint64_t row = 0; row < kFractalRows; ++row) {
    uint64_t word = ~uint64_t{0};
    for (uint64_t i = 0; i < kBlockBytes; i += 8)
      word &= LoadAs<uint64_t>(all + row * kBlockBytes + i);
    known[row] = word == ~uint64_t{0} ? kKnown : kUnknown;
    for (uint64_t i = 0; i < bytes % kBlockBytes; ++i) known[row] &= last[row * kBlockBytes + i];
  }
}

// A sum is known if its row of A, its column of B and what it started from are.
void MultiplyShadows(const Product& p, uint8_t* scratch) {
  const uint64_t bytes = p.k * kBlockBytes / p.c0, row_count = p.m_fractals * kFractalRows;
  uint8_t *const rows = scratch, *const columns = scratch + row_count;
  for (uint64_t i = 0; !p.gemv && i < p.m_fractals; ++i) {
    FindKnownRows(rows + i * kFractalRows, p.a.shadow + i * p.a_row_stride, p.a_k_stride, bytes);
  }
  if (p.gemv) rows[0] = std::memchr(p.a.shadow, kUnknown, bytes) ? kUnknown : kKnown;
  std::fill(rows + p.m, rows + row_count, kUnknown);
  const bool rows_known = !std::memchr(rows, kUnknown, row_count);
  for (uint64_t j = 0; j < p.n_fractals; ++j) {
    FindKnownRows(columns, p.b.shadow + j * kFractalBytes, p.n_fractals * kFractalBytes, bytes);
    alignas(64) uint8_t mask[kL0CRowBytes];
    for (uint64_t i = 0; i < kL0CRowBytes; ++i) {
      mask[i] = j * 16 + i / 4 < p.n ? columns[i / 4] : kUnknown;
      if (p.bias.shadow) mask[i] &= p.bias.shadow[j * kL0CRowBytes + i];
    }
    if (p.accumulates && rows_known && !std::memchr(mask, kUnknown, sizeof mask)) continue;
    const uint8_t fresh = p.accumulates ? kUnknown : kKnown;
    for (uint64_t row = 0; row < row_count; ++row) {
      uint8_t* __restrict const sums = p.c.shadow + (j * row_count + row) * kL0CRowBytes;
      const uint8_t known = rows[row];
      for (uint64_t i = 0; i < kL0CRowBytes; ++i) sums[i] = (sums[i] | fresh) & mask[i] & known;
    }
  }
}

void MultiplyAs(const Core& core, Type type, const Product& product) {
  uint8_t* const scratch = core.block.storage->scratch;
  auto exact = [](auto value) { return value; };
  if (type == Type::kI8) {
    MultiplyData<int8_t, int32_t>(product, scratch, exact);
  } else if (type == Type::kF16) {
    MultiplyData<half, float>(product, scratch, exact);
  } else if (type == Type::kBf16) {
    MultiplyData<bfloat16_t, float>(product, scratch, exact);
  } else if (core.registers.hf32) {
    MultiplyData<float, float>(product, scratch, Hf32{!core.registers.hf32_ties_to_zero});
  } else {
    MultiplyData<float, float>(product, scratch, exact);
  }
  if (core.checks) MultiplyShadows(product, scratch);
}

}  // namespace

void Multiply(Ref c, Ref a, Ref b, const Ref* given_bias, const AscendC::MmadParams& params) {
  Issue(ASCEND_SIM_CALLER, "Mmad", [&](Core& core) {
    core.Start(PIPE_M, (params.m / 16) * (params.n / 16) >= int64_t{kFractalsKeptInOrder});
    RequireMemory("the result", c, Memory::kL0C);
    RequireMemory("the left operand", a, Memory::kL0A);
    RequireMemory("the right operand", b, Memory::kL0B);
    const Type sum = a.type == Type::kI8 ? Type::kI32 : Type::kF32;
    if (!IsOneOf(a.type, {Type::kF16, Type::kBf16, Type::kF32, Type::kI8}) || b.type != a.type ||
        c.type != sum || (given_bias && given_bias->type != sum)) {
      Fail("unsupported", "the simulator has no product of %s and %s into %s", NameOf(a.type),
           NameOf(b.type), NameOf(c.type));
    }
    RequireRange("m", params.m, 0, 4095);
    RequireRange("n", params.n, 0, 4095);
    RequireRange("k", params.k, 0, 4095);
    if (params.m == 0 || params.n == 0 || params.k == 0) return;
    RequireMultiple("the result's address", c.address, kL0CFractalBytes);
    if (params.isBias) Fail("unsupported", "the simulator has no isBias; use cmatrixInitVal");
    const Ref table_start{0, UINT32_MAX, Memory::kBiasTable, sum};
    if (params.cmatrixSource && !given_bias) given_bias = &table_start;

    Product p{uint64_t(params.m), uint64_t(params.n), uint64_t(params.k),
              kBlockBytes / SizeOf(a.type)};
    p.m_fractals = CeilDiv(p.m, 16), p.n_fractals = CeilDiv(p.n, 16);
    p.k_fractals = CeilDiv(p.k * SizeOf(a.type), kBlockBytes);
    p.gemv = p.m == 1 && !params.disableGemv;
    // With cmatrixInitVal the sums start from zero, bias or no bias.
    const Ref* const bias = params.cmatrixInitVal ? nullptr : given_bias;
    p.accumulates = !params.cmatrixInitVal && !bias;
    if (core.atlas_a2) {
      const bool padded = a.type == Type::kF32 && params.kDirectionAlign;
      p.a_row_stride = RoundUp(p.k_fractals, padded ? 2 : 1) * kFractalBytes,
      p.a_k_stride = kFractalBytes;
    } else {
      p.a_row_stride = kFractalBytes, p.a_k_stride = p.m_fractals * kFractalBytes;
    }

    const uint64_t first_unit = c.address / kL0CFractalBytes,
                   fractals = p.m_fractals * p.n_fractals;
    core.TakeUnits(first_unit, {fractals}, params.unitFlag);
    const Shape rows{kFractalBytes, {p.k_fractals, p.a_k_stride}, {p.m_fractals, p.a_row_stride}};
    const bool dense = !core.atlas_a2 || p.a_row_stride == p.k_fractals * kFractalBytes;
    p.a = core.Read(a, p.gemv  ? Shape{p.k_fractals * kBlockBytes}
                       : dense ? Shape{rows.Total()}
                               : rows);
    p.b = core.Read(b, {p.k_fractals * p.n_fractals * kFractalBytes});
    p.c = core.Write(c, {fractals * kL0CFractalBytes});
    if (bias) {
      RequireMemory("the bias", *bias, Memory::kBiasTable);
      p.bias = core.Read(*bias, {p.n_fractals * kL0CRowBytes});
    }
    const float passes = a.type != Type::kF32 || core.registers.hf32 ? 1 : core.rates.fp32_passes;
    core.Charge(core.rates.mmad_setup + core.rates.mmad_fractal * passes * fractals * p.k_fractals,
                core.rates.mmad_latency);
    core.ReleaseUnits(first_unit, {fractals}, params.unitFlag);
    if (core.computes) MultiplyAs(core, a.type, p);
  });
}

}  // namespace AscendSim
