// The three passes of the forward in one launch, for any number of windows.
//
// A job is one window of one filter. Its tasks are to split each tile, to convolve each piece, and
// to merge each tile. Step s holds the splits of job s, the pieces of job s − lag and the merges of
// job s − 2·lag, so a task's inputs are nearly always ready when its turn comes. The pieces go
// round a ring of `slots` jobs, which stays in L2.
//
// Blocks draw tasks in order, and a task waits only for earlier ones. Those have been drawn by
// blocks that are running, so the grid cannot deadlock, however few of its blocks run at once.
#include "cuda/conv/output.cuh"
#include "cuda/conv/team.cuh"
#include "cuda/conv/tile.cuh"

using namespace lswm;
using namespace lswm::conv;

using TileWindow = Window<TilePlace, Framing::FRAMING, SHARED>;
static_assert(kTeams == 1 && RowFft::kSize == kPieceSize && RowFft::kWidth == 1);

struct Ring {
  float* pieces;  // [slot, piece, 2m]
  i64 slots, lag;
  u32* counters;  // zero at first: the tasks drawn, and then [job, pass], the tasks finished
};

namespace {

enum Pass { kSplit, kConvolve, kMerge, kPasses };
constexpr u32 kStepTasks = 2 * kTiles + kPieces;

// After the cells, one word of shared memory tells the block its task.
constexpr int kTicketAt = SHARED_BYTES - 16;
static_assert(kTicketAt >= RowFft::kSharedBytes && kTicketAt >= TileFft::kSharedBytes);

struct Task {
  u32 pass, index, job;  // in the first and last steps, the job may not exist

  LSWM_DEVICE Task(u32 ticket, const Ring& ring) {
    const u32 place = ticket % kStepTasks;
    pass = (place >= kTiles) + (place >= kTiles + kPieces);
    index = place - (pass > kSplit) * kTiles - (pass > kConvolve) * kPieces;
    job = ticket / kStepTasks - pass * u32(ring.lag);
  }

  LSWM_DEVICE static u32* finished(const Ring& ring, u32 job, u32 pass) {
    return ring.counters + 1 + job * kPasses + pass;
  }

  // A split waits for its slot, and another task for the pass before its own.
  LSWM_DEVICE void await_inputs(const Ring& ring) const {
    if (pass != kSplit) {
      await_count(finished(ring, job, pass - 1), pass == kMerge ? kPieces : kTiles);
    } else if (job >= ring.slots) {
      await_count(finished(ring, job - ring.slots, kMerge), kTiles);
    }
  }
};

LSWM_DEVICE void convolve(float* piece, u32 thread, const SpectrumShare& f, float skip) {
  const RowFft fft(shared_memory<u8>(), thread);
  float* const own = piece + RowPlace::first(thread);
  Points x;
#pragma unroll
  for (int j = 0; j < kPoints; ++j) {
    const float* const real_part = own + RowPlace::offset(j);
    x[j] = {load_global(real_part), load_global(real_part + kPieceSize)};
  }
  fft.forward<false>(x);
  f.multiply<false>(x, skip);
  fft.inverse(x);
#pragma unroll
  for (int j = 0; j < kPoints; ++j) {
    store_global(own + RowPlace::offset(j), x[j].re);
    store_global(own + RowPlace::offset(j) + kPieceSize, x[j].im);
  }
}

}  // namespace

// Jobs are numbered by filter and then by item, so a filter's spectrum stays in L2 as well.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv_pipeline(Complex* spectra, OwnSkips skips, Gated<ELEMENT> z, Output output,
                  Windows windows, Ring ring, u32 items, u32 jobs) {
  u32* const drawn = shared_memory<u32>() + kTicketAt / sizeof(u32);
  const bool leads = threadIdx.x == 0;
  u32 next = leads ? take_ticket(ring.counters) : 0;
#pragma unroll 1
  while (true) {
    if (leads) {
      store_shared(drawn, next);
      const Task task(next, ring);
      next = take_ticket(ring.counters);  // one ahead, which hides the round trip
      if (task.job < jobs) task.await_inputs(ring);
    }
    __syncthreads();  // the task is known, and its inputs are ready
    const u32 ticket = load_shared(drawn);
    if (ticket >= (jobs + 2 * u32(ring.lag)) * kStepTasks) return;

    const Task task(ticket, ring);
    // As in `Team`, adding a top bit keeps the addresses of all three passes out of the registers.
    const u32 thread = threadIdx.x + (ticket >> 31);
    if (task.job < jobs) {
      const u32 filter = task.job / items, item = task.job % items;
      const u32 slot = task.job % u32(ring.slots);
      if (task.pass == kConvolve) {
        convolve(ring.pieces + (i64{slot} * kPieces + task.index) * 2 * kPieceSize, thread,
                 SpectrumShare(spectra, filter * kPieces + task.index, thread),
                 skips.at(filter, item));
      } else {
        const Tile tile(ring.pieces, slot, task.index, thread);
        TilePoints x;
        if (task.pass == kSplit) {
          TileWindow(windows, filter, item, tile.first).load(x, z);
          tile.split<TileWindow::kReal>(x);
        } else {
          tile.merge(x);
          output.take(TileWindow(windows, filter, item, tile.first), x);
        }
      }
    }
    __syncthreads();  // the task's accesses are over, to memory and to the cells
    add_one_and_release_if(leads && task.job < jobs, Task::finished(ring, task.job, task.pass));
  }
}
