// Lists each bucket's documents in the order in which they lie, which fixes the order of every sum.
//
// A block takes one bucket, and a thread one stretch of the flattened `resets`. A thread answers
// for the documents that begin in its stretch: first it counts them, and then it writes them.
#include "cuda/conv/packed/buckets.cuh"
#include "cuda/conv/window.cuh"

using namespace lswm;
using namespace lswm::conv;

namespace {

using Sixteen = Vector<u32, 4>;

// Shared memory holds a word for each thread in each of these.
enum Column { kFirstStart, kDocuments, kLongest, kColumns };
static_assert(SHARED_BYTES == kColumns * THREADS * sizeof(u32));

LSWM_DEVICE u32* word(Column column, u32 thread) {
  return shared_memory<u32>() + column * THREADS + thread;
}

struct Stretch {
  const u8* resets;
  u32 length, total, begin, end;

  // Calls visit(begin, end) for each document that has its successor in the stretch. Returns where
  // the first and the last document begin, or `total` if none does.
  template <class Visit>
  LSWM_DEVICE Vector<u32, 2> each_inner_document(Visit visit) const {
    u32 first = total, last = total;
#pragma unroll 1
    for (u32 at = begin; at < end; at += 16) {
      u32 position = at % length;
      if (position && position + 16 <= length) {  // most sixteens hold no start
        const Sixteen bytes = load_global(reinterpret_cast<const Sixteen*>(resets + at));
        if (!(bytes.at[0] | bytes.at[1] | bytes.at[2] | bytes.at[3])) continue;
      }
#pragma unroll 1
      for (u32 start = at; start < min(at + 16, end); ++start) {
        if (position == 0 || load_global(resets + start)) {
          if (last < total) visit(last, start);
          first = min(first, start), last = start;
        }
        position = position + 1 < length ? position + 1 : 0;
      }
    }
    return {{first, last}};
  }
};

LSWM_DEVICE bool is_in_bucket(u32 positions) {
  const u32 size = 1 << (kLeastLogSize + blockIdx.x);
  return positions <= size && (blockIdx.x == 0 || positions > size / 2);
}

}  // namespace

// `resets` is contiguous and aligned to 16 bytes, and has `total` bytes in rows of `length`.
extern "C" __global__ void __launch_bounds__(THREADS)
    conv_packed_sort(const u8* resets, u32 length, u32 total, Buckets buckets, Document* table,
                     Census* census) {
  const u32 each = (total + 16 * THREADS - 1) / (16 * THREADS) * 16;
  const u32 busy = (total + each - 1) / each, begin = threadIdx.x * each;
  const Stretch stretch = {resets, length, total, begin, min(begin + each, total)};

  u32 documents = 0, longest = 0;
  const auto count = [&](u32 begin, u32 end) {
    if (is_in_bucket(end - begin)) ++documents, longest = max(longest, end - begin);
  };
  const Vector<u32, 2> starts = stretch.each_inner_document(count);
  const u32 last_begin = starts.at[1];
  store_shared(word(kFirstStart, threadIdx.x), starts.at[0]);
  __syncthreads();  // each stretch's first start is known

  u32 last_end = total;
  if (last_begin < total) {
    for (u32 later = threadIdx.x + 1; later < busy && last_end == total; ++later) {
      last_end = load_shared(word(kFirstStart, later));
    }
    count(last_begin, last_end);
  }
  store_shared(word(kDocuments, threadIdx.x), documents);
  store_shared(word(kLongest, threadIdx.x), longest);
  __syncthreads();  // each stretch's count is known

  if (threadIdx.x >= busy) return;
  u32 earlier = 0;
  for (u32 thread = 0; thread < threadIdx.x; ++thread) {
    earlier += load_shared(word(kDocuments, thread));
    longest = max(longest, load_shared(word(kLongest, thread)));
  }
  if (threadIdx.x == busy - 1) store_global(census + blockIdx.x, {earlier + documents, longest});
  if (!documents) return;

  Document* next = table + earlier;
#pragma unroll
  for (int bucket = 0; bucket < kMostBuckets; ++bucket) {
    if (bucket == blockIdx.x) next += buckets.at[bucket].first_document;
  }
  const auto write = [&](u32 begin, u32 end) {
    const int sample = begin / length, first = begin % length;
    if (is_in_bucket(end - begin)) store_global(next++, {sample, first, first + int(end - begin)});
  };
  stretch.each_inner_document(write);
  write(last_begin, last_end);
}
