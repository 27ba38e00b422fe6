#pragma once

namespace emulator {

/// Work calls this for each address that it uses. If that is in an allocation which is not yet
/// made, or already freed, another owner is taken to have filled it, with NaN.
void touch(const void* address);

}  // namespace emulator
