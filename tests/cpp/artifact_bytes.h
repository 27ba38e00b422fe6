// For the tests of the public headers, which cannot include the compiler's own.
#pragma once

#include <string>
#include <vector>

/// The .flam file with these methods, each a name and its text IR. It has the asset "labels".
std::string artifact_bytes(const std::vector<std::pair<std::string, std::string>>& methods);
