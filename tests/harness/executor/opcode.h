// PTX's types, and an opcode as a name and modifiers.
#pragma once

#include "machine.h"

inline float as_float(u64 bits) { return __builtin_bit_cast(float, u32(bits)); }
inline u64 as_bits(float value) { return __builtin_bit_cast(u32, value); }

struct Type {
  enum Kind { kUnsigned, kSigned, kF32, kF16, kBf16, kTf32 } kind;
  int bits, count = 1;  // of one value, and how many are packed

  bool floating() const { return kind >= kF32; }
  u64 mask() const { return ~0ull >> (64 - bits); }
  u64 extended(u64 value) const {
    const u64 sign = u64{kind == kSigned} << (bits - 1);
    return ((value & mask()) ^ sign) - sign;
  }
  // Maps integers of either kind to signed ones in the same order.
  i64 ranked(u64 value) const {
    return extended(value) ^ u64 { kind == kUnsigned } << 63;
  }

  float decode(u64 value) const {
    if (kind == kF16) return __builtin_bit_cast(_Float16, u16(value));
    return as_float(kind == kBf16 ? value << 16 : kind == kTf32 ? value & ~0x1fff : value);
  }
  // Rounds to the nearest, ties to even.
  u64 encode(float value) const {
    if (kind == kF32) return as_bits(value);
    if (value != value) return 0x7fff;
    if (kind == kF16) return __builtin_bit_cast(u16, _Float16(value));
    return (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
  }
};

// A decoder takes each modifier whose meaning it implements. One that is left over is an error.
struct Opcode {
  std::string name;
  std::vector<std::string> modifiers;
  Instruction& instruction;

  bool take(const std::string& modifier) {
    const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    return found != modifiers.end() && (modifiers.erase(found), true);
  }
  // The position of the choice that is there, or -1.
  int take_one(std::initializer_list<const char*> choices) {
    for (auto& choice : choices) {
      if (take(choice)) return &choice - choices.begin();
    }
    return -1;
  }
  void require(bool understood) const {
    if (!understood) throw Fault("unknown instruction: " + instruction.text);
  }
  void collective() {
    take("sync"), take("aligned");
    instruction.collective = true;
  }

  // The first type that is left.
  Type type() {
    static const std::map<std::string, Type> kTypes = [] {
      std::map<std::string, Type> types{
          {"pred", {Type::kUnsigned, 1}}, {"f32", {Type::kF32, 32}},
          {"f16", {Type::kF16, 16}},      {"f16x2", {Type::kF16, 16, 2}},
          {"bf16", {Type::kBf16, 16}},    {"bf16x2", {Type::kBf16, 16, 2}},
          {"tf32", {Type::kTf32, 32}}};
      for (int bits : {8, 16, 32, 64}) {
        const std::string size = std::to_string(bits);
        types["b" + size] = types["u" + size] = {Type::kUnsigned, bits};
        types["s" + size] = {Type::kSigned, bits};
      }
      return types;
    }();
    for (const std::string modifier : modifiers) {
      if (kTypes.count(modifier)) return take(modifier), kTypes.at(modifier);
    }
    throw Fault("unknown instruction: " + instruction.text);
  }

  Scope scope(Scope otherwise) {
    const int named = take_one({"cta", "cluster", "gpu", "sys"});
    return named < 0 ? otherwise : Scope(std::min<int>(named, kGpu));
  }
};
