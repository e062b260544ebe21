// The two kinds of team. Both give the time loops a class `Team` with these members:
//
//   Team::Shared              its part of shared memory
//   place                     the thread's rows and features
//   send<phase>(sent)         hands the thread's entries of the operands to the team
//   start()                   follows the first step's first `send` of every turn
//   begin_step()              comes before a step's first `multiply`
//   multiply<phase>(moment, carried, products, meanwhile)
//                             gives the thread its products, and calls meanwhile() where that
//                             delays them least
//   finish(steps)             ends a job, after a last `send` that nobody multiplies
//
// The two phases alternate. Whoever has received one phase's operands knows that every warp has
// sent them, and so has finished reading the other phase's buffer, which may now be overwritten.
// One wait a phase thus covers both reading too early and writing too early.
#pragma once

#if COOPERATIVE
#include "cuda/recurrence/grid/team.cuh"
#else
#include "cuda/recurrence/cluster/team.cuh"
#endif
