// Cuts a call's rows into documents and windows, and sorts the windows by how they are convolved.
//
// A document's treatment follows from its own length and the kernel's, and from nothing else in the
// batch. So its results have the same bits whatever lies around it, and its cost follows its
// length.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "../simd.h"
#include "conv.h"

namespace lswm::conv {

// How many earlier and later positions an output reads.
struct Reach {
  int64_t behind, ahead;

  int64_t taps() const { return behind + 1 + ahead; }
  int64_t longer() const { return std::max(behind, ahead); }
  Reach within(int64_t length) const {
    return {std::min(behind, length - 1), std::min(ahead, length - 1)};
  }
};

// A stretch of one document that is convolved in one go. Without resets, a row is one document.
struct Window {
  int64_t sample;
  Range document;
  Range own;    // the positions whose results it writes
  bool slides;  // it also reads around those: its neighbours' positions, or the row's other end

  bool begins_document() const { return own.begin == document.begin; }
};

// The windows that share a size of transform, and so a spectrum of the taps.
struct Bucket {
  static constexpr int64_t kDirect = 0;

  int64_t size;  // in complex points, or kDirect
  Reach reach;   // of the taps that fit this size
  int64_t longest_document = 0;
  std::vector<Window> windows = {};
};

class Plan {
 public:
  // Up to these, a sum of products is quicker than a transform.
  static constexpr int64_t kDirectTaps = 16, kDirectLength = 48;
  static constexpr int64_t kDirectHop = 1024;  // keeps a direct window's operands in L1

  Plan(const ConvCall& call, int64_t smallest_size)
      : reach_{call.operands.kernel.length - 1, call.operands.reverse_kernel.length},
        circular_(call.circular),
        smallest_size_(smallest_size) {
    for (int64_t sample = 0; sample < call.batch; ++sample) {
      const uint8_t* const resets = call.resets ? call.resets + sample * call.length : nullptr;
      for (int64_t begin = 0, end; begin < call.length; begin = end) {
        end = resets ? next_reset(resets, {begin + 1, call.length}) : call.length;
        add(sample, {begin, end});
      }
    }
  }

  bool has_few_taps() const { return reach_.taps() <= kDirectTaps; }

  // Of the taps that any document meets.
  Reach used_reach() const {
    int64_t longest = 0;
    for (const Bucket& bucket : buckets) longest = std::max(longest, bucket.longest_document);
    return reach_.within(longest);
  }

  std::vector<Bucket> buckets;
  int64_t windows = 0;

 private:
  struct Choice {
    int64_t size, hop;
    bool slides;
  };

  // As in torch, any byte but 0 is true.
  static int64_t next_reset(const uint8_t* resets, Range positions) {
    int64_t at = positions.begin;
    for (uint64_t eight; at + 8 <= positions.end; at += 8) {
      std::memcpy(&eight, resets + at, 8);
      if (eight) break;
    }
    while (at < positions.end && !resets[at]) ++at;
    return at;
  }

  void add(int64_t sample, Range document) {
    if (document.size() != last_length_) last_choice_ = choose(last_length_ = document.size());
    const auto [size, hop, slides] = last_choice_;
    Bucket& bucket = bucket_for(size);
    bucket.longest_document = std::max(bucket.longest_document, document.size());
    for (int64_t begin = document.begin; begin < document.end; begin += hop, ++windows) {
      bucket.windows.push_back(
          {sample, document, {begin, std::min(begin + hop, document.end)}, slides});
    }
  }

  Choice choose(int64_t length) const {
    if (has_few_taps() || length <= kDirectLength) {
      return {Bucket::kDirect, kDirectHop, circular_ || length > kDirectHop};
    }
    Choice best{};
    for (int64_t size = smallest_size_;; size = next_size(size)) {
      const auto consider = [&](Choice choice) {
        if (!best.size || cost(choice, length) < cost(best, length)) best = choice;
      };
      // Where the taps reach beyond the document's ends, they must meet zeros.
      const bool holds_all_taps = reach_.longer() < size;
      if (!circular_ &&
          (length <= size || (holds_all_taps && length + reach_.longer() <= 2 * size))) {
        consider({size, length, false});
        return best;
      }
      if (holds_all_taps) {  // overlap-save
        const int64_t hop = 2 * size - reach_.behind - reach_.ahead;
        consider({size, hop, true});
        if (hop >= length) return best;
      }
    }
  }

  // In proportion to the time taken. Beyond a few thousand points, a transform outgrows L1.
  static double cost(Choice choice, int64_t length) {
    const double levels = std::log2(choice.size);
    const double per_point = 4 + levels + std::max(0.0, levels - 10);
    // The backward pass transforms a sliding window's input twice. The taps need transforms too.
    return (ceil_div(length, choice.hop) * (choice.slides ? 1.25 : 1) + 0.25) * choice.size *
           per_point;
  }

  // Sizes are 1, 3 or 5 times a power of two, so at most a quarter of a transform is padding.
  int64_t next_size(int64_t size) const {
    const int64_t power = int64_t{1} << (63 - __builtin_clzll(size));
    for (const int64_t next : {power + power / 4, power + power / 2}) {
      if (next > size && next % smallest_size_ == 0) return next;
    }
    return 2 * power;
  }

  Bucket& bucket_for(int64_t size) {
    for (Bucket& bucket : buckets) {
      if (bucket.size == size) return bucket;
    }
    const int64_t direct_length = std::max(kDirectTaps, kDirectLength);
    buckets.push_back({size, reach_.within(size == Bucket::kDirect ? direct_length : size)});
    return buckets.back();
  }

  const Reach reach_;
  const bool circular_;
  const int64_t smallest_size_;
  int64_t last_length_ = 0;
  Choice last_choice_{};
};

}  // namespace lswm::conv
