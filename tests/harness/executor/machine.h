// The state of a launch: its program, and the warps and blocks that are resident.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Fault = std::runtime_error;
using Register = std::array<u64, 32>;  // by lane; an instruction ignores the bits beyond its type
using Lanes = u32;

constexpr Lanes kWholeWarp = ~0u;
constexpr u32 kSharedBase = 1024;  // the address of a block's dynamic shared memory
#define EACH_LANE(l, lanes) \
  for (u32 l, rest = lanes; rest && (l = __builtin_ctz(rest), true); rest &= rest - 1)

struct Step;
using Behaviour = std::function<void(Step&)>;

struct Instruction {
  Behaviour run;
  std::vector<int> operands;  // a register's index, or ~ a constant's
  int guard;
  bool guard_value, collective = false;  // a collective one waits for the whole warp
  std::string text;                      // with its place in the source
};

// A vector clock. An agent is a warp or an mbarrier, and its time is cut into epochs. Whoever holds
// a clock is ordered after all that each agent did before the epoch that the clock names.
struct Clock : std::vector<u32> {
  u32 of(u32 agent) const { return agent < size() ? (*this)[agent] : 0; }
  void raise(u32 agent, u32 epoch) {
    resize(std::max<size_t>(size(), agent + 1));
    (*this)[agent] = std::max(of(agent), epoch);
  }
  void join(const Clock& other) {
    resize(std::max(size(), other.size()));
    std::transform(other.begin(), other.end(), begin(), begin(),
                   [](u32 a, u32 b) { return std::max(a, b); });
  }
};

enum Scope { kBlock, kCluster, kGpu, kScopes };

struct Access {
  u32 agent, epoch;  // agents are numbered through the whole launch
  Lanes lanes;
  u16 bytes;  // a mask
  u8 strong;  // the size of each scalar if it is atomic, relaxed, acquire or release; or else 0
  const Instruction* by;
  bool relaxed_store = false;
  const Clock* released = nullptr;  // by the fence before a relaxed store
};

// The accesses to 16 bytes that a later one could race with.
struct History {
  std::vector<Access> writes, reads;
  // The relaxed stores that those in `writes` replaced, and the bytes before the latter.
  std::vector<Access> replaced;
  u8 before[16];
};

// Of a block or a cluster, or an mbarrier.
struct Barrier {
  i64 expected = 0, arrivals = 0, bytes_due = 0;
  u32 phase = 0, agent = 0;
  Scope scope = kBlock;  // of those who have taken part
  Clock gathering, completed;
};

// A warp's asynchronous accesses. Until their group is awaited they are ordered before nothing.
struct Groups {
  std::deque<std::vector<History*>> pending{1};  // the last is still open
  u32 oldest;                                    // the tag that stands for its accesses' epoch
};

struct Block {
  u32 index;
  Block* cluster;  // its first block
  std::vector<u8> shared;
  std::vector<History> history;
  Barrier barriers[16], cluster_barrier;
  std::map<u32, Barrier> mbarriers;
  u32 running;    // warps
  Clock retired;  // of the warps that have ended
};

struct Warp {
  struct Path {
    u32 pc;
    Lanes lanes;
  };
  Block* block;
  u32 index, agent;  // within the block, and among the resident agents
  std::vector<Register> registers;
  std::vector<Path> paths{{0, kWholeWarp}};  // more than one while lanes diverge
  Clock clock;
  Clock observed[kScopes];        // by strong reads; it takes an acquire of that scope to count
  Clock acquired;                 // by single lanes; it counts once the warp has met
  const Clock* fenced = nullptr;  // what a relaxed write releases
  u32 met = 0;                    // the epoch that began when the lanes last met
  Groups copies{.oldest = 2u << 30}, products{.oldest = 3u << 30};
  std::map<Barrier*, u32> arrived;  // the phase at which it did
};

struct Program {
  std::vector<Instruction> code;
  std::vector<Register> constants;
  u32 registers;
};

// Matches `_Launch` in launch.py.
struct Launch {
  u8* parameters;
  const u64 (*spans)[2];  // the first and the end address of each tensor
  i64 parameter_bytes, tensors, blocks, threads, shared_bytes, cluster, resident, seed;
  void (*report_conflicts)(const char* instruction, int replays);
};

struct Grid : Launch {
  Program* program;
  u32 first_agent = 0, agents = 0;  // those below the first belong to blocks that have ended
  std::unordered_map<u64, std::array<History, 256>> history;  // of global memory, by page
  std::unordered_map<u64, Clock> released;                    // through each global address
  std::deque<Clock> fences;
  std::mt19937 random;
  u32 fruitless_rounds = 0;  // of polling, since the last signal
};

// One instruction, as some lanes of one warp execute it.
struct Step {
  Grid& grid;
  Warp& warp;
  const Instruction& instruction;
  Lanes lanes;
  enum { kNext, kPolled, kBlocked, kJump, kExit } outcome = kNext;

  size_t size() const { return instruction.operands.size(); }
  Register& at(int slot) {
    return slot < 0 ? grid.program->constants[~slot] : warp.registers[slot];
  }
  Register& operator[](size_t i) { return at(i < size() ? instruction.operands[i] : ~0); }
  u64 uniform(size_t i) { return (*this)[i][__builtin_ctz(lanes)]; }
  // An address is two operands, a base and an offset.
  u64 address(size_t i, int lane) { return (*this)[i][lane] + (*this)[i + 1][lane]; }
  void set(size_t i, const Register& values) {
    Register& to = (*this)[i];
    if (lanes == kWholeWarp) {
      to = values;
    } else {
      EACH_LANE(l, lanes) to[l] = values[l];
    }
  }
};
