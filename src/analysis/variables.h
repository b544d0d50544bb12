// Holds each access to shared or local memory to the variable from whose address it was computed.
//
// A kernel's variables lie side by side, so an overrun lands in a neighbour and faults nothing.
// Compilers never reach one variable through another's address. An address that was stored in
// memory, or that may come from several variables, is not checked.
#pragma once

#include "machine/observer.h"

namespace sim {

std::unique_ptr<Observer> MakeVariableCheck();

}  // namespace sim
