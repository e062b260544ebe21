// Instructions that compute each lane's result from that lane's operands.
//
// Approximate ones are rounded exactly. ptxas may fuse a `mul` and an `add`; here they stay apart.
#pragma once

#include "opcode.h"

template <class F>
Behaviour lanewise(F f) {
  return [f](Step& s) {
    const Register &a = s[1], &b = s[2], &c = s[3], &d = s[4];
    Register result;
    for (int l = 0; l < 32; ++l) result[l] = f(a[l], b[l], c[l], d[l]);
    s.set(0, result);
  };
}

#define BITS(result) lanewise([=](u64 a, u64 b, u64 c, u64 d) -> u64 { return result; })
#define INTEGER(result) BITS((result) & t.mask())
#define FLOAT(result) floating(t, [=](float a, float b, float c) { return one_nan(result); })

// A GPU's arithmetic has a single NaN. A CPU's passes on an operand's, and not always the same one.
inline float one_nan(float value) { return std::isnan(value) ? as_float(0x7fffffff) : value; }

template <class F>
Behaviour floating(Type t, F f) {
  if (t.kind == Type::kF32) return BITS(as_bits(f(as_float(a), as_float(b), as_float(c))));
  const auto half = [=](u64 a, u64 b, u64 c) {
    return t.encode(f(t.decode(a), t.decode(b), t.decode(c)));
  };
  return BITS(half(a, b, c) | (t.count == 2 ? half(a >> 16, b >> 16, c >> 16) << 16 : 0));
}

inline float flushed(float a) { return std::abs(a) < 0x1p-126f ? std::copysign(0.0f, a) : a; }

inline Behaviour float_arithmetic(Opcode& op, Type t) {
  const std::string& name = op.name;
  op.take("rn");
  if (name == "add") return FLOAT(a + b);
  if (name == "sub") return FLOAT(a - b);
  if (name == "mul") return FLOAT(a * b);
  if (name == "fma") return FLOAT(std::fma(a, b, c));
  if (name == "neg") return FLOAT(-a);
  if (name == "abs") return FLOAT(std::abs(a));
  if (name == "copysign") return FLOAT(std::copysign(b, a));
  if (name == "min") return FLOAT(std::fmin(a, b));
  if (name == "max") return FLOAT(std::fmax(a, b));
  if (!op.take("approx") || !op.take("ftz")) return {};
  if (name == "sqrt") return FLOAT(std::sqrt(flushed(a)));
  if (name == "ex2") return FLOAT(flushed(std::exp2(a)));
  if (name == "rcp") return FLOAT(flushed(1 / flushed(a)));
  if (name == "div") return FLOAT(flushed(flushed(a) * flushed(1 / flushed(b))));
  return {};
}

inline u64 bit_field(Type t, u64 value, u32 start, u32 length) {
  const u64 field = t.kind == Type::kSigned ? i64(t.extended(value)) >> std::min(start, 63u)
                                            : (start < 64 ? t.extended(value) >> start : 0);
  return length ? Type{t.kind, int(std::min(length, 64u))}.extended(field) : 0;
}

