// The opcodes that integers and floats share. The integer family registers them, and hands over
// each statement that names a float type.
#pragma once

#include "program/decoder.h"

namespace sim {

enum class Arithmetic { kAdd, kSub, kMul, kFma, kDiv, kMin, kMax, kAbs, kNeg };

// Takes the statement's first type, which is an integer of 16 to 64 bits or a float of arithmetic.
Type TakeArithmeticType(Decoder& d);

void DecodeFloatArithmetic(Decoder& d, Arithmetic op, Type type);

}  // namespace sim
