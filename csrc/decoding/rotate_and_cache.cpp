// All that lies between the q, k and v projections and attention, in one pass on the vector cores:
// any RMS norm of each head of q and k, their rotary embedding, and the write of k and v to a
// cache.
#include "kernels/norms.h"
#include "kernels/vector_copies.h"

namespace npu_inductor::decoding {

using gemm::InOrder;
using gemm::kBlockFloats;
using gemm::kLanes;

// torch_npu_inductor/decoding/rotary.py packs it. Strides count elements.
struct Layout {
  int64_t tokens, q_heads, kv_heads, width;
  int64_t q_stride, k_stride, v_stride;  // From token to token. A token's heads are contiguous.
  int64_t table_rows, table_stride;
  int64_t pages, page_tokens, page_stride, token_stride, head_stride;  // Of both caches.
  // With a `sequence`, each has that many tokens and a page of its own, and all share their slots.
  // With no slots, `slots` points to the first of consecutive ones.
  int64_t slots, sequence;
  int32_t slot_bytes, rounds, adds_one;
  float epsilon;
};

// Without `sin`, a row of `cos` has half a head's cosines and then as many sines. Without
// `positions`, the tokens take its rows in turn. `k_out` and the norms' weights may be absent too.
template <class T>
struct Tensors {
  __gm__ T *q_out, *k_out, *key_cache, *value_cache;
  __gm__ const T *q, *k, *v, *cos, *sin, *q_weight, *k_weight;
  __gm__ const int64_t* positions;
  __gm__ const void* slots;
};

template <class T>
class RotateAndCache {
 public:
  CATLASS_DEVICE RotateAndCache(const Tensors<T>& tensors, const Layout& layout)
      : given_(tensors),
        layout_(layout),
        norm_{layout.epsilon, layout.rounds != 0, layout.adds_one != 0},
        width_(static_cast<uint32_t>(layout.width)),
        most_heads_(kCapacity / width_) {}

  // A piece is some heads of one token's q, or of its k and v. It stays in one slot throughout.
  CATLASS_DEVICE void Run() {
    const int64_t of_q = CeilDiv(layout_.q_heads, int64_t{most_heads_});
    const int64_t of_token = of_q + CeilDiv(layout_.kv_heads, int64_t{most_heads_});
    const int64_t all = layout_.tokens * of_token, cores = AscendC::GetBlockNum();
    const int64_t first = all * AscendC::GetBlockIdx() / cores;
    const int64_t count = all * (AscendC::GetBlockIdx() + 1) / cores - first;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t part = (first + i) % of_token;
      const bool is_key = part >= of_q;
      const int64_t head = (part - is_key * of_q) * most_heads_;
      const int64_t left = (is_key ? layout_.kv_heads : layout_.q_heads) - head;
      const Piece piece{(first + i) / of_token, head,
                        static_cast<uint32_t>(Min(left, int64_t{most_heads_})), is_key};
      slot_ = i % kSlots;
      if (i >= kSlots) AscendC::WaitFlag<HardEvent::MTE3_MTE2>(slot_);
      if (i == 0 && given_.q_weight) LoadWeights();
      Load(piece);
      AscendC::SetFlag<HardEvent::MTE2_V>(slot_);

      AscendC::WaitFlag<HardEvent::MTE2_V>(slot_);
      if (i == 0 && given_.q_weight)
        WidenWeight(Floats(kWeights), GivenWeights(), 2 * width_, norm_);
      CastInOrder(Floats(kValues), Staged(kHeads), piece.heads * width_);
      if (given_.q_weight) Normalise(piece);
      Rotate(piece);
      AscendC::SetFlag<HardEvent::V_MTE3>(slot_);

      AscendC::WaitFlag<HardEvent::V_MTE3>(slot_);
      Store(piece);
      if (i + kSlots < count) AscendC::SetFlag<HardEvent::MTE3_MTE2>(slot_);
    }
    AscendC::PipeBarrier<PIPE_ALL>();
  }

 private:
  struct Piece {
    int64_t token, first_head;
    uint32_t heads;
    bool is_key;
  };

  static constexpr uint32_t kCapacity = 4096, kWidest = 256, kMostHeads = 128, kSlots = 4;
  // Places among UB's floats, and then within each slot that follows them.
  static constexpr uint32_t kValues = 0, kStraight = kCapacity, kCrossed = 2 * kCapacity;
  static constexpr uint32_t kAngles = 3 * kCapacity, kWeights = kAngles + 2 * kWidest;
  static constexpr uint32_t kSums = kWeights + 2 * kWidest, kFactors = kSums + kMostHeads;
  static constexpr uint32_t kFloats = kFactors + kMostHeads * kBlockFloats;
  static constexpr uint32_t kHeads = 0, kV = kCapacity, kTables = 2 * kCapacity;
  static constexpr uint32_t kSlotSize = kTables + 2 * kWidest;
  static_assert(4 * kFloats + sizeof(T) * (kSlots * kSlotSize + 2 * kWidest) <= Arch::UB_SIZE);

