// PTX's floating-point formats, to and from the bits in a register.
#pragma once
#include <bit>
#include <cfenv>
#include <cmath>

#include "program.h"

constexpr int ROUNDING_MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};  // by Op::rounding

inline double to_real(u64 bits, Type type) {
    if (type.kind == Type::BFLOAT) return std::bit_cast<float>(u32(bits << 16));
    if (type.kind == Type::FLOAT)
        return type.bits == 32 ? std::bit_cast<float>(u32(bits)) : std::bit_cast<double>(bits);
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(fraction + 1024, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 & 1 ? -size : size;
}

// Rounds in the current mode.
inline u64 from_real(double value, Type type) {
    if (type.kind == Type::FLOAT) return type.bits == 32 ? std::bit_cast<u32>(float(value)) : std::bit_cast<u64>(value);
    int fraction_bits = type.kind == Type::HALF ? 10 : 7, lowest = type.kind == Type::HALF ? -14 : -126;
    u64 sign = std::signbit(value) << 15, infinity = 0x7FFF >> fraction_bits << fraction_bits;
    if (std::isnan(value)) return 0x7FFF;
    if (std::isinf(value)) return sign | infinity;
    int exponent = value ? std::max(ilogb(value), lowest) : lowest;
    u64 size = (u64(exponent - lowest) << fraction_bits) + u64(fabs(nearbyint(ldexp(value, fraction_bits - exponent))));
    if (size < infinity) return sign | size;
    bool inwards = fegetround() == FE_TOWARDZERO || fegetround() == (sign ? FE_UPWARD : FE_DOWNWARD);
    return sign | (infinity - inwards);
}

template <class T> T flushed(T value) { return fabs(value) < 0x1p-126 ? std::copysign(T(0), value) : value; }

// Applies .sat and .relu.
template <class T> T clamped(const Op* op, T value) {
    if (op->saturate) return value > 1 ? 1 : value > 0 ? value : 0;
    return op->relu && value < 0 ? 0 : value;
}
