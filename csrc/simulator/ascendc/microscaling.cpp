// LoadData's scales, and MmadMx.
#include <array>
#include <cmath>

#include "ascend_sim/mx_api.h"
#include "elements.h"
#include "machine.h"

namespace AscendSim {
namespace microscaling {
namespace {

// A fractal of scales has two for each of 16 lines, and so covers 64 along k.
constexpr uint64_t kScaleFractalBytes = 32, kScaleFractalDepth = 64, kAddressRatio = 16;
constexpr uint64_t kAlignment = 1024, kFractalsInOrder = 10;

// L0A_MX and L0B_MX are kept in the host memory that follows L0A and L0B.
View TouchScales(Core& core, Ref l0, const Shape& shape, Access::Mode mode) {
  const uint64_t capacity = core.run.capacity[static_cast<int>(l0.memory)];
  const uint64_t address = l0.address / kAddressRatio;
  if (address + shape.Extent() > capacity / kAddressRatio) {
    Fail("bounds", "its scales end at byte %lu of %s_MX, which has %lu", address + shape.Extent(),
         NameOf(l0.memory), capacity / kAddressRatio);
  }
  l0.address = capacity + address;
  Buffer& buffer = core.block.storage->BufferOf(l0.memory, 0);
  if (core.checks) core.CheckLocal(buffer, l0, shape, mode);
  return {buffer.data + l0.address, core.checks ? buffer.shadow + l0.address : nullptr};
}

float Decoded(uint8_t bits, Fp8 format) {
  const int places = format == Fp8::kE4M3 ? 3 : 2, bias = format == Fp8::kE4M3 ? 7 : 15;
  const int magnitude = bits & 0x7f, exponent = magnitude >> places;
  const int digits = (magnitude & ((1 << places) - 1)) | (exponent > 0) << places;
  float value = std::ldexp(float(digits), std::max(exponent, 1) - bias - places);
  if (format == Fp8::kE4M3 ? magnitude == 0x7f : magnitude > 0x7c) value = NAN;
  if (format == Fp8::kE5M2 && magnitude == 0x7c) value = INFINITY;
  return bits & 0x80 ? -value : value;
}

const float* ValuesOf(Fp8 format) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 2> all;
    for (int i = 0; i < 512; ++i) all[i / 256][i % 256] = Decoded(i % 256, Fp8(i / 256));
    return all;
  }();
  return tables[static_cast<int>(format)].data();
}

// The rows of A, or the columns of B: L0A and L0B lay them out alike.
struct Lines {
  Lines(Core& core, Ref l0, uint64_t count, uint64_t k) : fractals(CeilDiv(count, 16)), k(k) {
    RequireMultiple("the address of an fp8 matrix", l0.address, kAlignment);
    elements = core.Read(l0, {fractals * kFractalRows * k});
    scales = TouchScales(core, l0, {fractals * k / kScaleFractalDepth * kScaleFractalBytes},
                         Access::kRead);
  }

  uint64_t BlockAt(uint64_t line, uint64_t block) const {
    return (block * fractals * kFractalRows + line) * kBlockBytes;
  }

  uint64_t ScaleAt(uint64_t line, uint64_t block) const {
    return (line / 16 * (k / kScaleFractalDepth) + block / 2) * kScaleFractalBytes + line % 16 * 2 +
           block % 2;
  }

  void Widen(float* to, uint64_t step, uint64_t line, Fp8 format) const {
    const float* const values = ValuesOf(format);
    for (uint64_t block = 0; block < k / kBlockBytes; ++block) {
      const uint8_t power = scales.data[ScaleAt(line, block)];
      const float scale = power == 255 ? NAN : power == 0 ? 0x1p-127f : FloatOf(power << 23);
      const uint8_t* const from = elements.data + BlockAt(line, block);
      for (uint64_t i = 0; i < kBlockBytes; ++i, to += step) *to = values[from[i]] * scale;
    }
  }

  bool IsKnown(uint64_t line) const {
    for (uint64_t block = 0; block < k / kBlockBytes; ++block) {
      if (scales.shadow[ScaleAt(line, block)] == kUnknown ||
          std::memchr(elements.shadow + BlockAt(line, block), kUnknown, kBlockBytes)) {
        return false;
      }
    }
    return true;
  }

  uint64_t fractals, k;
  View elements, scales;
};

struct Sums {
  View c, bias;
  uint64_t m, n;
  bool accumulates;
};

void MultiplyValues(const Sums& sums, const Lines& a, Fp8 a_format, const Lines& b, Fp8 b_format,
                    uint8_t* scratch) {
  typedef float Row __attribute__((vector_size(kL0CRowBytes), may_alias, aligned(4)));
  const uint64_t k = a.k, rows = a.fractals * kFractalRows;
  float *const columns = reinterpret_cast<float*>(scratch), *const left = columns + 16 * k;
  for (uint64_t row = 0; row < sums.m; ++row) a.Widen(left + row * k, 1, row, a_format);
  for (uint64_t j = 0; j < b.fractals; ++j) {
    for (uint64_t i = 0; i < 16; ++i) b.Widen(columns + i, 16, 16 * j + i, b_format);
    for (uint64_t row = 0; row < sums.m; ++row) {
      Row* const kept = reinterpret_cast<Row*>(sums.c.data) + j * rows + row;
      Row sum = {};
      if (sums.accumulates) sum = *kept;
      if (sums.bias.data) sum = reinterpret_cast<const Row*>(sums.bias.data)[j];
      for (uint64_t i = 0; i < k; ++i)
        sum += left[row * k + i] * reinterpret_cast<Row*>(columns)[i];
      *kept = sum;
    }
  }
}

// A sum is known if its row, its column, their scales and what it started from are.
void MultiplyShadows(const Sums& sums, const Lines& a, const Lines& b, uint8_t* scratch) {
  const uint64_t rows = a.fractals * kFractalRows;
  for (uint64_t row = 0; row < rows; ++row) scratch[row] = row < sums.m && a.IsKnown(row);
  for (uint64_t column = 0; column < b.fractals * 16; ++column) {
    const bool known = column < sums.n && b.IsKnown(column) &&
                       !(sums.bias.shadow && sums.bias.shadow[column * 4] == kUnknown);
    for (uint64_t row = 0; row < rows; ++row) {
      uint8_t* const sum =
          sums.c.shadow + (column / 16 * rows + row) * kL0CRowBytes + column % 16 * 4;
      const bool started = !sums.accumulates || *sum == kKnown;
      std::memset(sum, known && scratch[row] && started ? kKnown : kUnknown, 4);
    }
  }
}

}  // namespace
}  // namespace microscaling

