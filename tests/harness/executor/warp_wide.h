// Instructions that a whole warp executes together: shuffles, and those of the tensor cores.
//
// A lane is (g, c) = (lane / 4, lane % 4), as in the PTX manual's figures of the fragments.
#pragma once

#include "memory.h"

inline Behaviour shuffle(Opcode& op) {
  op.collective();
  const int mode = op.take_one({"idx", "bfly"});
  op.require(mode >= 0 && op.take("b32"));
  return [=](Step& s) {
    const size_t value = s.size() - 4;  // the result may come with a predicate
    if (u32(s.uniform(value + 2)) != 31) throw Fault("a shuffle in segments is not implemented");
    Register result;
    for (int l = 0; l < 32; ++l) result[l] = s[value][(s[value + 1][l] ^ (mode ? l : 0)) % 32];
    s.set(0, result);
    if (value == 2) s[1].fill(1);
  };
}

inline Behaviour reduce(Opcode& op) {
  op.collective();
  op.require(op.take("max") && op.take("u32"));
  return [](Step& s) {
    s[0].fill(u32(std::ranges::max(s[1], {}, [](u64 value) { return u32(value); })));
  };
}

inline Behaviour vote(Opcode& op) {
  op.collective();
  op.require(op.take("any") && op.take("pred"));
  return [](Step& s) { s[0].fill(std::ranges::any_of(s[1], [](u64 value) { return value & 1; })); };
}

// Lane l points to row l % 8 of matrix l / 8. A lane holds row g's columns 2c and 2c + 1.
inline Behaviour move_matrices(Opcode& op) {
  op.collective();
  const int log_count = op.take_one({"x1", "x2", "x4"});
  op.require(log_count >= 0 && op.take("m8n8") && op.take("b16") && space(op) == kShared);
  const bool load = op.name == "ldmatrix", transposed = op.take("trans");
  return [=, count = 1 << log_count](Step& s) {
    const size_t address = load ? count : 0, first = load ? 0 : 2;
    count_conflicts(s, address, 16, kWholeWarp >> (32 - 8 * count));
    u16 rows[32][8];
    const auto row = [&](int l) {
      return Place(s, kShared, s.address(address, l), 16, kWholeWarp);
    };
    for (int l = 0; load && l < 8 * count; ++l) row(l).read(rows[l]);
    for (int m = 0; m < count; ++m) {
      for (int l = 0; l < 32; ++l) {
        const auto element = [&](int i) -> u16& {
          return transposed ? rows[8 * m + l % 4 * 2 + i][l / 4]
                            : rows[8 * m + l / 4][l % 4 * 2 + i];
        };
        u64& word = s[first + m][l];
        if (load) word = element(0) | u32(element(1)) << 16;
        element(0) = word, element(1) = word >> 16;
      }
    }
    for (int l = 0; !load && l < 8 * count; ++l) row(l).write(rows[l]);
  };
}

// An operand of a product, by its row (or B's column) and the summed index. That has 16 values in
// 16 bits, or 8 in TF32.
using Operand = std::vector<std::array<float, 16>>;

// A register holds part c of eight rows g. The registers go down the rows first, then along them.
inline Operand from_registers(Step& s, size_t first, int rows, Type t) {
  Operand matrix(rows);
  for (int r = 0, per_word = 32 / t.bits; r < rows / 4; ++r) {
    const Register& words = s[first + r];
    for (int l = 0; l < 32; ++l) {
      float* values = &matrix[r % (rows / 8) * 8 + l / 4][(r / (rows / 8) * 4 + l % 4) * per_word];
      for (int i = 0; i < per_word; ++i) values[i] = t.decode(words[l] >> 16 * i);
    }
  }
  return matrix;
}

