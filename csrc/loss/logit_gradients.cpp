// Turns a chunk of logits into their gradients, in one pass on the vector cores.
//
// A score is a logit z, or tanh(z * cap_scale) under a soft cap, times its row's factor. With
// d = score - shift, its gradient is exp(d) * (base + slope * d). The target's is given, since its
// two terms nearly cancel.
#include "kernels/steps/operations.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::loss {

using gemm::InOrder;

// Each has a value for each row. `factors` and `slopes` may be absent.
struct Tokens {
  __gm__ const int64_t* targets;
  __gm__ const float *factors, *shifts, *bases, *slopes, *at_targets;
};

template <class T>
class LogitGradients {
 public:
  CATLASS_DEVICE LogitGradients(const Operand& logits, const Operand& out, const Tokens& tokens,
                                int64_t first_class, float cap_scale)
      : logits_(logits),
        out_(out),
        tokens_(tokens),
        first_class_(first_class),
        cap_scale_(cap_scale) {}

  // A piece is loaded, computed and stored in one slot. Loads run ahead by `kAhead` pieces.
  CATLASS_DEVICE void Run() {
    const int64_t all = logits_.rows * PiecesOfRow(), cores = AscendC::GetBlockNum();
    const int64_t core = AscendC::GetBlockIdx();
    const int64_t first = all * core / cores, count = all * (core + 1) / cores - first;
    for (int64_t i = 0; i < count + kAhead; ++i) {
      if (i < count) {
        const uint32_t slot = i % kSlots;
        if (i >= kSlots) AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot);
        GmToUb(Slot(slot), logits_, Piece(first + i));
        AscendC::SetFlag<HardEvent::MTE2_V>(slot);
      }
      if (i < kAhead) continue;
      const uint32_t slot = (i - kAhead) % kSlots;
      const Region piece = Piece(first + i - kAhead);
      Compute(piece, slot);
      AscendC::SetFlag<HardEvent::V_MTE3>(slot);
      AscendC::WaitFlag<HardEvent::V_MTE3>(slot);
      UbToGm(out_, piece, Slot(slot));
      if (i - kAhead + kSlots < count) AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot);
    }
    AscendC::PipeBarrier<PIPE_ALL>();
  }

 private:
  static constexpr uint32_t kAreas = 3, kSlots = 6, kAhead = 3, kSlotBytes = 12288;
  static constexpr uint32_t kLongest = kSlotBytes / sizeof(T),
                            kAreaBytes = kLongest * sizeof(float);
  static_assert(kAreas * kAreaBytes + kSlots * kSlotBytes <= Arch::UB_SIZE);
  // Where exp(d) is 0 already. Below it, the slope could take a masked logit to 0 * inf.
  static constexpr float kLowest = -200.0f;

  CATLASS_DEVICE int64_t PiecesOfRow() const { return CeilDiv<kLongest>(logits_.columns); }

  CATLASS_DEVICE Region Piece(int64_t number) const {
    const int64_t column = number % PiecesOfRow() * kLongest;
    const auto columns = static_cast<uint32_t>(Min(int64_t{kLongest}, logits_.columns - column));
    return {0, number / PiecesOfRow(), column, 1, columns};
  }

  CATLASS_DEVICE Local<float> Area(uint32_t index) {
    return buffers_.ubBuf.template GetBufferByByte<float>(index * kAreaBytes);
  }

  CATLASS_DEVICE Local<T> Slot(uint32_t index) {
    return buffers_.ubBuf.template GetBufferByByte<T>(kAreas * kAreaBytes + index * kSlotBytes);
  }

  template <class V>
  CATLASS_DEVICE static V Read(__gm__ const V* values, int64_t row) {
    AscendC::GlobalTensor<V> tensor;
    tensor.SetGlobalBuffer(const_cast<__gm__ V*>(values));
    return tensor.GetValue(row);
  }

  CATLASS_DEVICE void Compute(const Region& piece, uint32_t slot) {
    const int64_t row = piece.row,
                  target = Read(tokens_.targets, row) - first_class_ - piece.column;
    const uint32_t count = piece.columns;
    const bool is_hit = target >= 0 && target < count;
    const float factor = tokens_.factors ? Read(tokens_.factors, row) : 1.0f;
    const float slope = tokens_.slopes ? Read(tokens_.slopes, row) : 0.0f;
    const float shift = Read(tokens_.shifts, row), base = Read(tokens_.bases, row);
    const float at_target = is_hit ? Read(tokens_.at_targets, row) : 0.0f;
    AscendC::SetFlag<HardEvent::S_V>(0);
    AscendC::WaitFlag<HardEvent::S_V>(0);
    AscendC::WaitFlag<HardEvent::MTE2_V>(slot);

    Local<float> x = Area(0);
    const Local<float> d = Area(1), gradients = Area(2);
    if constexpr (std::is_same_v<T, float>) {
      x = Slot(slot);
    } else {
      AscendC::Cast(x, Slot(slot), AscendC::RoundMode::CAST_NONE, count);
      InOrder();
    }
    if (cap_scale_ != 0) {
      Scale(x, x, cap_scale_, count);
      gemm::Tanh<float>{{d, gradients, gradients}}(x, count, x);
      InOrder();
    }
    if (tokens_.factors) Scale(d, x, factor, count);
    Add(d, tokens_.factors ? d : x, -shift, count);
    AscendC::Exp(gradients, d, count);
    InOrder();
    if (tokens_.slopes) {
      AscendC::Maxs(d, d, kLowest, count);
      InOrder();
      Scale(d, d, slope, count);
      Add(d, d, base, count);
      Multiply(gradients, gradients, d, count);
    } else {
      Scale(gradients, gradients, base, count);
    }
    if (is_hit) {
      uint64_t lane[] = {uint64_t{1} << target % gemm::kLanes, 0};
      AscendC::Duplicate(gradients[target - target % gemm::kLanes], at_target, lane, 1, 1, 8);
      InOrder();
    }
    if (cap_scale_ != 0) {
      Multiply(x, x, x, count);
      Add(x, x, -1.0f, count);
      Scale(x, x, -cap_scale_, count);
      Multiply(gradients, gradients, x, count);
    }
    if constexpr (std::is_same_v<T, float>) {
      Scale(Slot(slot), gradients, 1.0f, count);
    } else {
      AscendC::Cast(Slot(slot), gradients, AscendC::RoundMode::CAST_RINT, count);
      InOrder();
    }
  }

  CATLASS_DEVICE static void Scale(const Local<float>& to, const Local<float>& x, float by,
                                   uint32_t count) {
    AscendC::Muls(to, x, by, count);
    InOrder();
  }

  CATLASS_DEVICE static void Add(const Local<float>& to, const Local<float>& x, float term,
                                 uint32_t count) {
    AscendC::Adds(to, x, term, count);
    InOrder();
  }

  CATLASS_DEVICE static void Multiply(const Local<float>& to, const Local<float>& x,
                                      const Local<float>& y, uint32_t count) {
    AscendC::Mul(to, x, y, count);
    InOrder();
  }

  Buffers buffers_;
  const Operand& logits_;
  const Operand& out_;
  const Tokens& tokens_;
  int64_t first_class_;
  float cap_scale_;
};

}  // namespace npu_inductor::loss

// `out` may be `logits`. Their first column is class `first_class`. With no cap, `cap_scale` is 0.
template <class T>
__global__ __vector__ void logit_gradients(__gm__ T* out, __gm__ const T* logits,
                                           __gm__ const int64_t* targets,
                                           __gm__ const float* factors, __gm__ const float* shifts,
                                           __gm__ const float* bases, __gm__ const float* slopes,
                                           __gm__ const float* at_targets, int64_t rows,
                                           int64_t columns, int64_t out_stride, int64_t stride,
                                           int64_t first_class, float cap_scale) {
  using namespace npu_inductor;
  const auto from = reinterpret_cast<GM_ADDR>(const_cast<__gm__ T*>(logits));
  const Operand given = Operand::Dense<T>(from, 1, rows, columns, stride);
  const Operand to =
      Operand::Dense<T>(reinterpret_cast<GM_ADDR>(out), 1, rows, columns, out_stride);
  const loss::Tokens tokens{targets, factors, shifts, bases, slopes, at_targets};
  loss::LogitGradients<T>(given, to, tokens, first_class, cap_scale).Run();
}
