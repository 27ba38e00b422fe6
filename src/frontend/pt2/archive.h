// The zip file that torch.export.save writes.
#pragma once

#include "frontend/pt2/program.h"

namespace flambeau::pt2 {

/// Weights are not copied, unless the archive was compressed. Anything that is not such an archive
/// gets a FormatError that says what it is instead.
Program read_archive(const Bytes& file);

}  // namespace flambeau::pt2
