// Fixpipe, and DataCopy from L0C: the way out for the cube's sums.
#include "elements.h"
#include "machine.h"
#include "quantising.h"

namespace AscendSim {
namespace {

using AscendC::CO2Layout;

// A matrix in L0C and where its elements go, with strides in bytes.
struct Outflow {
  CO2Layout layout;
  uint64_t rows, columns, matrices;
  uint64_t src_row, src_column, src_matrix;  // `src_column` is between columns of fractals.
  uint64_t dst_stride, dst_matrix;
  uint64_t group;  // Columns that stay side by side in the NZ layout.
  uint64_t size;   // Of a result.
  const Quantising* quantising = nullptr;
  uint64_t scale = 0;
  View scales = {};

  Shape Source() const {
    const Axis fractal_columns{CeilDiv(columns, 16), src_column};
    return {kL0CRowBytes, {rows, src_row}, fractal_columns, {matrices, src_matrix}};
  }
  Shape Destination() const {
    const Axis batch{matrices, dst_matrix};
    if (layout == CO2Layout::ROW_MAJOR) return {columns * size, {rows, dst_stride}, batch};
    if (layout == CO2Layout::COLUMN_MAJOR) return {rows * size, {columns, dst_stride}, batch};
    return {rows * group * size, {columns / group, dst_stride}};
  }
};

void RequireConversion(const Core& core, Ref dst, Ref src, QuantMode_t mode) {
  if (const Quantising* quantising = core.atlas_a2 ? QuantisingOf(mode) : nullptr) {
    const bool fits =
        quantising->to_bytes ? IsOneOf(dst.type, {Type::kI8, Type::kU8}) : dst.type == Type::kF16;
    if (src.type == quantising->sums && fits) return;
    Fail("limit", "quantPre does not turn %s into %s", NameOf(src.type), NameOf(dst.type));
  }
  if (mode != NoQuant && mode != F322F16 && mode != F322BF16) {
    Fail("unsupported",
         "the simulator lacks this quantising mode on this chip; quantPre may be NoQuant, F322F16 "
         "or F322BF16");
  }
  const Type result = mode == F322F16 ? Type::kF16 : mode == F322BF16 ? Type::kBf16 : src.type;
  if (dst.type != result ||
      (src.type != Type::kF32 && (src.type != Type::kI32 || mode != NoQuant))) {
    Fail("limit", "quantPre does not turn %s into %s", NameOf(src.type), NameOf(dst.type));
  }
}

Outflow Plan(const Core& core, Ref dst, const Drain& p) {
  const bool fractals = p.layout == CO2Layout::NZ;
  if (p.layout == CO2Layout::COLUMN_MAJOR && !p.ascend950_units)
    Fail("unsupported", "CFG_COLUMN_MAJOR needs FixpipeParamsArch3510");
  if (p.split_channels && (!fractals || dst.type != Type::kF32 || dst.memory != Memory::kGm))
    Fail("limit", "channels are split only for float in the NZ layout, in global memory");
  if (p.layout != CO2Layout::ROW_MAJOR)
    RequireMultiple("the address of an NZ or column-major result", dst.address, kBlockBytes);
  RequireRange("nSize", p.nSize, 0, 4095);
  RequireRange("mSize", p.mSize, 0, fractals || p.ascend950_units ? 65535 : 8192);
  RequireRange("srcStride", p.srcStride, 0, 65535);
  RequireRange("dstStride", p.dstStride, 1, UINT32_MAX);
  if (p.src_row_stride != 1) Fail("unsupported", "the simulator takes only srcNzC0Stride 1");

  Outflow flow{p.layout, uint64_t(p.mSize), uint64_t(p.nSize),
               1,        kL0CRowBytes,      p.srcStride * kL0CRowBytes};
  flow.size = SizeOf(dst.type);
  flow.group = p.split_channels ? 8 : flow.size == 1 ? 32 : 16;
  flow.dst_stride = p.dstStride * (fractals && !p.ascend950_units ? kBlockBytes : flow.size);
  if (fractals) {
    if (flow.size == 1 && p.nSize % 32 == 16)
      Fail("unsupported", "the simulator merges 8-bit fractals only in whole pairs");
    RequireMultiple("nSize", p.nSize, flow.group);
    return flow;
  }
  const AscendC::Nz2NdParams& batch = p.batch ? *p.batch : core.registers.nz2nd;
  if (!p.batch && batch.ndNum == 0)
    Fail("limit", "SetFixpipeNz2ndFlag must come first, with an ndNum above 0");
  const bool wide = p.batch ? p.ascend950_units : !core.atlas_a2;
  RequireRange("ndNum", batch.ndNum, 0, 65535);
  RequireStride(batch.ndNum, "srcNdStride", batch.srcNdStride, 0, wide ? 65535 : 512);
  RequireStride(batch.ndNum, "dstNdStride", batch.dstNdStride, 1, wide ? UINT32_MAX : 65535);
  flow.matrices = batch.ndNum;
  flow.src_matrix = batch.srcNdStride * (wide ? kL0CRowBytes : kL0CFractalBytes);
  flow.dst_matrix = batch.dstNdStride * flow.size;
  return flow;
}

template <class In, class Out>
void ConvertSums(uint8_t* __restrict to, const uint8_t* __restrict from, uint64_t column_stride,
                 uint64_t fractals, bool relu) {
  for (uint64_t j = 0; j < fractals; ++j) {
    for (uint64_t i = 0; i < 16; ++i) {
      const In sum = LoadAs<In>(from + j * column_stride + i * sizeof(In));
      StoreAs<Out>(to + (j * 16 + i) * sizeof(Out), Out((relu & (sum < 0)) ? In{0} : sum));
    }
  }
}

template <class Word>
void GatherShadow(uint8_t* __restrict to, const uint8_t* __restrict from, uint64_t column_stride,
                  uint64_t fractals) {
  for (uint64_t j = 0; j < fractals; ++j) {
    for (uint64_t i = 0; i < 16; ++i) {
      StoreAs<Word>(to + (j * 16 + i) * sizeof(Word),
                    LoadAs<uint32_t>(from + j * column_stride + i * 4));
    }
  }
}

void QuantiseRow(uint8_t* values, uint8_t* known, const View& source, uint64_t from,
                 const Outflow& flow, bool relu) {
  for (uint64_t column = 0; column < flow.columns; ++column) {
    const uint64_t at = from + column / 16 * flow.src_column + column % 16 * 4;
    const View& scales = flow.scales;
    Quantise(values + column * flow.size, source.data + at, *flow.quantising,
             scales.data ? LoadAs<uint64_t>(scales.data + 8 * column) : flow.scale, relu);
    if (known)
      std::memset(known + column * flow.size,
                  source.shadow[at] & (scales.data ? scales.shadow[8 * column] : kKnown),
                  flow.size);
  }
}

// Fixpipe takes its scales as arguments, and DataCopy from registers.
void FindScales(Core& core, Outflow& flow, const Drain& p) {
  flow.quantising = QuantisingOf(p.quantPre);
  if (!flow.quantising) return;
  flow.scale = p.batch ? p.deqScalar : core.registers.fixpipe_scale;
  if (!flow.quantising->per_column) return;
  const Ref scales = p.batch ? p.scales : core.registers.fixpipe_scales;
  RequireMemory("the tensor of scales", scales, p.batch ? Memory::kL1 : Memory::kFixpipe);
  flow.scales = core.Read(scales, {8 * flow.columns});
}

void Pour(Core& core, Ref dst, const View& target, const View& source, const Outflow& flow,
          bool relu) {
  auto* const convert = dst.type == Type::kF16    ? ConvertSums<float, half>
                        : dst.type == Type::kBf16 ? ConvertSums<float, bfloat16_t>
                        : dst.type == Type::kF32  ? ConvertSums<float, float>
                                                  : ConvertSums<int32_t, int32_t>;
  auto* const gather = flow.size == 2 ? GatherShadow<uint16_t> : GatherShadow<uint32_t>;
  uint8_t* const values = core.block.storage->scratch;
  uint8_t* const known = core.checks ? values + Storage::kScratchBytes / 2 : nullptr;
  // A row leaves in pieces: whole, a fractal's width at a time, or element by element.
  const bool row_major = flow.layout == CO2Layout::ROW_MAJOR;
  const uint64_t piece = (row_major                      ? flow.columns
                          : flow.layout == CO2Layout::NZ ? flow.group
                                                         : 1) *
                         flow.size;
  const uint64_t fractals = CeilDiv(flow.columns, 16),
                 row_step = row_major ? flow.dst_stride : piece;
  for (uint64_t matrix = 0; matrix < flow.matrices; ++matrix) {
    for (uint64_t row = 0; row < flow.rows; ++row) {
      const uint64_t from = matrix * flow.src_matrix + row * flow.src_row;
      if (flow.quantising) {
        QuantiseRow(values, known, source, from, flow, relu);
      } else {
        convert(values, source.data + from, flow.src_column, fractals, relu);
        if (known) gather(known, source.shadow + from, flow.src_column, fractals);
      }
      uint64_t to = matrix * flow.dst_matrix + row * row_step;
      for (uint64_t at = 0; at < flow.columns * flow.size; at += piece, to += flow.dst_stride) {
        core.Store(target, to, values + at, known ? known + at : nullptr, piece,
                   core.IsAtomic(dst));
      }
    }
  }
}

// On Ascend 950 the sums can go straight to one vector core's UB, or half to each.
void PourIntoUb(Core& core, Ref dst, View source, Outflow flow, const Drain& p) {
  if (core.atlas_a2 || !core.run.IsMixed())
    Fail("unsupported", "only a mixed kernel on Ascend 950 has a way from L0C to UB");
  RequireRange("dualDstCtl", p.split_between_cores, 0, 2);
  uint64_t second_half = 0;
  if (p.split_between_cores != 0) {
    if (p.quantPre != NoQuant || p.relu || p.layout == CO2Layout::COLUMN_MAJOR) {
      Fail("limit",
           "a split between vector cores allows no conversion, ReLU or column-major result");
    }
    const bool by_rows = p.split_between_cores == 1;
    RequireMultiple(by_rows ? "mSize" : "nSize", by_rows ? flow.rows : flow.columns,
                    by_rows ? 2 : 32);
    (by_rows ? flow.rows : flow.columns) /= 2;
    second_half = by_rows ? flow.rows * flow.src_row : flow.columns / 16 * flow.src_column;
  }
  for (int slot : {1, 2}) {
    if (p.split_between_cores == 0 && slot != p.vector_core + 1) continue;
    const View target = core.Touch(dst, flow.Destination(), Access::kWrite, slot);
    if (core.computes) Pour(core, dst, target, source, flow, p.relu);
    source.data += second_half;
    if (source.shadow) source.shadow += second_half;
  }
  core.Charge(core.rates.l0c_to_local.Cycles(flow.Destination().Total()),
              core.rates.vector_latency);
}

}  // namespace

void DrainL0C(Ref dst, Ref src, const Drain& given) {
  Issue(ASCEND_SIM_CALLER, "Fixpipe", [&](Core& core) {
    core.Start(PIPE_FIX);
    RequireMemory("the source", src, Memory::kL0C);
    const bool to_l1 = core.atlas_a2 && dst.memory == Memory::kL1;
    if (dst.memory != Memory::kUb && !to_l1) RequireMemory("the destination", dst, Memory::kGm);
    Drain p = given;
    if (to_l1) p.layout = CO2Layout::NZ;  // The only one that this way has.
    RequireConversion(core, dst, src, p.quantPre);
    if (p.mSize == 0 || p.nSize == 0) return;
    Outflow flow = Plan(core, dst, p);
    if (flow.matrices == 0) return;
    FindScales(core, flow, p);

    const uint64_t first_unit = src.address / kL0CFractalBytes;
    const Shape units{
        CeilDiv(src.address % kL0CFractalBytes + flow.rows * kL0CRowBytes, kL0CFractalBytes),
        {CeilDiv(flow.columns, 16), flow.src_column / kL0CFractalBytes},
        {flow.matrices, flow.src_matrix / kL0CFractalBytes}};
    core.TakeUnits(first_unit, units, p.unitFlag);
    const View source = core.Read(src, flow.Source());
    if (dst.memory == Memory::kUb) {
      PourIntoUb(core, dst, source, flow, p);
    } else {
      const View target = core.WriteOut(dst, flow.Destination());
      to_l1 ? core.Charge(core.rates.l0c_to_local.Cycles(flow.Destination().Total()))
            : core.Charge(core.rates.from_l0c, dst, flow.Destination(), true);
      if (core.computes) Pour(core, dst, target, source, flow, p.relu);
    }
    core.ReleaseUnits(first_unit, units, p.unitFlag);
  });
}

}  // namespace AscendSim
