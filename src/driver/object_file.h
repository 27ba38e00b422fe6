// A compiled model as an object file, to be linked into a program.
#pragma once

#include "base/file.h"

namespace flambeau {

/// Writes the object file `path`, and a header beside it. For "resnet.o", "resnet.h" declares the
/// FlambeauEmbeddedModel `resnet_flam`, which is the object file's only global symbol.
void write_object_file(const Bytes& artifact, const std::filesystem::path& path);

}  // namespace flambeau