  CATLASS_DEVICE Local<float> Floats(uint32_t place) {
    return buffers_.ubBuf.template GetBufferByByte<float>(place * sizeof(float));
  }
  CATLASS_DEVICE Local<T> Halves(uint32_t place) {
    return buffers_.ubBuf.template GetBufferByByte<T>(kFloats * sizeof(float) + place * sizeof(T));
  }
  CATLASS_DEVICE Local<T> Staged(uint32_t place) { return Halves(slot_ * kSlotSize + place); }
  CATLASS_DEVICE Local<T> GivenWeights() { return Halves(kSlots * kSlotSize); }

  template <class V>
  CATLASS_DEVICE static int64_t Read(__gm__ const void* values, int64_t index) {
    AscendC::GlobalTensor<V> tensor;
    tensor.SetGlobalBuffer(static_cast<__gm__ V*>(const_cast<__gm__ void*>(values)));
    return tensor.GetValue(index);
  }

  CATLASS_DEVICE static Operand Rows(__gm__ const T* first, int64_t rows, int64_t columns,
                                     int64_t stride) {
    const auto data = reinterpret_cast<GM_ADDR>(const_cast<__gm__ T*>(first));
    return Operand::Dense<T>(data, 1, rows, columns, stride);
  }

  CATLASS_DEVICE static void Fetch(const Local<T>& to, __gm__ const T* from, uint32_t count) {
    GmToUb(to, Rows(from, 1, count, count), {0, 0, 0, 1, count});
  }

  CATLASS_DEVICE void LoadWeights() {
    Fetch(GivenWeights(), given_.q_weight, width_);
    Fetch(GivenWeights()[width_], given_.k_weight, width_);
  }

  CATLASS_DEVICE void Load(const Piece& piece) {
    const int64_t token = piece.token, column = piece.first_head * width_;
    const uint32_t count = piece.heads * width_;
    if (piece.is_key) {
      Fetch(Staged(kHeads), given_.k + token * layout_.k_stride + column, count);
      Fetch(Staged(kV), given_.v + token * layout_.v_stride + column, count);
    } else {
      Fetch(Staged(kHeads), given_.q + token * layout_.q_stride + column, count);
    }
    const int64_t row =
        given_.positions ? Read<int64_t>(given_.positions, token) : token % layout_.table_rows;
    if (row < 0 || row >= layout_.table_rows) return AscendC::Trap();
    Fetch(Staged(kTables), given_.cos + row * layout_.table_stride, width_);
    if (given_.sin) Fetch(Staged(kTables)[width_], given_.sin + row * layout_.table_stride, width_);
  }

  // Multiplies `columns` of each head by one row for all of them, or by a block for each.
  CATLASS_DEVICE void Multiply(const Local<float>& to, const Local<float>& x,
                               const Local<float>& by, uint32_t columns, uint32_t heads,
                               bool is_by_blocks = false) {
    const auto step = static_cast<uint8_t>(width_ / kBlockFloats);
    const AscendC::BinaryRepeatParams strides(1, 1, !is_by_blocks, step, step, is_by_blocks);
    for (uint32_t first = 0; first < columns; first += kLanes) {
      AscendC::Mul(to[first], x[first], by[is_by_blocks ? 0 : first],
                   uint64_t{Min(kLanes, columns - first)}, static_cast<uint8_t>(heads), strides);
    }
    InOrder();
  }

  CATLASS_DEVICE void Normalise(const Piece& piece) {
    const Local<float> values = Floats(kValues), squares = Floats(kStraight);
    const auto step = static_cast<uint8_t>(width_ / kBlockFloats);
    const uint32_t heads = piece.heads;
    AscendC::Mul(squares, values, values, heads * width_);
    InOrder();
    for (uint32_t first = kLanes; first < width_; first += kLanes) {
      AscendC::Add(squares, squares, squares[first], uint64_t{Min(kLanes, width_ - first)},
                   static_cast<uint8_t>(heads),
                   AscendC::BinaryRepeatParams(1, 1, 1, step, step, step));
      InOrder();
    }
    AscendC::WholeReduceSum(Floats(kSums), squares, static_cast<int32_t>(Min(kLanes, width_)),
                            heads, 1, 1, step);
    InOrder();
    InverseRoots(Floats(kFactors), Floats(kSums), heads, static_cast<int32_t>(width_),
                 norm_.epsilon);
    Multiply(values, values, Floats(kFactors), width_, heads, true);
    if (norm_.rounds) RoundThrough(Staged(kHeads), values, heads * width_);
    Multiply(values, values, Floats(kWeights)[piece.is_key * width_], width_, heads);
  }

