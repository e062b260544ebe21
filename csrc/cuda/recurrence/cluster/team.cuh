// A team of one block, or of one cluster. It runs one job, of up to eight rows.
//
// Each warp multiplies its own output features by the whole width, so its sums need no further
// exchange: lane (g, c) receives all six products for feature g of each octet, in seat c. Coupled
// warps each find half of the products for seats 2c and 2c + 1, and swap to keep one seat each.
#pragma once

#include "cuda/recurrence/cluster/exchange.cuh"
#include "cuda/recurrence/weights.cuh"

namespace lswm {

static_assert(THREADS * CLUSTER == kTeamThreads);

class Team {
 public:
  struct Shared {
    Exchange<kOperandsIn<kCellPhase>> cell;
    Exchange<kOperandsIn<kOutputPhase>> output;
    Vector<float, 4> swapped[kCoupled ? THREADS : 1];
  };

  const Place place;

  LSWM_DEVICE Team(Shared& shared, const Workspace& workspace, const Sizes& sizes)
      : place(sizes, blockIdx.x / CLUSTER,
              kCoupled ? threadIdx.x % 4 * 2 + is_second() : threadIdx.x % 4 / kCopies,
              kCoupled ? coupled_feature_of(thread() / 32, threadIdx.x % 32 / 4)
                       : feature_of(thread() / 32, own_octet(), threadIdx.x % 32 / 4)),
        shared_(shared),
        weights_(workspace, place.head, thread()) {
    if constexpr (kScaled) {
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) {
        LSWM_EACH_FEATURE(j) {
          scales_[j][m] = load_global(row_scale(workspace, place.head, m, place.feature + j));
        }
      }
    }
    if constexpr (CLUSTER > 1) {
      shared.cell.mailbox.open();
      shared.output.mailbox.open();
      sync_cluster();  // no block may send before every mailbox is open
    }
  }

  template <Phase kPhase>
  LSWM_DEVICE void send(const Sent<kPhase>& operands) {
    exchange<kPhase>().send(place, operands);
  }

  LSWM_DEVICE void start() {}
  LSWM_DEVICE void begin_step() {}

  template <Phase kPhase, class Carried, class Meanwhile>
  LSWM_DEVICE void multiply(Moment now, const Carried&, Products& products, Meanwhile meanwhile) {
    constexpr int kCount = kMatricesIn<kPhase>, kOwnBands = kCount / kMatricesPerBand;
    constexpr int kFirstBand = kFirstPosition<kPhase> / kMatricesPerBand;
    // An mma waits for the one before it in its chain, so with few bands each has two chains.
    constexpr int kChains = kOwnBands * kOctets < 4 ? 2 : 1;
    auto& source = exchange<kPhase>();
    if (CLUSTER > 1) meanwhile();  // while the operands travel between SMs
    source.receive(now.step);

    float sums[kOwnBands][kOctets][kChains][4] = {};
#pragma unroll
    for (int n = 0; n < kWidth / 32; ++n) {
      Vector<u32, 4> columns[kOwnBands];
#pragma unroll
      for (int band = 0; band < kOwnBands; ++band) {
        columns[band] = band < source.kLoads ? source.columns(band, n) : columns[source.kLoads - 1];
      }
#pragma unroll
      for (int k = 2 * n; k < 2 * n + 2; ++k) {
#pragma unroll
        for (int band = 0; band < kOwnBands; ++band) {
          const u32* b = &columns[band].at[k % 2 * 2];
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            const Tile tile = weights_.tile(tile_index(k, kFirstBand + band, octet));
            mma<Half>(sums[band][octet][k % kChains], tile, b[0], b[1]);
          }
        }
      }
    }
    if (CLUSTER == 1) meanwhile();  // while the last mma ends
    if constexpr (kCoupled) return swap_with_partner<kPhase>(sums, products);

    LSWM_EACH_FEATURE(j) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int band = i / kMatricesPerBand;
        const auto total = [&](int corner) {
          const auto of_chain = [&](int chain) {
            return own_octet() ? sums[band][kOctets - 1][chain][corner]
                               : sums[band][j][chain][corner];
          };
          return kChains == 1 ? of_chain(0) : of_chain(0) + of_chain(kChains - 1);
        };
        const Matrix matrix = matrix_at(kFirstPosition<kPhase> + i);
        // Low by low is below fp32's precision.
        float product = kFp32 ? total(0) + (total(1) + total(2)) : total(i % 2 ? 3 : 0);
        if constexpr (kScaled) product = product * scales_[j][matrix] * source.scale(place, i);
        products[j][matrix] = product;
      }
    }
  }

  // A block must not exit while words are on their way to it, or from it.
  LSWM_DEVICE void finish(int steps) {
    if constexpr (CLUSTER > 1) {
      exchange<kBackward ? kOutputPhase : kCellPhase>().mailbox.await(steps);
      sync_cluster();
    }
  }

 private:
  LSWM_DEVICE static u32 thread() { return blockIdx.x % CLUSTER * THREADS + threadIdx.x; }
  LSWM_DEVICE static int own_octet() { return threadIdx.x % kCopies; }  // of its first feature
  LSWM_DEVICE static bool is_second() { return threadIdx.x / 32 % 2; }  // of two coupled warps

  // The next phase's wait comes between this reading of `swapped` and the next writing.
  template <Phase kPhase, int kOwnBands, int kChains>
  LSWM_DEVICE void swap_with_partner(const float (&sums)[kOwnBands][kOctets][kChains][4],
                                     Products& products) {
    static_assert(kChains == 2);
    using Values = Vector<float, 2 * kOwnBands>;
    Values kept, given;
#pragma unroll
    for (int i = 0; i < 2 * kOwnBands; ++i) {
      const auto& chains = sums[i / 2][0];
      const float even = chains[0][i % 2 * 2] + chains[kChains - 1][i % 2 * 2];
      const float odd = chains[0][i % 2 * 2 + 1] + chains[kChains - 1][i % 2 * 2 + 1];
      kept.at[i] = is_second() ? odd : even, given.at[i] = is_second() ? even : odd;
    }
    Values* swapped = reinterpret_cast<Values*>(shared_.swapped);
    store_shared(swapped + threadIdx.x, given);
    sync_two_warps(threadIdx.x / 64);  // the partner's sums are in place
    const Values taken = load_shared(swapped + (threadIdx.x ^ 32));
#pragma unroll
    for (int i = 0; i < 2 * kOwnBands; ++i) {
      const int position = kFirstPosition<kPhase> + i / 2 * 2;
      float* own = products[i % kFeatures];
      own[matrix_at(position)] = is_second() ? taken.at[i] : kept.at[i];
      own[matrix_at(position + 1)] = is_second() ? kept.at[i] : taken.at[i];
    }
  }

  template <Phase kPhase>
  LSWM_DEVICE auto& exchange() {
    if constexpr (kPhase == kCellPhase) {
      return shared_.cell;
    } else {
      return shared_.output;
    }
  }

  Shared& shared_;
  const Weights<kTiles, kTeamThreads> weights_;
  float scales_[kFeatures][kMatrices];
};

}  // namespace lswm
