// LoadData in its several forms. Each moves a grid of fractals from L1 to L0A or L0B.
#include "elements.h"
#include "machine.h"

namespace AscendSim {
namespace {

constexpr int64_t kMostStep = 255, kMostStride = 65535;

// Strides between the cells of a grid, in bytes. A transposed cell is a square, which for 8-bit and
// 32-bit types is two fractals: one above the other, and side by side.
struct Grid {
  uint64_t inner, outer = 0, pair = kFractalBytes;
};

struct Load {
  uint64_t inner_count, outer_count;
  Grid to, from;
  bool transposes;
};

void TransposeCell(uint8_t* to, uint64_t to_pair, const uint8_t* from, uint64_t from_pair,
                   uint64_t size) {
  if (size == 2) {
    alignas(64) uint16_t square[16 * 16];
    std::memcpy(square, from, kFractalBytes);
    Transpose<16, 16>(square);
    std::memcpy(to, square, kFractalBytes);
  } else if (size == 1) {
    alignas(64) uint8_t square[32 * 32];
    for (int part : {0, 1})
      std::memcpy(square + part * kFractalBytes, from + part * from_pair, kFractalBytes);
    Transpose<32, 32>(square);
    for (int part : {0, 1})
      std::memcpy(to + part * to_pair, square + part * kFractalBytes, kFractalBytes);
  } else {
    alignas(64) uint32_t square[16 * 16];
    for (int i = 0; i < 32; ++i)
      std::memcpy(square + 8 * i, from + i % 2 * from_pair + i / 2 * kBlockBytes, kBlockBytes);
    Transpose<16, 16>(square);
    for (int i = 0; i < 32; ++i)
      std::memcpy(to + i % 2 * to_pair + i / 2 * kBlockBytes, square + 8 * i, kBlockBytes);
  }
}

void MovePlane(uint8_t* to, const uint8_t* from, Load load, uint64_t size) {
  for (uint64_t outer = 0; outer < load.outer_count; ++outer) {
    for (uint64_t inner = 0; inner < load.inner_count; ++inner) {
      uint8_t* const cell = to + outer * load.to.outer + inner * load.to.inner;
      const uint8_t* const origin = from + outer * load.from.outer + inner * load.from.inner;
      if (load.transposes) {
        TransposeCell(cell, load.to.pair, origin, load.from.pair, size);
      } else {
        std::memcpy(cell, origin, kFractalBytes);
      }
    }
  }
}

__attribute__((always_inline)) inline void StartLoad(Core& core, Ref dst, Ref src) {
  core.Start(PIPE_MTE1);
  RequireMemory("the source", src, Memory::kL1);
  if (dst.memory != Memory::kL0B) RequireMemory("the destination", dst, Memory::kL0A);
  if (src.type >= Type::kB64) Fail("unsupported", "the simulator cannot load %s", NameOf(src.type));
}

__attribute__((always_inline)) inline void MoveFractals(Core& core, Ref dst, Ref src,
                                                        const Load& load) {
  if (load.inner_count == 0 || load.outer_count == 0) return;
  const uint64_t size = SizeOf(src.type), parts = load.transposes && size != 2 ? 2 : 1;
  auto shape_of = [&](const Grid& grid) {
    return Shape{kFractalBytes,
                 {load.inner_count, grid.inner},
                 {load.outer_count, grid.outer},
                 {parts, grid.pair}};
  };
  const View source = core.Read(src, shape_of(load.from)),
             target = core.Write(dst, shape_of(load.to));
  core.Charge((dst.memory == Memory::kL0A ? core.rates.to_l0a : core.rates.to_l0b)
                  .Cycles(shape_of(load.to).Total()));
  if (core.computes) MovePlane(target.data, source.data, load, size);
  if (core.checks) MovePlane(target.shadow, source.shadow, load, size);
}

template <class Params>
void RequireRepeats(const Params& p) {
  RequireRange("startIndex", p.startIndex, 0, kMostStride);
  RequireRange("repeatTimes", p.repeatTimes, 0, kMostStep);
  RequireStride(p.repeatTimes, "srcStride", p.srcStride, 0, kMostStride);
  RequireStride(p.repeatTimes, "dstGap", p.dstGap, 0, kMostStride);
  if (p.addrMode != 0) Fail("unsupported", "the simulator takes only addrMode 0");
}

}  // namespace

void Load2d(Ref dst, Ref src, const AscendC::LoadData2DParams& p) {
  Issue(ASCEND_SIM_CALLER, "LoadData", [&](Core& core) {
    StartLoad(core, dst, src);
    RequireRepeats(p);
    if (p.ifTranspose && SizeOf(src.type) != 2) Fail("limit", "ifTranspose needs a 16-bit type");
    const uint64_t gap = core.atlas_a2 ? p.dstGap : 0;  // Ascend 950 ignores it.
    src.address += p.startIndex * kFractalBytes;
    MoveFractals(core, dst, src,
                 {uint64_t(p.repeatTimes),
                  1,
                  {(gap + 1) * kFractalBytes},
                  {p.srcStride * kFractalBytes},
                  p.ifTranspose});
  });
}

void LoadTransposed(Ref dst, Ref src, const AscendC::LoadData2dTransposeParams& p) {
  Issue(ASCEND_SIM_CALLER, "LoadDataWithTranspose", [&](Core& core) {
    StartLoad(core, dst, src);
    if (!core.atlas_a2) RequireMemory("on Ascend 950 the destination", dst, Memory::kL0B);
    RequireRepeats(p);
    const uint64_t parts = SizeOf(src.type) == 2 ? 1 : 2, square = parts * kFractalBytes;
    RequireStride(parts, "dstFracGap", p.dstFracGap, 0, kMostStride);
    src.address += p.startIndex * square;
    const Grid to{(p.dstGap + 1) * kFractalBytes, 0, (p.dstFracGap + 1) * kFractalBytes};
    MoveFractals(core, dst, src, {uint64_t(p.repeatTimes), 1, to, {p.srcStride * square}, true});
  });
}

void Load2dV2(Ref dst, Ref src, const AscendC::LoadData2DParamsV2& p) {
  Issue(ASCEND_SIM_CALLER, "LoadData", [&](Core& core) {
    StartLoad(core, dst, src);
    if (core.atlas_a2) Fail("unsupported", "LoadData2DParamsV2 is for Ascend 950");
    RequireRange("mStep", p.mStep, 0, kMostStep);
    RequireRange("kStep", p.kStep, 0, kMostStep);
    RequireRange("mStartPosition", p.mStartPosition, 0, UINT32_MAX);
    RequireRange("kStartPosition", p.kStartPosition, 0, UINT32_MAX);
    RequireRange("srcStride", p.srcStride, 0, kMostStride);
    RequireRange("dstStride", p.dstStride, 0, kMostStride);
    src.address += (p.kStartPosition * p.srcStride + p.mStartPosition) * kFractalBytes;
    const uint64_t m = p.mStep, k = p.kStep, size = SizeOf(src.type), next = kFractalBytes;
    const uint64_t from = p.srcStride * kFractalBytes, to = p.dstStride * kFractalBytes;
    Load load{m, k, {next, to}, {next, from}, p.ifTranspose};
    if (p.ifTranspose && size == 2) {
      load.to = {to, next};
    } else if (p.ifTranspose && size == 4) {
      RequireMultiple("kStep", k, 2);
      load = {m, k / 2, {2 * to, next, to}, {next, 2 * from, from}, true};
    } else if (p.ifTranspose) {
      RequireMultiple("mStep", m, 2);
      load = {m / 2, k, {to, 2 * next, next}, {2 * next, from, next}, true};
    }
    MoveFractals(core, dst, src, load);
  });
}

// With a 1×1 filter, the feature map is a matrix of l1H × l1W rows in the NZ layout.
void Load3d(Ref dst, Ref src, const AscendC::Load3dFields& p) {
  Issue(ASCEND_SIM_CALLER, "LoadData 3D", [&](Core& core) {
    StartLoad(core, dst, src);
    const auto& map = core.registers.feature_map[p.fMatrixCtrl];
    if (map.height < 0) Fail("limit", "SetFmatrix must come first");
    const bool plain = p.strideW == 1 && p.strideH == 1 && p.filterW == 1 && p.filterH == 1 &&
                       !p.filterSizeW && !p.filterSizeH && !p.enSmallK && !map.padded;
    if (!core.atlas_a2 || !plain)
      Fail("unsupported", "the simulator has only the 1x1 filter, without padding, on Atlas A2");
    RequireRange("l1H", map.height, 0, 32767);
    RequireRange("l1W", map.width, 0, 32767);
    RequireRange("channelSize", p.channelSize, 0, kMostStride);
    const uint64_t rows = map.height * map.width, size = SizeOf(src.type), c0 = kBlockBytes / size;
    RequireRange("mStartPt", p.mStartPt, 0, 32767);
    RequireRange("kStartPt", p.kStartPt, 0, kMostStride);
    if (rows == 0 || p.channelSize == 0 || p.kExtension == 0 || p.mExtension == 0) return;
    RequireRange("mExtension", p.mExtension, 0,
                 std::min<int64_t>(kMostStride, RoundUp(rows, kFractalRows) - p.mStartPt));
    RequireRange("kExtension", p.kExtension, 0, p.channelSize - p.kStartPt);
    if (p.channelSize % c0 != 0)
      Fail("unsupported", "the simulator needs channelSize to fill whole 32-byte blocks");
    RequireMultiple("kStartPt", p.kStartPt, c0);
    if (p.kStartPt + p.kExtension + int64_t(c0) <= p.channelSize)
      RequireMultiple("kExtension", p.kExtension, c0);
    if (size != 4 && p.mStartPt + p.mExtension + kFractalRows <= rows)
      RequireMultiple("mExtension", p.mExtension, kFractalRows);
    const bool transposes = dst.memory == Memory::kL0B || p.enTranspose;
    if (transposes && size == 1) Fail("limit", "it cannot transpose an 8-bit type");

    const uint64_t column = rows * kBlockBytes, next = kFractalBytes,
                   m = CeilDiv(p.mExtension, kFractalRows);
    src.address += p.kStartPt / c0 * column + p.mStartPt * kBlockBytes;
    if (!transposes) {
      const uint64_t k = CeilDiv(p.kExtension, c0);
      return MoveFractals(core, dst, src, {m, k, {k * next, next}, {next, column}, false});
    }
    const uint64_t k = CeilDiv(p.kExtension, kFractalRows), parts = size / 2;
    const Grid to = dst.memory == Memory::kL0A ? Grid{parts * next, m * parts * next, next}
                                               : Grid{parts * k * next, next, k * next};
    MoveFractals(core, dst, src, {m, k, to, {next, parts * column, column}, true});
  });
}

}  // namespace AscendSim