  CATLASS_DEVICE void Rotate(const Piece& piece) {
    const uint32_t middle = width_ / 2, heads = piece.heads;
    const Local<float> values = Floats(kValues), straight = Floats(kStraight);
    const Local<float> crossed = Floats(kCrossed), cos = Floats(kAngles), negated = Floats(kSums);
    const Local<float> sin = cos[given_.sin ? width_ : middle];
    const uint32_t second = given_.sin ? middle : 0;
    CastInOrder(cos, Staged(kTables), given_.sin ? 2 * width_ : width_);
    AscendC::Muls(negated, sin, -1.0f, middle);
    Multiply(straight, values, cos, middle, heads);
    Multiply(straight[middle], values[middle], cos[second], middle, heads);
    Multiply(crossed, values[middle], negated, middle, heads);
    Multiply(crossed[middle], values, sin[second], middle, heads);
    AscendC::Add(straight, straight, crossed, heads * width_);
    InOrder();
    CastInOrder(Staged(kHeads), straight, heads * width_);
  }

  // Where a token's first head lies in a cache, or -1 if it has no slot.
  CATLASS_DEVICE int64_t PlaceOf(int64_t token) const {
    const Layout& of = layout_;
    const int64_t index = of.sequence ? token % of.sequence : token;
    if (!of.sequence && index >= of.slots) return -1;
    const int64_t listed = of.slots ? index : 0;
    int64_t slot = index - listed +
                   (of.slot_bytes == 4 ? Read<int32_t>(given_.slots, listed)
                                       : Read<int64_t>(given_.slots, listed));
    if (!of.sequence && slot < 0) return -1;
    const int64_t page = of.sequence ? token / of.sequence : slot / of.page_tokens;
    // As an index of torch's, a negative one counts from the end.
    slot = !of.sequence ? slot % of.page_tokens : slot < 0 ? slot + of.page_tokens : slot;
    if (page < of.pages && slot >= 0 && slot < of.page_tokens) {
      return page * of.page_stride + slot * of.token_stride;
    }
    AscendC::Trap();
    return -1;
  }

  CATLASS_DEVICE void Put(__gm__ T* to, int64_t stride, const Piece& piece, uint32_t from) {
    const uint32_t rows = stride == width_ ? 1 : piece.heads, columns = piece.heads / rows * width_;
    UbToGm(Rows(to + piece.first_head * stride, rows, columns, stride), {0, 0, 0, rows, columns},
           Staged(from));
  }

  CATLASS_DEVICE void Store(const Piece& piece) {
    const int64_t heads = piece.is_key ? layout_.kv_heads : layout_.q_heads;
    if (__gm__ T* out = piece.is_key ? given_.k_out : given_.q_out) {
      Put(out + piece.token * heads * width_, width_, piece, kHeads);
    }
    const int64_t place = piece.is_key ? PlaceOf(piece.token) : -1;
    if (place < 0) return;
    Put(given_.key_cache + place, layout_.head_stride, piece, kHeads);
    Put(given_.value_cache + place, layout_.head_stride, piece, kV);
  }

  Buffers buffers_;
  const Tensors<T>& given_;
  const Layout& layout_;
  const NormSettings norm_;
  const uint32_t width_, most_heads_;
  uint32_t slot_ = 0;
};

}  // namespace npu_inductor::decoding

template <class T>
__global__ __vector__ void rotate_and_cache(
    __gm__ T* q_out, __gm__ T* k_out, __gm__ T* key_cache, __gm__ T* value_cache, __gm__ const T* q,
    __gm__ const T* k, __gm__ const T* v, __gm__ const T* cos, __gm__ const T* sin,
    __gm__ const T* q_weight, __gm__ const T* k_weight, __gm__ const int64_t* positions,
    __gm__ const void* slots, npu_inductor::decoding::Layout layout) {
  using namespace npu_inductor::decoding;
  const Tensors<T> tensors{q_out, k_out, key_cache, value_cache, q,         k,    v,
                           cos,   sin,   q_weight,  k_weight,    positions, slots};
  RotateAndCache<T>(tensors, layout).Run();
}
