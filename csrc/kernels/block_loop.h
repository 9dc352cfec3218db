// The pipelined main loop of one cube core.
#pragma once

#include "kernels/l1_plan.h"
#include "kernels/matmul.h"
#include "kernels/scheduler.h"
#include "kernels/tiles.h"

namespace npu_inductor {

template <class Tasks, class = void>
constexpr bool kAwaitsA = false;
template <class Tasks>
constexpr bool kAwaitsA<Tasks, std::void_t<decltype(&Tasks::AwaitA)>> = true;

// Only MXFP8 has any: see mx_scales.h.
template <class T, class = void>
struct TileScales {
  struct Held {};
  CATLASS_DEVICE TileScales(const Tiling&, uint32_t) {}
};

// See low_rank.h for the others.
struct NoTerms {
  static constexpr bool kExists = false;
  struct Held {};
  CATLASS_DEVICE NoTerms(const Matmul&, uint32_t) {}
};

// Turns tasks into one stream of steps, each an L1 tile of `a` and of `b`. Loads run `stages - 1`
// steps ahead of the arithmetic, also across the end of a task, so MTE2 never runs dry. L0A and L0B
// are double-buffered. So is L0C if two tiles fit; if not, unit flags let a tile start in the
// fractals that the fixpipe has already read.
//
// `Sink::Store(task, l0c, unit_flag)` takes each finished sum out of L0C with one fixpipe copy.
// `bias` is absent, or the same contiguous row for all rows of a matrix. It is added to the task
// that starts at k = 0, as any term is. If there is a `Tasks::AwaitA()`, it comes between a step's
// loads of `b` and of `a`, so that the first weights arrive while `a` is still being made.
template <class T, class Sink, class Terms = NoTerms>
class BlockLoop {
 public:
  CATLASS_DEVICE BlockLoop(const Matmul& matmul, const Operand& bias, Sink& sink)
      : bias_(bias),
        sink_(sink),
        tiling_(Tiling::Of(matmul)),
        stagger_(matmul.out, tiling_),
        plan_(tiling_, bias.Exists()),
        a_(matmul.a, plan_.a, tiling_.a_slots > 0),
        b_(matmul.b, plan_.b, tiling_.b_slots > 0),
        scales_(tiling_, plan_.bias.End()),
        terms_(matmul, plan_.bias.End()),
        unit_flags_(2 * tiling_.m * tiling_.n * sizeof(float) > Arch::L0C_SIZE) {
    AscendC::SetHF32Mode(std::is_same_v<T, float> && matmul.allow_hf32);
    // Mmad then fills L0C in the order in which the fixpipe reads it.
    AscendC::SetMMLayoutTransform(unit_flags_);
    if (plan_.ones > 0) OnesToL1(L1(0), tiling_.m);
    // Every buffer starts free.
    for (uint32_t stage = 0; stage < tiling_.stages; ++stage) {
      AscendC::SetFlag<HardEvent::MTE1_MTE2>(stage);
    }
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::SetFlag<HardEvent::M_MTE1>(slot);
      AscendC::SetFlag<HardEvent::FIX_M>(slot);
    }
    AscendC::SetFlag<HardEvent::M_MTE1>(kTableEvent);
  }

  // Call it once. It leaves flags and modes as the next kernel expects them.
  template <class Tasks>
  CATLASS_DEVICE void Run(Tasks tasks) {
    Task task{};
    bool loading = tasks.Next(task);
    Stagger::Round round = stagger_.template RoundFrom<T>(task.first_k, task, tiling_.k);
    // Everything is inlined, so one call each of Load and Compute keeps the code small.
    for (int64_t k = round.start_k; loading || pending_ > 0;) {
      if (loading) {
        const int64_t next = k + tiling_.k < round.end_k ? k + tiling_.k : round.first_k;
        const bool last = next == round.start_k && round.end_k == task.end_k;
        Load(tasks, task, k, k == round.start_k && round.first_k == task.first_k, last);
        k = next;
        if (k == round.start_k) {
          if (last) {
            loading = tasks.Next(task);
            stagger_.EndTask();
          }
          const int64_t from = last ? task.first_k : round.end_k;
          round = stagger_.template RoundFrom<T>(from, task, tiling_.k);
          k = round.start_k;
        }
      }
      if (!loading || pending_ == tiling_.stages) Compute();
    }
    for (uint32_t stage = 0; stage < tiling_.stages; ++stage) {
      AscendC::WaitFlag<HardEvent::MTE1_MTE2>(stage);
    }
    for (uint32_t slot = 0; slot < 2; ++slot) {
      AscendC::WaitFlag<HardEvent::M_MTE1>(slot);
      AscendC::WaitFlag<HardEvent::FIX_M>(slot);
    }
    AscendC::WaitFlag<HardEvent::M_MTE1>(kTableEvent);
    AscendC::SetHF32Mode(false);
    AscendC::SetMMLayoutTransform(false);
  }