// Through a matrix descriptor of `wgmma`, by the manual's table of canonical layouts.
inline Operand from_shared(Step& s, u64 descriptor, int first_row, int rows, Type t,
                           bool transposed) {
  const auto field = [=](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 leading = field(16), stride = field(32), per_chunk = 128 / t.bits;
  const u32 span = std::array{16, 128, 64, 32}[descriptor >> 62],
            chunks = span / 16;  // of a swizzle
  if (span > 16 && descriptor >> 49 & 7)
    throw Fault("a descriptor's base offset is not implemented");
  Operand matrix(rows);
  for (int chunk = 0; chunk < 2 * rows; ++chunk) {
    const u32 row = transposed ? chunk / 16 * 8 : chunk / 2, i = first_row + row;
    const u32 k = transposed ? chunk % 16 : chunk % 2 * per_chunk;
    u32 at = field(0) + (transposed ? k : i) % 8 * span;
    if (!transposed) at += i / 8 * stride + k / per_chunk * (span == 16 ? leading : 16);
    if (transposed && span == 16) at += i / 8 * stride + k / 8 * leading;
    if (transposed && span > 16)
      at += i / 8 % chunks * 16 + i / 8 / chunks * leading + k / 8 * stride;
    u32 words[4];
    Place(s, kShared, at ^ at / 128 % chunks * 16, 16, kWholeWarp)
        .in_flight(s.warp.products)
        .read(words);
    for (u32 j = 0; j < per_chunk; ++j) {
      const float value = t.decode(words[j * t.bits / 32] >> j * t.bits % 32);
      (transposed ? matrix[row + j][k] : matrix[row][k + j]) = value;
    }
  }
  return matrix;
}

// Four registers hold (g, 2c), (g, 2c + 1), (g + 8, 2c) and (g + 8, 2c + 1) of eight columns.
// Tensor cores truncate their sums, and so does this.
inline void accumulate(Step& s, const Operand& a, const Operand& b, size_t addend, bool adds) {
  for (size_t first = 0; first < b.size(); first += 8) {
    double sums[8][16] = {}, rows[16][16];  // both transposed, so that the loops vectorise
    for (int i = 0; i < 256; ++i) rows[i % 16][i / 16] = a[i / 16][i % 16];
    for (int n = 0; n < 8; ++n) {
      for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 1
        for (int m = 0; m < 16; ++m) sums[n][m] += rows[k][m] * b[first + n][k];
      }
    }
    for (int r = 0; r < 4; ++r) {
      const Register before = adds ? s[addend + first / 2 + r] : Register{};
      Register& after = s[first / 2 + r];
      for (int l = 0; l < 32; ++l) {
        const double exact = as_float(before[l]) + sums[l % 4 * 2 + r % 2][r / 2 * 8 + l / 4];
        after[l] = as_bits(exact) - (std::abs(float(exact)) > std::abs(exact));
      }
    }
  }
}

inline Behaviour multiply(Opcode& op) {
  op.collective();
  if (op.name == "wgmma" && op.take("fence")) return [](Step&) {};
  if (Behaviour group = grouping(op, &Warp::products)) return group;
  op.require(op.take("f32"));
  const Type t = op.type();
  op.require(t.kind > Type::kF32 && op.type().kind == t.kind);
  const std::string depth = t.bits == 16 ? "k16" : "k8";
  if (op.name == "mma") {
    op.require(op.take("m16n8" + depth) && op.take("row") && op.take("col") && op.take("f32"));
    return [=](Step& s) {
      accumulate(s, from_registers(s, 4, 16, t), from_registers(s, 8, 8, t), 10, true);
    };
  }
  int columns = 8;
  while (columns <= 256 && !op.take("m64n" + std::to_string(columns) + depth)) columns += 8;
  op.require(columns <= 256 && op.take("mma_async"));
  // Each of a warpgroup's four warps computes its own 16 rows.
  return [=](Step& s) {
    const size_t a = columns / 2, in_registers = s.size() - a > 7, b = a + (in_registers ? 4 : 1);
    if (s.uniform(b + 2) != 1 || s.uniform(b + 3) != 1) throw Fault("negation is not implemented");
    const Operand left =
        in_registers ? from_registers(s, a, 16, t)
                     : from_shared(s, s.uniform(a), s.warp.index % 4 * 16, 16, t, s.uniform(b + 4));
    const Operand right =
        from_shared(s, s.uniform(b), 0, columns, t, s.uniform(b + 5 - in_registers));
    accumulate(s, left, right, 0, s.uniform(b + 1) & 1);
  };
}
