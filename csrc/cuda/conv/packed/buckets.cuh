// Packed documents that the host never sees. sort.cu lists them by the least transform that holds
// each, and every size of transform then gets one launch, which reads how many it has.
#pragma once

#include "cuda/ptx.cuh"

namespace lswm::conv {

constexpr int kLeastLogSize = 6, kMostBuckets = 9;

// What the device finds out about a bucket.
struct alignas(8) Census {
  u32 documents, longest;
};

// What the host plans for a bucket, from shapes alone.
struct Bucket {
  i64 first_document;  // in the table
  i64 teams, parts;    // in a block; and the blocks that share a channel's documents
  i64 first_share;     // of the taps' gradients, in floats
};

struct Buckets {
  i64 used;
  Bucket at[kMostBuckets];
};

}  // namespace lswm::conv
