// Hands each thread's operands to every warp of a block or a cluster, through shared memory and in
// the layout that tensor cores take.
#pragma once

#include "cuda/recurrence/cluster/tiles.cuh"
#include "cuda/recurrence/place.cuh"

namespace lswm {

// Uncoupled warps have four seats. With two octets a warp and at most two rows, each row takes two
// seats' columns instead, so that two lanes share the work of one.
constexpr int kCopies = kCoupled ? 1 : kOctets / kFeatures;
static_assert(kSeats * kCopies == (kCoupled ? 8 : 4));

// Delivers words to every block of the team, which waits for kWords from each thread. In a cluster
// the words count themselves in, so the wait costs one trip between SMs and no cluster barrier.
template <int kWords>
struct alignas(16) Mailbox {
  ByteCounter counter;

  LSWM_DEVICE void open() {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) initialise(&counter);
    }
  }

  template <int N>
  LSWM_DEVICE void deliver(Vector<u32, N>* to, Vector<u32, N> words) {
    if constexpr (CLUSTER > 1) {
      static_assert(N == 1);
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank) send_to_block(rank, to->at, words.at[0], &counter);
    } else {
      store_shared(to, words);
    }
  }

  LSWM_DEVICE void await(u32 round) {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) expect_bytes(&counter, kWords * kTeamThreads * sizeof(u32));
      await_round(&counter, round);
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};

// 16-bit operands. A band's two operands are one word, and the words of a feature's four rows are
// one row of the matrix that the band multiplies.
template <int kOperands>
class PairExchange {
  static constexpr int kPairs = (kOperands + 1) / 2;
  using Words = Vector<u32, kCopies>;

 public:
  static constexpr int kLoads = kPairs;  // bands with columns of their own
  Mailbox<kPairs * kFeatures> mailbox;

  LSWM_DEVICE void send(const Place& place, const float (&operands)[kFeatures][kOperands]) {
#pragma unroll
    for (int i = 0; i < kFeatures * kPairs; ++i) {
      const int j = i / kPairs, pair = i % kPairs;
      const u32 word =
          round_pair<Half>(operands[j][2 * pair], operands[j][min(2 * pair + 1, kOperands - 1)]);
      Words copies;
#pragma unroll
      for (u32& copy : copies.at) copy = word;
      mailbox.deliver(&pairs_[pair][swizzled(place.feature + j)][place.seat], copies);
    }
  }

  LSWM_DEVICE void receive(u32 round) { mailbox.await(round); }

  // Features 32n to 32n + 31, for two tiles of a band.
  LSWM_DEVICE Vector<u32, 4> columns(int band, int n) const {
    return load_matrices<true>(pairs_[band][32 * n + swizzled(threadIdx.x % 32)]);
  }

 private:
  // A warp that stores every second feature then meets each bank once.
  LSWM_DEVICE static u32 swizzled(u32 feature) { return feature ^ (kFeatures == 2 && feature & 8); }

  Words pairs_[kPairs][kWidth][kSeats];
};

// 16-bit operands for coupled warps. A thread's two features of one operand are a word.
template <int kOperands>
class CoupledExchange {
 public:
  static constexpr int kLoads = 2;
  Mailbox<kOperands> mailbox;

  LSWM_DEVICE void send(const Place& place, const float (&operands)[kFeatures][kOperands]) {
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
      const u32 word = round_pair<Half>(operands[0][i], operands[kFeatures - 1][i]);
      mailbox.deliver(&rows_[i][place.seat][place.feature / 2], {{word}});
    }
  }

  LSWM_DEVICE void receive(u32 round) { mailbox.await(round); }

  LSWM_DEVICE Vector<u32, 4> columns(int band, int n) const {
    const u32 operand = min(2 * band + threadIdx.x / 32 % 2, kOperands - 1u);
    return load_matrices<false>(rows_[operand][threadIdx.x % 8] + 16 * n +
                                threadIdx.x % 32 / 8 * 4);
  }

 private:
  Vector<u32, 1> rows_[kOperands][kSeats][kWidth / 2 + 4];  // padded onto banks of their own
};

// fp32 operands. They arrive whole, because a vector's scale depends on all of its features. Each
// block then splits them, a warp to a vector, behind a barrier of its own. With TF32, a band's two
// columns are the high parts of two operands.
template <int kOperands>
class SplitExchange {
  static constexpr int kRun = kWidth < 128 ? kWidth / 32 : 4;  // values that a lane moves at once
  static constexpr int kRuns = kWidth / 32 / kRun;

 public:
  static constexpr int kLoads = kFp32 ? kOperands : (kOperands + 1) / 2;
  Mailbox<kOperands * kFeatures> mailbox;

  LSWM_DEVICE void send(const Place& place, const float (&operands)[kFeatures][kOperands]) {
#pragma unroll
    for (int n = 0; n < kFeatures * kOperands; ++n) {
      const int j = n / kOperands, i = n % kOperands;
      const u32 word = __float_as_uint(operands[j][i]);
      mailbox.deliver(&whole_[i][place.seat][place.feature + j], {{word}});
    }
  }

  LSWM_DEVICE void receive(u32 round) {
    mailbox.await(round);
#pragma unroll
    for (int first = 0; first < kOperands * kSeats; first += THREADS / 32) {
      const u32 vector = first + threadIdx.x / 32;
      const bool all_warps = first + THREADS / 32 <= kOperands * kSeats;
      if (all_warps || vector < kOperands * kSeats) split(vector / kSeats, vector % kSeats);
    }
    __syncthreads();
  }

  LSWM_DEVICE Vector<u32, 4> columns(int band, int n) const {
    const u32 column = threadIdx.x % 8, feature = 32 * n + threadIdx.x % 32 / 8 * 8;
    return load_matrices<false>(&parts_[band][column / 2 / kCopies][column % 2][feature]);
  }

  LSWM_DEVICE float scale(const Place& place, int matrix) const {
    return load_shared(&scales_[min(matrix, kOperands - 1)][place.seat]);
  }

 private:
  LSWM_DEVICE void split(u32 operand, u32 seat) {
    using Run = Vector<float, kRun>;
    using Parts = Packed<f16, kRun>;
    const u32 lane = threadIdx.x % 32;
    Run runs[kRuns];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = load_shared(reinterpret_cast<Run*>(whole_[operand][seat]) + 32 * i + lane);
#pragma unroll
      for (float value : runs[i].at) largest = fmaxf(largest, fabsf(value));
    }
    const Splitter splitter(largest_in_warp(largest));
    auto& columns = parts_[kFp32 ? operand : operand / 2][seat];
    const auto run_of = [&](u32 column) {
      return reinterpret_cast<Parts*>(columns[column]) + lane;
    };
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      Parts high, low;
      splitter.split(runs[i].at, high, low);
      store_shared(run_of(kFp32 ? 0 : operand % 2) + 32 * i, high);
      if (kFp32) store_shared(run_of(1) + 32 * i, low);
      if (kTf32 && kOperands == 3 && operand == 2)
        store_shared(run_of(1) + 32 * i, high);  // Wi's u
    }
    if (lane == 0) store_shared(&scales_[operand][seat], splitter.scale());
  }

  // The padding moves each row to banks of its own.
  Vector<u32, 1> whole_[kOperands][kSeats][kWidth + 8 * kOctets];
  f16 parts_[kLoads][kSeats][2][kWidth + 8];
  float scales_[kOperands][4];
};

template <int kOperands>
using Exchange = Select<kScaled, SplitExchange<kOperands>,
                        Select<kCoupled, CoupledExchange<kOperands>, PairExchange<kOperands>>>;

}  // namespace lswm