 private:
  using Sum = Accumulator<T>;
  static constexpr uint32_t kTableEvent = 2;

  // What a stage of L1 holds.
  struct Step {
    Task task;
    L1Tile<T> a;
    L1Tile<T> b;
    L1Tile<T> bias;
    typename TileScales<T>::Held scales;
    typename Terms::Held term;
    bool first;
    bool last;
    bool adds_bias;
  };

  CATLASS_DEVICE Local<T> L1(uint32_t offset) const {
    return buffers_.l1Buf.template GetBufferByByte<T>(offset);
  }

  CATLASS_DEVICE Local<Sum> L0C() const {
    return buffers_.l0CBuf.template GetBufferByByte<Sum>(l0c_slot_ * Arch::L0C_SIZE / 2);
  }

  CATLASS_DEVICE uint32_t After(uint32_t stage) const {
    return stage + 1 < tiling_.stages ? stage + 1 : 0;
  }

  template <class Tasks>
  CATLASS_DEVICE void Load([[maybe_unused]] Tasks& tasks, const Task& task, int64_t first_k,
                           bool first, bool last) {
    const Region& tile = task.tile;
    const auto k = static_cast<uint32_t>(Min(int64_t{tiling_.k}, task.end_k - first_k));
    Step& step = steps_[load_stage_];
    step.task = task;
    step.first = first;
    step.last = last;
    const Operand& given_bias = task.bias ? *task.bias : bias_;
    step.adds_bias = first && task.first_k == 0 && given_bias.Exists();

    AscendC::WaitFlag<HardEvent::MTE1_MTE2>(load_stage_);
    const Region of_a{tile.batch, tile.row, first_k, tile.rows, k};
    const Region of_b{task.b_batch, first_k, tile.column, k, tile.columns};
    // The weights come from HBM, which would stand idle while every core loads its first `a`.
    const bool bypasses = (tiling_.options & kBypass) && !task.shares_b;
    step.b = b_.Load(buffers_, of_b, task.matrices, task.b, bypasses ? Via::kHbm : Via::kL2);
    if constexpr (kAwaitsA<Tasks>) tasks.AwaitA();
    step.a = a_.Load(buffers_, of_a, task.matrices, task.a);
    if constexpr (kIsMx<T>) step.scales = scales_.Load(buffers_, task, first_k);
    if constexpr (Terms::kExists) {
      step.term = {};
      if (first && task.first_k == 0) step.term = terms_.Load(buffers_, task, load_stage_);
    }
    if (step.adds_bias) {
      const Local<T> bias = L1(plan_.bias.At(load_stage_));
      const Region row{task.b_batch, 0, tile.column, 1, tile.columns};
      if (plan_.by_table) {
        GmRowToL1(bias.template ReinterpretCast<BiasOf<T>>(), given_bias, row);
        step.bias.data = bias;
      } else {
        step.bias = GmToL1(bias, given_bias, row);
      }
    }
    AscendC::SetFlag<HardEvent::MTE2_MTE1>(load_stage_);
    if constexpr (constexpr uint32_t kStep = kTileStep<T>; kStep > kFractal) {
      // int8 is transposed in whole squares. The sink gets their padding too, and must have room.
      Region& sum = step.task.tile;
      if (step.a.transposed) sum.rows = step.a.rows = RoundUp<kStep>(tile.rows);
      if (!step.b.transposed) sum.columns = step.b.columns = RoundUp<kStep>(tile.columns);
    }
    load_stage_ = After(load_stage_);
    ++pending_;
  }

  CATLASS_DEVICE void Compute() {
    Step& step = steps_[compute_stage_];
    AscendC::WaitFlag<HardEvent::MTE2_MTE1>(compute_stage_);
    for (uint32_t i = 0; i < step.task.matrices; ++i, ++step.task.target) {
      Accumulate(step, NthMatrix(step.a, i), NthMatrix(step.b, i));
      if (i + 1 == step.task.matrices) {
        AscendC::SetFlag<HardEvent::MTE1_MTE2>(compute_stage_);
      }
      if (step.last) Store(step.task);
    }
    compute_stage_ = After(compute_stage_);
    --pending_;
  }

