// Libraries that only some users have, and that are therefore opened when they are first needed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace flambeau {

/// It is never closed: drivers do not survive that.
class SharedLibrary {
 public:
  /// Opens the first of `paths` that loads. Throws an UnsupportedError, which ends with `advice`,
  /// if none does.
  SharedLibrary(const std::vector<std::string>& paths, const std::string& advice);

  std::filesystem::path folder() const;

  /// Becomes whatever pointer to a function it is assigned to.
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