void LoadScales(Ref l0, Ref scales, const AscendC::LoadData2DMxParams& p) {
  Issue(ASCEND_SIM_CALLER, "LoadData", [&](Core& core) {
    using microscaling::kScaleFractalBytes;
    core.Start(PIPE_MTE1);
    RequireMemory("the scales", scales, Memory::kL1);
    RequireRange("xStep", p.xStep, 0, 255);
    RequireRange("yStep", p.yStep, 0, 255);
    RequireRange("xStartPosition", p.xStartPosition, 0, 65535);
    RequireRange("yStartPosition", p.yStartPosition, 0, 65535);
    RequireRange("the scales' srcStride", p.srcStride, 0, 65535);
    RequireRange("the scales' dstStride", p.dstStride, 0, 65535);
    if (p.xStep == 0 || p.yStep == 0) return;
    scales.address += (p.xStartPosition * p.srcStride + p.yStartPosition) * kScaleFractalBytes;
    const uint64_t bytes = p.yStep * kScaleFractalBytes, count = p.xStep;
    const Shape from{bytes, {count, p.srcStride * kScaleFractalBytes}};
    const Shape to{bytes, {count, p.dstStride * kScaleFractalBytes}};
    const View source = core.Read(scales, from);
    const View target = microscaling::TouchScales(core, l0, to, Access::kWrite);
    core.Charge(
        (l0.memory == Memory::kL0A ? core.rates.to_l0a : core.rates.to_l0b).Cycles(to.Total()));
    for (uint64_t x = 0; core.computes && x < count; ++x) {
      const uint64_t at = x * to.inner.stride, from_at = x * from.inner.stride;
      std::memcpy(target.data + at, source.data + from_at, bytes);
      if (core.checks) std::memcpy(target.shadow + at, source.shadow + from_at, bytes);
    }
  });
}

void MultiplyScaled(Ref c, Ref a, Fp8 a_format, Ref b, Fp8 b_format, const Ref* given_bias,
                    const AscendC::MmadParams& p) {
  Issue(ASCEND_SIM_CALLER, "MmadMx", [&](Core& core) {
    core.Start(PIPE_M, (p.m / 16) * (p.n / 16) >= int64_t{microscaling::kFractalsInOrder});
    if (core.atlas_a2) Fail("unsupported", "MmadMx is for Ascend 950");
    RequireMemory("the result", c, Memory::kL0C);
    RequireMemory("the left operand", a, Memory::kL0A);
    RequireMemory("the right operand", b, Memory::kL0B);
    if (c.type != Type::kF32 || (given_bias && given_bias->type != Type::kF32))
      Fail("limit", "the result and the bias must be float");
    RequireRange("m", p.m, 0, 4095);
    RequireRange("n", p.n, 0, 4095);
    RequireRange("k", p.k, 0, 4095);
    if (p.m == 0 || p.n == 0 || p.k == 0) return;
    RequireMultiple("k", p.k, microscaling::kScaleFractalDepth);
    RequireMultiple("the result's address", c.address, kL0CFractalBytes);
    if (p.m == 1 && !p.disableGemv) Fail("unsupported", "the simulator has no GEMV with scales");
    if (p.cmatrixSource && !p.cmatrixInitVal && !given_bias)
      Fail("unsupported", "the simulator takes a bias only as MmadMx's operand");

    const Ref* const bias = p.cmatrixInitVal ? nullptr : given_bias;
    const uint64_t first_unit = c.address / kL0CFractalBytes;
    const uint64_t fractals = CeilDiv(p.m, 16) * CeilDiv(p.n, 16);
    core.TakeUnits(first_unit, {fractals}, p.unitFlag);
    const microscaling::Lines rows(core, a, p.m, p.k), columns(core, b, p.n, p.k);
    microscaling::Sums sums{core.Write(c, {fractals * kL0CFractalBytes}),
                            {},
                            uint64_t(p.m),
                            uint64_t(p.n),
                            !p.cmatrixInitVal && !bias};
    if (bias) {
      RequireMemory("the bias", *bias, Memory::kBiasTable);
      sums.bias = core.Read(*bias, {columns.fractals * kL0CRowBytes});
    }
    core.Charge(core.rates.mmad_setup + core.rates.mmad_fractal * fractals * (p.k / kBlockBytes),
                core.rates.mmad_latency);
    core.ReleaseUnits(first_unit, {fractals}, p.unitFlag);
    uint8_t* const scratch = core.block.storage->scratch;
    if (core.computes)
      microscaling::MultiplyValues(sums, rows, a_format, columns, b_format, scratch);
    if (core.checks) microscaling::MultiplyShadows(sums, rows, columns, scratch);
  });
}

}  // namespace AscendSim