inline u64 permuted(u64 bytes, u64 selectors) {
  u64 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= u64(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline Behaviour integer_arithmetic(Opcode& op, Type t) {
  const std::string& name = op.name;
  const auto whole = [t](u64 a) {
    return t.kind == Type::kSigned ? i64(t.extended(a)) : __int128(a & t.mask());
  };
  if (name == "add") return INTEGER(a + b);
  if (name == "sub") return INTEGER(a - b);
  if (name == "neg") return INTEGER(-a);
  if (name == "abs") return INTEGER(t.ranked(a) < 0 ? -a : a);
  if (name == "min") return INTEGER(t.ranked(a) < t.ranked(b) ? a : b);
  if (name == "max") return INTEGER(t.ranked(a) > t.ranked(b) ? a : b);
  if (name == "div") return INTEGER(whole(b) ? whole(a) / whole(b) : -1);
  if (name == "rem") return INTEGER(whole(b) ? whole(a) % whole(b) : -1);
  if (name == "mul" || name == "mad") {  // an operand that is missing reads as zero
    const Type wide{t.kind, 2 * t.bits};
    if (op.take("lo")) return INTEGER(a * b + c);
    if (op.take("hi")) return INTEGER(((unsigned __int128)whole(a) * whole(b) >> t.bits) + c);
    if (op.take("wide")) return BITS((t.extended(a) * t.extended(b) + c) & wide.mask());
  }
  if (name == "and") return INTEGER(a & b);
  if (name == "or") return INTEGER(a | b);
  if (name == "xor") return INTEGER(a ^ b);
  if (name == "not") return INTEGER(~a);
  if (name == "shl") return INTEGER(u32(b) < 64 ? a << u32(b) : 0);
  if (name == "shr") return INTEGER(bit_field(t, a, b, 64));
  if (name == "bfe") return INTEGER(bit_field(t, a, u8(b), u8(c)));
  if (t.bits != 32) return {};
  if (name == "prmt") return BITS(permuted(b << 32 | u32(a), c));
  if (name == "bfi") {
    const auto field = [](u8 start, u8 n) {
      return start < 32 ? ~(~0ull << std::min<u8>(n, 32)) << start : 0;
    };
    return INTEGER((b & ~field(c, d)) | (a << c % 32 & field(c, d)));
  }
  if (name == "shf" && op.take("wrap")) {
    if (op.take("l")) return INTEGER((b << 32 | u32(a)) << c % 32 >> 32);
    if (op.take("r")) return INTEGER((b << 32 | u32(a)) >> c % 32);
  }
  return {};
}

// A relation is the set of outcomes for which it holds: less 1, equal 2, greater 4, unordered 8.
inline Behaviour comparison(Opcode& op, Type t) {
  int relation = 1 + op.take_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                  "leu", "gtu", "neu", "geu"});
  op.require(relation && op.instruction.operands.size() == 2u + t.count);
  const auto holds = [relation](auto a, auto b) {
    return (relation & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
  };
  if (!t.floating()) return BITS(holds(t.ranked(a), t.ranked(b)));
  return [=](Step& s) {
    for (int i = 0; i < t.count; ++i) {
      const Register &a = s[t.count], &b = s[t.count + 1];
      EACH_LANE(l, s.lanes) s[i][l] = holds(t.decode(a[l] >> 16 * i), t.decode(b[l] >> 16 * i));
    }
  };
}

inline Behaviour conversion(Opcode& op, Type to) {
  const Type from = op.type();
  if (!from.floating() && !to.floating()) return BITS(to.extended(from.extended(a)));
  op.require(to.kind != Type::kTf32 && from.bits <= 32);
  op.take("rn");
  if (!from.floating()) return BITS(to.encode(i64(from.extended(a))));
  if (to.count == 2) return BITS(to.encode(as_float(a)) << 16 | to.encode(as_float(b)));
  if (to.floating() && op.take("rni")) return BITS(to.encode(std::nearbyint(from.decode(a))));
  if (!op.take("rzi")) return to.floating() ? BITS(to.encode(from.decode(a))) : Behaviour{};
  if (to.floating()) return BITS(to.encode(std::trunc(from.decode(a))));
  op.require(to.kind == Type::kSigned && to.bits == 32);
  const auto saturated = [](double a) { return a == a ? std::clamp(a, -0x1p31, 0x1p31 - 1) : 0; };
  return BITS(i64(saturated(from.decode(a))));
}

// The parser names the forms of `mov` that have a vector `pack` and `unpack`.
inline Behaviour arithmetic(Opcode& op) {
  const Type t = op.type();
  const int parts = std::max<int>(op.instruction.operands.size() - 1, 1);
  const Type part{Type::kUnsigned, std::max(t.bits / parts, 1)};
  if (op.name == "mov") return INTEGER(a);
  if (op.name == "cvta" && op.take("global")) return op.take("to"), INTEGER(a);
  if (op.name == "selp") return INTEGER(c & 1 ? a : b);
  if (op.name == "setp") return comparison(op, t);
  if (op.name == "cvt") return conversion(op, t);
  if (op.name == "pack") {
    const auto placed = [=](u64 a, int i) {
      return i < parts ? part.extended(a) << i * part.bits : 0;
    };
    return BITS(placed(a, 0) | placed(b, 1) | placed(c, 2) | placed(d, 3));
  }
  if (op.name == "unpack") {
    return [=](Step& s) {
      for (int i = 0; i < parts; ++i) {
        EACH_LANE(l, s.lanes) s[i][l] = part.extended(s[parts][l] >> i * part.bits);
      }
    };
  }
  return t.floating() ? float_arithmetic(op, t) : integer_arithmetic(op, t);
}
