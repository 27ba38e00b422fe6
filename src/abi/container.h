// The container format of a .flam file; docs/artifact.md has a diagram.
#pragma once

#include <array>
#include <map>

#include "artifact_generated.h"
#include "base/file.h"

namespace flambeau {

inline constexpr uint32_t kFormatVersion = 3;
/// The magic word and the version, with which a file starts.
inline constexpr size_t kLeadBytes = 12;
/// Each part of a file starts at a multiple of this, and so must a file that is used in place.
inline constexpr size_t kFileAlignment = 64;

uint64_t checksum(std::string_view data);

/// Writes the parts of an artifact as they become ready, and the header last.
class ContainerWriter {
 public:
  explicit ContainerWriter(OutputFile& file);

  /// Data that is in the file already, as when two methods pack one weight, is not written again.
  stored::Extent add(std::string_view data);
  void finish(const stored::ArtifactT& header);

 private:
  OutputFile& file_;
  std::map<std::array<uint64_t, 3>, stored::Extent> written_;  ///< By size and 128-bit hash.
};

bool looks_like_artifact(std::string_view file);
/// Throws a FormatError unless the file starts as an artifact of a version that this release reads.
void check_lead(const Bytes& file);
/// Verifies everything but the weights, and returns the header, which points into `file`. Throws a
/// FormatError.
const stored::Artifact& read_header(const Bytes& file);
/// Verifies the weights' checksums, which reads all of them. Throws a FormatError.
void verify_weights(const Bytes& file, const stored::Artifact& header);

/// The bytes of an extent. Its bounds are checked, but its checksum is not.
std::string_view locate(const Bytes& file, const stored::Extent& extent);

}  // namespace flambeau
