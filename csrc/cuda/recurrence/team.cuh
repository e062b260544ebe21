// The two kinds of team. Both give the time loops a class `Team` with these members:
//
//   Team::Shared             its part of shared memory
//   Team::each_job(…, run)   calls run(job) for each job that falls to this block
//   place                    the thread's row and features
//   send<phase>(operands)    hands the thread's entries of the operands to the team
//   multiply<phase>(n, out)  waits for step n's operands, and gives the thread its products
//   finish(steps)            ends a job, after a last `send` that nobody multiplies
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
