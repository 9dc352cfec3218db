// RMS norm of each row, y = x / sqrt(mean(x * x) + epsilon) * weight, and its gradients.
// The tensors are in half, and the arithmetic is in float.
#include "kernel_operator.h"

using namespace AscendC;

// Moves rows between global memory and the vector core's own memory, the unified buffer.
// With two buffers, one row moves while another is computed.
template <int kBuffers>
class Rows {
 public:
  __aicore__ inline Rows(TPipe& pipe, int32_t columns) : pipe_(pipe), columns_(columns) {
    pipe.InitBuffer(in_, kBuffers, columns * sizeof(half));
    pipe.InitBuffer(out_, kBuffers, columns * sizeof(half));
    sum_ = Floats(1);
  }

  __aicore__ inline LocalTensor<float> Floats(int32_t count) {
    TBuf<TPosition::VECCALC>& buffer = floats_[used_++];
    pipe_.InitBuffer(buffer, count * sizeof(float));
    return buffer.Get<float>();
  }

  __aicore__ inline void Load(const LocalTensor<float>& values, const __gm__ half* row) {
    LocalTensor<half> loaded = in_.template AllocTensor<half>();
    DataCopyPad(loaded, Global(row), Whole<half>(), DataCopyPadExtParams<half>());
    in_.EnQue(loaded);
    loaded = in_.template DeQue<half>();
    // Without a barrier, a vector instruction may start before the one that it depends on ends.
    PipeBarrier<PIPE_V>();
    Cast(values, loaded, RoundMode::CAST_NONE, columns_);
    in_.FreeTensor(loaded);
  }

  __aicore__ inline void Store(__gm__ half* row, const LocalTensor<float>& values) {
    LocalTensor<half> result = out_.template AllocTensor<half>();
    PipeBarrier<PIPE_V>();
    Cast(result, values, RoundMode::CAST_RINT, columns_);
    out_.EnQue(result);
    result = out_.template DeQue<half>();
    DataCopyPad(Global(row), result, Whole<half>());
    out_.FreeTensor(result);
  }

  // Other blocks add to the same row, so the copy is atomic.
  __aicore__ inline void AddTo(__gm__ float* row, const LocalTensor<float>& values) {
    Wait<HardEvent::V_MTE3>();
    SetAtomicAdd<float>();
    DataCopyPad(Global(row), values, Whole<float>());
    SetAtomicNone();
  }

  // The mean of a * b. It overwrites `work`.
  __aicore__ inline float Mean(const LocalTensor<float>& a, const LocalTensor<float>& b,
                               const LocalTensor<float>& work) {
    PipeBarrier<PIPE_V>();
    Mul(work, a, b, columns_);
    PipeBarrier<PIPE_V>();
    ReduceSum(sum_, work, work, columns_);
    Wait<HardEvent::V_S>();
    const float mean = sum_.GetValue(0) / columns_;
    Wait<HardEvent::S_V>();
    return mean;
  }

 private:
  // SetGlobalBuffer takes no const pointer.
  template <class T>
  __aicore__ static inline GlobalTensor<T> Global(const __gm__ T* address) {
    GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(const_cast<__gm__ T*>(address));
    return tensor;
  }

  template <class T>
  __aicore__ inline DataCopyExtParams Whole() const {
    return {1, static_cast<uint32_t>(columns_ * sizeof(T)), 0, 0, 0};
  }

  // Makes one of the core's pipes wait for another.
  template <HardEvent kPipes>
  __aicore__ inline void Wait() {
    const TEventID event = pipe_.FetchEventID(kPipes);
    SetFlag<kPipes>(event);
    WaitFlag<kPipes>(event);
  }

  TPipe& pipe_;
  TQue<TPosition::VECIN, 1> in_;
  TQue<TPosition::VECOUT, 1> out_;
  TBuf<TPosition::VECCALC> floats_[6];
  LocalTensor<float> sum_;
  int32_t columns_, used_ = 0;
};

// `const` says which tensors are only read.
template <int kBuffers = 2>
__global__ __vector__ void rms_norm(const __gm__ half* x, const __gm__ half* weight, __gm__ half* y,
                                    int64_t rows, int32_t columns, float epsilon) {
  ascendc_assert(columns <= 8192, "the unified buffer holds rows of up to 8192 columns\n");
  TPipe pipe;
  Rows<kBuffers> io(pipe, columns);
  const LocalTensor<float> weights = io.Floats(columns), values = io.Floats(columns);
  const LocalTensor<float> work = io.Floats(columns);
  io.Load(weights, weight);
  for (int64_t row = GetBlockIdx(); row < rows; row += GetBlockNum()) {
    io.Load(values, x + row * columns);
    const float scale = 1.0f / sqrt(io.Mean(values, values, work) + epsilon);
    Muls(values, values, scale, columns);
    PipeBarrier<PIPE_V>();
    Mul(values, values, weights, columns);
    io.Store(y + row * columns, values);
  }
}

// With n = x * scale and g = dy * weight, it writes dx = (g - n * mean(g * n)) * scale, and adds
// dy * n of every row to dweight.
template <int kBuffers = 2>
__global__ __vector__ void rms_norm_backward(const __gm__ half* dy, const __gm__ half* x,
                                             const __gm__ half* weight, __gm__ half* dx,
                                             __gm__ float* dweight, int64_t rows, int32_t columns,
                                             float epsilon) {
  ascendc_assert(columns <= 6144, "the unified buffer holds rows of up to 6144 columns\n");
  TPipe pipe;
  Rows<kBuffers> io(pipe, columns);
  const LocalTensor<float> weights = io.Floats(columns), sums = io.Floats(columns);
  const LocalTensor<float> n = io.Floats(columns), g = io.Floats(columns);
  const LocalTensor<float> work = io.Floats(columns);
  io.Load(weights, weight);
  Duplicate(sums, 0.0f, columns);
  for (int64_t row = GetBlockIdx(); row < rows; row += GetBlockNum()) {
    io.Load(n, x + row * columns);
    io.Load(g, dy + row * columns);
    const float scale = 1.0f / sqrt(io.Mean(n, n, work) + epsilon);
    Muls(n, n, scale, columns);
    PipeBarrier<PIPE_V>();
    MulAddDst(sums, g, n, columns);
    PipeBarrier<PIPE_V>();
    Mul(g, g, weights, columns);
    Axpy(g, n, -io.Mean(g, n, work), columns);
    PipeBarrier<PIPE_V>();
    Muls(g, g, scale, columns);
    io.Store(dx + row * columns, g);
  }
  io.AddTo(dweight, sums);
}
