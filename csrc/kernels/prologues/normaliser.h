// Adds a residual to each row of a matrix and takes its RMS norm, on the vector cores.
#pragma once

#include "kernels/norms.h"
#include "kernels/prologues/quantiser.h"

namespace npu_inductor::gemm {

// The room for a quantised row is shared by a row, its residual and the norm's weight.
constexpr uint32_t kLongestNormedRow = kLongestQuantisedRow / 3;

// `residual` and `sum` are absent together.
struct NormOperands {
  const Operand &weight, &residual, &sum;
};

// If `Out` has 8 bits, it then quantises the row while that is in UB.
template <class T, class Out>
class Normaliser : Quantiser<T, Out> {
 public:
  CATLASS_DEVICE Normaliser(const NormOperands& operands, const NormSettings& norm)
      : operands_(operands), norm_(norm), adds_(operands.residual.Exists()) {}

  CATLASS_DEVICE void Run(const Operand& from, const Operand& to, const Operand& scales) {
    const auto length = static_cast<uint32_t>(from.columns);
    const int64_t first = AscendC::GetBlockIdx();
    if (first >= from.rows) return;
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot);
    AscendC::SetFlag<HardEvent::MTE3_V>(0);
    for (int64_t index = first; index < from.rows; index += CoresOfOwnSide()) {
      const Region row{0, index, 0, 1, length};
      AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot_);
      GmToUb(Row(), from, row);
      if (adds_) GmToUb(Residual(), operands_.residual, row);
      if (index == first) GmToUb(Weight(), operands_.weight, {0, 0, 0, 1, length});
      AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

      AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
      FindFactor(length);
      Scale(length);
      if constexpr (kQuantises) this->Prepare(Row(), length);
      AscendC::WaitFlag<HardEvent::MTE3_V>(0);
      if constexpr (kQuantises) this->Quantise(Row(), length);
      AscendC::SetFlag<HardEvent::V_MTE3>(0);

      AscendC::WaitFlag<HardEvent::V_MTE3>(0);
      if constexpr (kQuantises) {
        this->Store(to, scales, row);
      } else {
        UbToGm(to, row, Row());
      }
      if (adds_) UbToGm(operands_.sum, row, Residual());
      AscendC::SetFlag<HardEvent::MTE3_V>(0);
      AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot_);
      slot_ ^= 2 * length <= kLongestNormedRow;
    }
    for (uint32_t slot = 0; slot < 2; ++slot) AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot);
    AscendC::WaitFlag<HardEvent::MTE3_V>(0);
  }

 private:
  using Base = Quantiser<T, Out>;
  using Base::slot_;
  static constexpr bool kQuantises = !std::is_same_v<T, Out>;
  static constexpr uint32_t kPiece = Base::kPiece / 2;

  CATLASS_DEVICE Local<T> Third(uint32_t which) const {
    return this->template At<T>(Base::kGiven)[which * kLongestNormedRow];
  }
  CATLASS_DEVICE Local<T> Row() const { return Third(0)[slot_ * kLongestNormedRow / 2]; }
  CATLASS_DEVICE Local<T> Residual() const { return Third(1)[slot_ * kLongestNormedRow / 2]; }
  CATLASS_DEVICE Local<T> Weight() const { return Third(2); }
  CATLASS_DEVICE Local<float> Floats(uint32_t place) const {
    return this->template At<float>(place);
  }

  // The sum takes the residual's place, and its last piece stays in the first of the two areas.
  CATLASS_DEVICE void FindFactor(uint32_t length) const {
    const Local<float> values = Floats(Base::kValues), others = values[kPiece];
    const Local<float> lanes = Floats(Base::kLaneMaxima), total = Floats(Base::kLargest);
    AscendC::Duplicate(lanes, 0.0f, kLanes);
    for (uint32_t first = 0; first < length; first += kPiece) {
      const uint32_t count = Min(kPiece, length - first);
      CastInOrder(values, Row()[first], count);
      if (adds_) {
        CastInOrder(others, Residual()[first], count);
        AscendC::Add(values, values, others, count);
        InOrder();
        RoundThrough(Residual()[first], values, count);
      }
      AscendC::Mul(others, values, values, count);
      InOrder();
      GatherInLanes<false>(lanes, others, count);
    }
    AscendC::WholeReduceSum(total, lanes, static_cast<int32_t>(kLanes), 1, 1, 1, kBlockFloats);
    InOrder();
    InverseRoots(Floats(Base::kFactor), total, 1, static_cast<int32_t>(length), norm_.epsilon);
  }

  // The result takes the row's place.
  CATLASS_DEVICE void Scale(uint32_t length) const {
    const Local<float> values = Floats(Base::kValues), weight = values[kPiece];
    for (uint32_t first = 0; first < length; first += kPiece) {
      const uint32_t count = Min(kPiece, length - first);
      if (length > kPiece) CastInOrder(values, (adds_ ? Residual() : Row())[first], count);
      AscendC::Mul(values, values, Floats(Base::kFactor), uint64_t{kLanes},
                   static_cast<uint8_t>(CeilDiv<kLanes>(count)),
                   AscendC::BinaryRepeatParams(1, 1, 0, kBlockFloats, kBlockFloats, 0));
      InOrder();
      if (norm_.rounds) RoundThrough(Row()[first], values, count);
      WidenWeight(weight, Weight()[first], count, norm_);
      AscendC::Mul(values, values, weight, count);
      InOrder();
      CastInOrder(Row()[first], values, count);
    }
  }

  const NormOperands operands_;
  const NormSettings norm_;
  const bool adds_;
};

}  // namespace npu_inductor::gemm
