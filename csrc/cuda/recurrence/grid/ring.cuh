// How a grid's operands reach the other blocks: through a ring of buffers in L2, with no barrier.
//
// Each word is its own flag. It holds `kEmptyWord` until its operands are stored, and a reader that
// finds it empty reads it again (as in Zhu et al., arXiv 1804.10223). Each turn of each phase takes
// the next buffer, and a team's ring holds at least R whole steps. The launch code fills it with
// empty words before each launch. The one thread that writes a word for step n empties it again in
// step n + 1, during the same phase and turn.
//
// It needs a cooperative launch, which runs all blocks at once. The terms below are those of the
// PTX manual's "Memory Consistency Model".
//
// 1. No race. Every access to the ring is relaxed, at gpu scope, and to whole 32-bit words; a
//    vector counts as its words. So any two that overlap are morally strong, and a read returns one
//    whole write. A word has one writer, so its writes are in coherence order as in program order.
//
// 2. Operands never look empty. `kEmptyWord` is a NaN in every dtype, and `send` turns that one
//    pattern into another NaN. Every other value, -0 included, travels as it is.
//
// 3. No word is emptied while it is needed. A block empties a word of phase P only after it has
//    used the words that every block sent for the phase after P, in the same turn. A block sends
//    those after a __syncthreads, which each of its warps reaches only once it holds all its words
//    of phase P. A read that returned the emptying would therefore keep that very write from being
//    made, since a reader waits while its word is empty. Nor can a read for step n return a later
//    lap's operands. It precedes its block's fence (see 4) in some step s <= n + K, the writer's
//    block acquires that by step s + K <= n + R - 2, and the word is written again no earlier than
//    in step n + R - 1. "Causality" forbids a read to return a write that it precedes.
//
// 4. No read for step n + R or later returns step n's operands. Relaxed accesses would allow that,
//    so every thread runs fence.acq_rel.gpu at the start of each K-th step, with R >= 2 K + 2. The
//    emptying precedes the start of step n + 2, so it precedes the writer's fence in some step
//    s <= n + K + 1. After that fence the writer stores a word for the second phase of step s: a
//    release pattern. In every block some thread reads that word, and then runs the fence of step
//    s + K <= n + R - 1: an acquire pattern. A __syncthreads follows, before any thread of that
//    block reads for step n + R. So the emptying precedes that read in causality order, and
//    "Causality" forbids the read to return an earlier write.
//
// `await_senders` polls one word of each block. That orders nothing, and nothing above rests on
// it. It only makes it rare that a warp's loads come too early; team.cuh deals with those that do.
#pragma once

#include "cuda/recurrence/grid/tiles.cuh"
#include "cuda/recurrence/place.cuh"

namespace lswm {

// A buffer is [4 operands, chunks, seats, words of a chunk], so what a warp loads is contiguous.
// With TF32, [4 operands, blocks, seats] scales follow, and room for a warp to load past their end.
constexpr u32 kChunkWords = 16, kFeaturesPerWord = kChunkFeatures / kChunkWords;
constexpr u32 kOperandWords = kChunks * kSeats * kChunkWords;
constexpr u32 kScaleWords = kTeamBlocks * kSeats;
constexpr u32 kBufferWords = 4 * kOperandWords + kTf32 * (4 * kScaleWords + 32);

LSWM_DEVICE u32 word_of(u32 seat, u32 feature) {
  const u32 chunk = feature / kChunkFeatures;
  return (chunk * kSeats + seat) * kChunkWords +
         place_in_chunk(feature % kChunkFeatures) / kFeaturesPerWord;
}

LSWM_DEVICE u32 scale_word_of(u32 operand, u32 block, u32 seat) {
  return 4 * kOperandWords + operand * kScaleWords + block * kSeats + seat;
}

LSWM_DEVICE u32 teams_first_word(const Sizes& sizes) {
  return blockIdx.x / kTeamBlocks * u32(sizes.ring_buffers) * kBufferWords;
}

constexpr Phase kFirstPhase = kBackward ? kOutputPhase : kCellPhase;

class Ring {
 public:
  LSWM_DEVICE Ring(const Workspace& workspace, const Sizes& sizes, const Place& place)
      : sizes_(sizes),
        data_(workspace.rings),
        own_word_(held_in_register(first_word_of(place, sizes))),
        own_scale_word_(kTf32 ? held_in_register(scale_word_for(place, sizes)) : kNoWord),
        polled_word_(held_in_register(polled_word_of(sizes))),
        current_(-turns_of(sizes)),
        steps_to_fence_(sizes.steps_per_fence) {}

  // A word of the buffer that is being multiplied, or of one that lies `ahead` of that.
  LSWM_DEVICE u32 index_of(u32 word, int ahead = 0) const {
    return ((current_ + ahead) & (u32(sizes_.ring_buffers) - 1)) * kBufferWords + word;
  }
  LSWM_DEVICE u32* at(u32 index) const { return data_ + index; }

  // Operand 0 goes last, since that is the one which `await_senders` polls.
  template <Phase kPhase>
  LSWM_DEVICE void send(const Sent<kPhase>& given) {
    Sent<kPhase> operands;
    memcpy(operands, given, sizeof operands);
    if constexpr (kTf32) scale_and_send_scales<kPhase>(operands[0]);
    u32* first = at(index_of(own_word_, turns_of(sizes_)));
#pragma unroll
    for (int i = (kOperandsIn<kPhase> - 1) / kStride * kStride; i >= 0; i -= kStride) {
      const u32 word = min(word_from<kPhase>(operands, i), kEmptyWord - 1);
      store_relaxed_if(writes<kPhase>(i), first + i * kOperandWords, word);
    }
    ++current_;
  }

