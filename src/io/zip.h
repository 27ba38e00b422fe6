// Reads the entries of a zip file: a .pt2 archive, or NumPy's .npz.
#pragma once

#include <map>
#include <vector>

#include "base/file.h"

struct zip;
struct zip_source;

namespace flambeau {

/// Every failure is a FormatError.
class Zip {
 public:
  explicit Zip(const Bytes& file);
  Zip(const Zip&) = delete;
  Zip& operator=(const Zip&) = delete;
  ~Zip();

  bool has(const std::string& name) const { return entries_.contains(name); }
  /// Leaves out the copies that macOS adds.
  std::vector<std::string> ending_in(std::string_view suffix) const;

  /// A copy, checked against its checksum.
  std::string copy(const std::string& name) const;
  /// The same, of at most the size of a program.
  std::string text(const std::string& name) const;
  /// Unless it is compressed, the entry where it lies. It is checked too.
  Bytes borrow(const std::string& name) const;

 private:
  class Entry;

  Bytes file_;
  zip_source* source_ = nullptr;
  zip* zip_ = nullptr;
  std::map<std::string, int64_t> entries_;
};

}  // namespace flambeau
