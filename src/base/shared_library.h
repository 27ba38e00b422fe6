// Optional shared libraries, such as GPU drivers, which are opened on first use.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace flambeau {

/// The library is never closed, because drivers do not survive being unloaded.
class SharedLibrary {
 public:
  /// Opens the first of `paths` that loads. Throws an UnsupportedError, which ends with `advice`,
  /// if none does.
  SharedLibrary(const std::vector<std::string>& paths, const std::string& advice);

  std::filesystem::path folder() const;

  /// Converts implicitly to any function pointer type.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };
  Symbol operator[](const char* name) const;

 private:
  std::string path_;
  void* handle_ = nullptr;
};

}  // namespace flambeau
