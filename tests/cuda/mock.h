// Stand-ins for NVIDIA's driver and cuBLASLt, built against their real headers. Memory is the
// host's, kernels do nothing, and products are really computed.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

/// What they have been asked for.
struct MockLog {
  std::set<const void*> live;  ///< Allocations.
  std::set<const void*> streams;
  std::vector<const void*> first_arguments;  ///< Of each launch.
  std::vector<std::string> compute_types;    ///< Of each product.
  size_t uploaded = 0, downloaded = 0;       ///< Bytes.
  int refused_images = 0;
};

MockLog& mock_log();
