// RMS norm of each row: y = x / sqrt(mean(x * x) + epsilon) * weight, computed in float.
#include "kernel_operator.h"

using namespace AscendC;

constexpr int32_t kMostColumns = 8192;  // A row must fit in the unified buffer.
constexpr uint8_t kBuffers = 2;         // One row moves while another is computed.

class RmsNorm {
 public:
  __aicore__ inline RmsNorm(TPipe& pipe, int32_t columns) : columns_(columns) {
    pipe.InitBuffer(in_, kBuffers, columns * sizeof(half));
    pipe.InitBuffer(out_, kBuffers, columns * sizeof(half));
    pipe.InitBuffer(weight_, columns * sizeof(float));
    pipe.InitBuffer(values_, columns * sizeof(float));
    pipe.InitBuffer(squares_, columns * sizeof(float));
    pipe.InitBuffer(sum_, sizeof(float));
  }

  __aicore__ inline void CopyIn(const GlobalTensor<half>& source) {
    LocalTensor<half> loaded = in_.AllocTensor<half>();
    DataCopyPad(loaded, source, Row(), DataCopyPadExtParams<half>());
    in_.EnQue(loaded);
  }

  __aicore__ inline void KeepAsWeight() {
    LocalTensor<half> weight = in_.DeQue<half>();
    Cast(weight_.Get<float>(), weight, RoundMode::CAST_NONE, columns_);
    in_.FreeTensor(weight);
  }

  // Without PipeBarrier, a vector instruction may start before the one that it depends on ends.
  __aicore__ inline void Compute(float epsilon) {
    LocalTensor<float> values = values_.Get<float>(), squares = squares_.Get<float>();
    LocalTensor<float> sum = sum_.Get<float>();
    LocalTensor<half> row = in_.DeQue<half>();
    Cast(values, row, RoundMode::CAST_NONE, columns_);
    in_.FreeTensor(row);
    PipeBarrier<PIPE_V>();
    Mul(squares, values, values, columns_);
    PipeBarrier<PIPE_V>();
    ReduceSum(sum, squares, squares, columns_);
    const TEventID event = GetTPipePtr()->FetchEventID(HardEvent::V_S);
    SetFlag<HardEvent::V_S>(event);
    WaitFlag<HardEvent::V_S>(event);
    const float scale = 1.0f / sqrt(sum.GetValue(0) / columns_ + epsilon);
    Muls(values, values, scale, columns_);
    PipeBarrier<PIPE_V>();
    Mul(values, values, weight_.Get<float>(), columns_);
    PipeBarrier<PIPE_V>();
    LocalTensor<half> normed = out_.AllocTensor<half>();
    Cast(normed, values, RoundMode::CAST_RINT, columns_);
    out_.EnQue(normed);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void CopyOut(const GlobalTensor<half>& destination) {
    LocalTensor<half> result = out_.DeQue<half>();
    DataCopyPad(destination, result, Row());
    out_.FreeTensor(result);
  }

 private:
  __aicore__ inline DataCopyExtParams Row() const {
    return {1, static_cast<uint32_t>(columns_ * sizeof(half)), 0, 0, 0};
  }

  TQue<TPosition::VECIN, 1> in_;
  TQue<TPosition::VECOUT, 1> out_;
  TBuf<TPosition::VECCALC> weight_, values_, squares_, sum_;
  int32_t columns_;
};

// `const` tells load_kernel which tensors are only read. SetGlobalBuffer takes no const pointer.
__global__ __vector__ void rms_norm(const __gm__ half* x, const __gm__ half* weight, __gm__ half* y,
                                    int64_t rows, int32_t columns, float epsilon) {
  ascendc_assert(columns <= kMostColumns, "a row has at most %d columns\n", kMostColumns);
  GlobalTensor<half> all_x, all_weight, all_y;
  all_x.SetGlobalBuffer(const_cast<__gm__ half*>(x));
  all_weight.SetGlobalBuffer(const_cast<__gm__ half*>(weight));
  all_y.SetGlobalBuffer(y);

  TPipe pipe;
  RmsNorm norm(pipe, columns);
  norm.CopyIn(all_weight);
  norm.KeepAsWeight();
  for (int64_t row = GetBlockIdx(); row < rows; row += GetBlockNum()) {
    norm.CopyIn(all_x[row * columns]);
    norm.Compute(epsilon);
    norm.CopyOut(all_y[row * columns]);
  }
}
