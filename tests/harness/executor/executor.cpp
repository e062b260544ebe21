// Decodes a parsed kernel, and runs a grid of it a warp at a time, in seeded random order.
#include <numeric>
#include <sstream>

#include "barriers.h"
#include "warp_wide.h"

namespace {

constexpr u32 kMostFruitlessRounds = 5000;

Behaviour decode(Opcode& op) {
  const std::string& name = op.name;
  if (name == "bra") return op.take("uni"), [](Step& s) { s.outcome = Step::kJump; };
  if (name == "ret") return [](Step& s) { s.outcome = Step::kExit; };
  if (name == "trap") return [](Step&) { throw Fault("the kernel trapped"); };
  if (name == "prefetch" && op.take("global") && op.take("L2")) return [](Step&) {};
  if (name == "st" && op.take("async")) return store_to_block(op);
  static const std::map<std::string, Behaviour (*)(Opcode&)> kDecoders{{"ld", load_or_store},
                                                                       {"st", load_or_store},
                                                                       {"atom", atomic},
                                                                       {"red", atomic},
                                                                       {"cp", copy},
                                                                       {"bar", barrier},
                                                                       {"barrier", barrier},
                                                                       {"mbarrier", mbarrier},
                                                                       {"mapa", map_to_block},
                                                                       {"fence", fence},
                                                                       {"shfl", shuffle},
                                                                       {"redux", reduce},
                                                                       {"vote", vote},
                                                                       {"mma", multiply},
                                                                       {"wgmma", multiply},
                                                                       {"ldmatrix", move_matrices},
                                                                       {"stmatrix", move_matrices}};
  return kDecoders.count(name) ? kDecoders.at(name)(op) : arithmetic(op);
}

// Lanes that diverge run the lowest address first, which brings them together again.
void reconverge(std::vector<Warp::Path>& paths) {
  std::ranges::sort(paths, {}, &Warp::Path::pc);
  for (size_t i = 1; i < paths.size(); ++i) {
    if (paths[i].pc == paths[i - 1].pc) paths[i].lanes |= std::exchange(paths[i - 1].lanes, 0);
  }
  std::erase_if(paths, [](const Warp::Path& path) { return !path.lanes; });
}

std::string describe(const Grid& grid, const Warp& warp, u32 pc) {
  return "\nblock " + std::to_string(warp.block->index) + ", warp " + std::to_string(warp.index) +
         ": " + grid.program->code.at(pc).text;
}

// Runs until the warp ends, blocks or has polled. Sets `moved` and `polled` if it did so.
void advance(Grid& grid, Warp& warp, bool& moved, bool& polled) {
  for (size_t p = 0; p < warp.paths.size();) {
    const auto [pc, lanes] = warp.paths[p];
    const Instruction& instruction = grid.program->code.at(pc);
    Step s{grid, warp, instruction, lanes};
    if (instruction.guard >= 0) {
      const Register& guard = warp.registers[instruction.guard];
      for (int l = 0; l < 32; ++l) s.lanes &= ~(u32(guard[l] % 2 != instruction.guard_value) << l);
    }
    try {
      if (s.lanes && instruction.collective && s.lanes != kWholeWarp)
        s.outcome = Step::kBlocked;
      else if (s.lanes)
        instruction.run(s);
      if (s.outcome == Step::kBlocked) {
        ++p;
        continue;
      }
      moved = true;
      warp.paths[p] = {pc + 1, s.outcome >= Step::kJump ? lanes & ~s.lanes : lanes};
      if (s.outcome == Step::kJump) warp.paths.push_back({u32(s.uniform(0)), s.lanes});
      if (warp.paths.size() > 1 || s.outcome == Step::kExit) reconverge(warp.paths), p = 0;
      if (warp.paths.empty()) retire(warp);
    } catch (const Fault& fault) {
      throw Fault(fault.what() + describe(grid, warp, pc));
    }
    if (s.outcome == Step::kPolled) return void(polled = true);
  }
}

// Registers and shared memory start as NaN. The first registers are parser.py's SPECIAL ones.
void start(const Grid& grid, Warp& warp) {
  Register poison;
  poison.fill(~0ull);
  warp.registers.assign(grid.program->registers, poison);
  std::iota(warp.registers[0].begin(), warp.registers[0].end(), 32 * warp.index);
  std::iota(warp.registers[1].begin(), warp.registers[1].end(), 0);
  warp.registers[2].fill(warp.block->index);
  warp.registers[3].fill(grid.blocks);
  warp.registers[4].fill(0);
}

// Runs blocks that are resident together: one, a cluster, or all of a cooperative launch.
void run_together(Grid& grid, u32 first) {
  std::vector<Block> blocks(grid.resident);
  std::deque<Warp> warps;
  grid.first_agent += std::exchange(grid.agents, 0);
  grid.released.clear();
  for (u32 b = 0; b < blocks.size(); ++b) {
    blocks[b] = {.index = first + b,
                 .cluster = &blocks[b - b % grid.cluster],
                 .shared = std::vector<u8>(grid.shared_bytes, 0xff),
                 .history = std::vector<History>(grid.shared_bytes / 16 + 1),
                 .running = u32(grid.threads / 32)};
    for (u32 w = 0; w < blocks[b].running; ++w)
      start(grid, warps.emplace_back(&blocks[b], w, grid.agents++));
  }
  std::vector<Warp*> running;
  for (Warp& warp : warps) running.push_back(&warp);
  while (!running.empty()) {
    bool moved = false, polled = false;
    std::ranges::shuffle(running, grid.random);
    for (Warp* warp : running) advance(grid, *warp, moved, polled);
    std::erase_if(running, [](Warp* warp) { return warp->paths.empty(); });
    if (!moved || (grid.fruitless_rounds += polled) > kMostFruitlessRounds) {
      throw Fault("deadlock" + describe(grid, *running[0], running[0]->paths[0].pc));
    }
  }
}

// Returns the message of a fault, or null.
const char* reporting(const std::function<void()>& work) {
  thread_local std::string message;
  try {
    return work(), nullptr;
  } catch (const std::exception& fault) {
    return (message = fault.what()).c_str();
  }
}

}  // namespace

// Each line of `listing` is: opcode, guard, its value, operands, then `;` and the text for
// messages.
extern "C" const char* load(const char* listing, const u64* constants, int count, int registers,
                            Program** result) {
  Program* program = *result = new Program{{}, std::vector<Register>(count), u32(registers)};
  for (int i = 0; i < count; ++i) program->constants[i].fill(constants[i]);
  return reporting([&] {
    std::istringstream lines(listing);
    for (std::string opcode; lines >> opcode;) {
      Instruction& instruction = program->code.emplace_back();
      lines >> instruction.guard >> instruction.guard_value;
      for (int operand; lines >> operand;) instruction.operands.push_back(operand);
      lines.clear();
      std::getline(lines.ignore(), instruction.text);
      Opcode op{"", {}, instruction};
      std::istringstream parts(opcode);
      std::getline(parts, op.name, '.');
      for (std::string part; std::getline(parts, part, '.');) op.modifiers.push_back(part);
      instruction.run = decode(op);
      op.require(instruction.run && op.modifiers.empty());
    }
  });
}

extern "C" const char* run(Program* program, const Launch* launch) {
  return reporting([&] {
    Grid grid{*launch, program};
    grid.random.seed(launch->seed);
    for (i64 first = 0; first < grid.blocks; first += grid.resident) run_together(grid, first);
  });
}
