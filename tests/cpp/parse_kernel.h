// Reads loop IR from the text that `print` writes, for tests.
#pragma once

#include <string_view>

#include "loops/ir.h"

namespace flambeau {

/// Throws an Error if a name is unbound or a rule of loop IR is broken.
Kernel parse_kernel(std::string_view text);

}  // namespace flambeau