  template <Phase kPhase>
  LSWM_DEVICE void empty_last_steps_words() const {
    u32* first = at(index_of(own_word_, -2 * turns_of(sizes_)));
#pragma unroll
    for (int i = 0; i < kOperandsIn<kPhase>; i += kStride) {
      store_relaxed_if(writes<kPhase>(i), first + i * kOperandWords, kEmptyWord);
    }
    if constexpr (kTf32) store_scale<kPhase>(-2 * turns_of(sizes_), kEmptyWord);
  }

  LSWM_DEVICE void begin_step() {
    if (--steps_to_fence_ > 0) return;
    steps_to_fence_ = sizes_.steps_per_fence;
    fence_gpu();
  }

  // A first poll for `await_senders`, whose result can arrive during other work.
  LSWM_DEVICE u32 glance(int ahead) const { return load_relaxed_if(polls(), polled(ahead)); }

  // Its __syncthreads also ends the reading of the last partial sums.
  LSWM_DEVICE void await_senders(int ahead, u32 glanced = polls() ? kEmptyWord : 0) const {
    if (glanced == kEmptyWord) await_word(polled(ahead), glanced);
    __syncthreads();
  }

 private:
  // With one 16-bit feature each, two neighbours make up a word. The even one stores the words of
  // the even operands.
  static constexpr bool kSharesWords = kFeatures < kFeaturesPerWord;
  static constexpr int kStride = kSharesWords ? 2 : 1;
  static constexpr u32 kNoWord = ~0u;
  LSWM_DEVICE static bool is_odd() { return kSharesWords && threadIdx.x % 2; }

  // Each seat that `OperandLoads` reads must be written, even if it has no row.
  LSWM_DEVICE static bool is_read(const Place& place, const Sizes& sizes) {
    return place.seat < kSeats && place.seat % 8 < sizes.rows_per_turn;
  }

  LSWM_DEVICE static u32 first_word_of(const Place& place, const Sizes& sizes) {
    const u32 word = word_of(place.seat, place.feature) + is_odd() * kOperandWords;
    return is_read(place, sizes) ? teams_first_word(sizes) + word : kNoWord;
  }

  // A seat's i-th thread stores the scale of operand i. A scale is a power of two, never a NaN.
  LSWM_DEVICE static u32 own_operand() { return threadIdx.x % kBlockFeatures; }
  LSWM_DEVICE static u32 scale_word_for(const Place& place, const Sizes& sizes) {
    const u32 word = scale_word_of(own_operand(), blockIdx.x % kTeamBlocks, place.seat);
    return is_read(place, sizes) ? teams_first_word(sizes) + word : kNoWord;
  }

  template <Phase kPhase>
  LSWM_DEVICE void store_scale(int ahead, u32 word) const {
    const bool stores = own_scale_word_ != kNoWord && own_operand() < kOperandsIn<kPhase>;
    store_relaxed_if(stores, at(index_of(own_scale_word_, ahead)), word);
  }

  template <Phase kPhase>
  LSWM_DEVICE void scale_and_send_scales(float (&operands)[kOperandsIn<kPhase>]) const {
    static_assert(!kTf32 || kFeatures == 1);
    const bool second_seat = kBlockFeatures == 16 && threadIdx.x % 32 >= 16;  // of the warp
    float own_scale = 0.0f;
#pragma unroll
    for (int i = 0; i < kOperandsIn<kPhase>; ++i) {
      float largest = largest_in_warp(second_seat ? 0.0f : operands[i]);
      if constexpr (kBlockFeatures == 16) {
        const float of_second = largest_in_warp(second_seat ? operands[i] : 0.0f);
        largest = second_seat ? of_second : largest;
      }
      const Splitter splitter(largest);
      operands[i] = splitter.scaled(operands[i]);
      own_scale = i == 0 || own_operand() == i ? splitter.scale() : own_scale;
    }
    store_scale<kPhase>(turns_of(sizes_), __float_as_uint(own_scale));
  }

  template <Phase kPhase>
  LSWM_DEVICE bool writes(int i) const {
    return own_word_ != kNoWord && !(i + kStride > kOperandsIn<kPhase> && is_odd());
  }

  template <Phase kPhase>
  LSWM_DEVICE static u32 word_from(const Sent<kPhase>& operands, int i) {
    if constexpr (kFp32) {
      return __float_as_uint(operands[0][i]);
    } else if constexpr (!kSharesWords) {
      return round_pair<Operand>(operands[0][i], operands[kFeatures - 1][i]);
    } else {
      const int next = min(i + 1, kOperandsIn<kPhase> - 1);
      const u32 own = round_pair<Operand>(operands[0][i], operands[0][next]);
      return __byte_perm(own, __shfl_xor_sync(~0u, own, 1), is_odd() ? 0x3276 : 0x5410);
    }
  }

  // Thread b polls the last seat of block b.
  LSWM_DEVICE static bool polls() { return threadIdx.x < kTeamBlocks; }
  LSWM_DEVICE static u32 polled_word_of(const Sizes& sizes) {
    const u32 seat = u32(sizes.rows_per_turn) - 1;
    return teams_first_word(sizes) + word_of(seat, threadIdx.x * kBlockFeatures);
  }
  LSWM_DEVICE const u32* polled(int ahead) const { return at(index_of(polled_word_, ahead)); }

  const Sizes& sizes_;
  u32* data_;
  u32 own_word_, own_scale_word_, polled_word_;
  u32 current_;  // counts buffers; each `send` fills the one that lies a phase ahead
  int steps_to_fence_;
};

}  // namespace lswm
