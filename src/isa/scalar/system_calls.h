// The functions that the driver supplies: printf and assert.
#pragma once

#include "program/decoder.h"
#include "ptx/syntax.h"

namespace sim {

// Decodes a call to `name`, a function that the module only declares.
void DecodeSystemCall(Decoder& d, std::string_view name, const std::vector<ptx::Value>& results,
                      const std::vector<ptx::Value>& arguments);

}  // namespace sim
