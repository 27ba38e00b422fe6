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
  /// The matching entries' names, without the __MACOSX/ copies that macOS adds.
  std::vector<std::string> ending_in(std::string_view suffix) const;

  /// A copy of the entry, verified against its CRC.
  std::string copy(const std::string& name) const;
  /// As `copy`, but refuses an entry that is larger than kProgramBytes.
  std::string text(const std::string& name) const;
  /// A view into the file, or a copy if the entry is compressed. Its CRC is verified too.
  Bytes borrow(const std::string& name) const;

 private:
  class Entry;

  Bytes file_;
  zip_source* source_ = nullptr;
  zip* zip_ = nullptr;
  std::map<std::string, int64_t> entries_;
};

}  // namespace flambeau
