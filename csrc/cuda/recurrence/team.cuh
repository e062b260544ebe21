// The two kinds of team. Both give the time loops a class `Team` with these members:
//
//   Team::Shared              its part of shared memory
//   Team::each_job(…, run)    calls run(job) for each job that falls to this block
//   place                     the thread's rows and features
//   send<phase>(turn, sent)   hands the thread's entries of the operands to the team
//   begin_phase<phase>(step)  comes before the phase's first turn
//   multiply<phase>(moment, products, meanwhile)
//                             gives the thread its products, and calls meanwhile() where that
//                             delays them least
//   finish(steps)             ends a job, after a last `send` that nobody multiplies
//
// The two phases have a buffer each, and they alternate. Whoever has received one phase's operands
// knows that every warp has sent them, and so has finished reading the other buffer, which may now
// be overwritten. One wait a phase thus covers both reading too early and writing too early.
#pragma once

#if COOPERATIVE
#include "cuda/recurrence/grid/team.cuh"
#else
#include "cuda/recurrence/cluster/team.cuh"
#endif