  CATLASS_DEVICE void Accumulate(const Step& step, const L1Tile<T>& a, const L1Tile<T>& b) {
    const bool from_table = step.adds_bias && plan_.by_table;
    if (step.first && !unit_flags_) {
      AscendC::WaitFlag<HardEvent::FIX_M>(l0c_slot_);
    }
    if (from_table) {
      AscendC::WaitFlag<HardEvent::M_MTE1>(kTableEvent);
      if constexpr (kBiasTableTakes<BiasOf<T>>) {
        L1ToBiasTable(Table(), step.bias.data.template ReinterpretCast<BiasOf<T>>(), b.columns);
      }
    }
    bool first = step.first;
    if constexpr (Terms::kExists) {
      const auto &left = step.term.left, &right = step.term.right;
      const uint32_t most = Terms::SliceDepth(tiling_);
      for (uint32_t k = 0; k < left.columns; k += most, first = false) {
        const uint32_t depth = Min(most, left.columns - k);
        const UnitFlag unit_flag = unit_flags_ ? kKeepUnit : kNoUnitFlag;
        const Product product{a.rows, b.columns, depth, left.transposed, first, unit_flag};
        Slice(step, left, right, k, product, from_table && first);
      }
    }
    // A bias that is not in the table comes next, as one more slice.
    const L1Tile<T> ones{L1(0), a.rows, 1, false};
    bool is_bias = step.adds_bias && !plan_.by_table;
    for (uint32_t k = 0; k < a.columns; is_bias = first = false) {
      const L1Tile<T>& left = is_bias ? ones : a;
      const uint32_t depth = Min(tiling_.l0_k, left.columns - k), end = is_bias ? 0 : k + depth;
      const bool last = step.last && end == a.columns;
      const UnitFlag unit_flag = !unit_flags_ ? kNoUnitFlag : last ? kPassUnit : kKeepUnit;
      const Product product{a.rows, b.columns, depth, left.transposed, first, unit_flag};
      Slice(step, left, is_bias ? step.bias : b, k, product, from_table && first);
      k = end;
    }
  }

  CATLASS_DEVICE Local<Sum> Table() const {
    return buffers_.btBuf.template GetBufferByByte<Sum>(0);
  }

  template <class U>
  CATLASS_DEVICE void Slice(const Step& step, const L1Tile<U>& a, const L1Tile<U>& b,
                            uint32_t first_k, const Product& product, bool from_table) {
    const Local<U> l0a = buffers_.l0ABuf.template GetBufferByByte<U>(l0_slot_ * Arch::L0A_SIZE / 2);
    const Local<U> l0b = buffers_.l0BBuf.template GetBufferByByte<U>(l0_slot_ * Arch::L0B_SIZE / 2);
    AscendC::WaitFlag<HardEvent::M_MTE1>(l0_slot_);
    if constexpr (kIsMx<T>) {
      scales_.ToL0(buffers_, step.scales, l0a, a, l0b, b, first_k, product.k);
    } else {
      L1ToL0A(l0a, a, first_k, product.k);
      L1ToL0B(l0b, b, first_k, product.k);
    }
    AscendC::SetFlag<HardEvent::MTE1_M>(l0_slot_);
    AscendC::WaitFlag<HardEvent::MTE1_M>(l0_slot_);
    if (from_table) {
      MultiplySlice(l0a, l0b, product, Table());
      AscendC::SetFlag<HardEvent::M_MTE1>(kTableEvent);
    } else {
      MultiplySlice(l0a, l0b, product);
    }
    AscendC::SetFlag<HardEvent::M_MTE1>(l0_slot_);
    l0_slot_ ^= 1;
  }

  template <class... Arguments>
  CATLASS_DEVICE void MultiplySlice(const Arguments&... arguments) const {
    if constexpr (kIsMx<T>) {
      TileScales<T>::Multiply(L0C(), arguments...);
    } else {
      Multiply(L0C(), arguments...);
    }
  }

  CATLASS_DEVICE void Store(const Task& task) {
    if (!unit_flags_) {
      AscendC::SetFlag<HardEvent::M_FIX>(l0c_slot_);
      AscendC::WaitFlag<HardEvent::M_FIX>(l0c_slot_);
    }
    sink_.Store(task, L0C(), unit_flags_ ? kPassUnit : kNoUnitFlag);
    if (!unit_flags_) {
      AscendC::SetFlag<HardEvent::FIX_M>(l0c_slot_);
      l0c_slot_ ^= 1;
    }
  }

  Buffers buffers_;
  const Operand bias_;
  Sink& sink_;
  const Tiling tiling_;
  Stagger stagger_;
  const L1Plan<T> plan_;
  TileLoader<T> a_;
  TileLoader<T> b_;
  TileScales<T> scales_;
  const Terms terms_;
  const bool unit_flags_;
  Step steps_[kMaxStages];
  uint32_t pending_ = 0;
  uint32_t load_stage_ = 0;
  uint32_t compute_stage_ = 0;
  uint32_t l0_slot_ = 0;
  uint32_t l0c_slot_ = 0;
};

// Writes each sum, rounded to `T`, to matrix `task.target` of `out`.
template <class T>
struct DirectSink {
  const Operand& out;

  template <class Sum>
  CATLASS_DEVICE void Store(const Task& task, const Local<Sum>& l0c, UnitFlag unit_flag) const {
    Region region = task.tile;
    region.batch = task.target;
    L0CToGm<T>(out, region, l0c, unit_flag);
  }
};

}  // namespace npu_inductor
