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
  /// The streams with work that nothing has waited for, and how often memory was freed beside one.
  std::set<const void*> busy;
  int unordered_frees = 0;

  // What they are to fail with.
  int status_of_allocating = 0, status_of_loading = 0, status_of_choosing = 0;
};

MockLog& mock_log();
