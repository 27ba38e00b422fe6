#include "io/zip.h"

#include <zip.h>

#include <array>
#include <functional>

#include "base/error.h"
#include "base/limits.h"

namespace flambeau {

class Zip::Entry {
 public:
  Entry(const Zip& zip, const std::string& name) : name_(name) {
    if (!zip.has(name) || zip_stat_index(zip.zip_, zip.entries_.at(name), 0, &status_) != 0) fail();
    file_.reset(zip_fopen_index(zip.zip_, status_.index, 0));
    if (file_ == nullptr) fail();
  }

  size_t size() const { return status_.size; }
  bool is_compressed() const { return status_.comp_method != ZIP_CM_STORE; }

  void skip_byte() {
    char byte = 0;
    if (zip_fread(file_.get(), &byte, 1) != 1) fail();
  }

  /// Passes the data to `take` a block at a time. At the end, libzip checks the CRC.
  void stream(const std::function<void(std::string_view)>& take) {
    std::array<char, 1 << 16> block{};
    size_t total = 0;
    for (int64_t count = 0; (count = zip_fread(file_.get(), block.data(), block.size())) != 0;) {
      total += count;
      if (count < 0 || total > size()) fail();
      take({block.data(), static_cast<size_t>(count)});
    }
  }

  std::string read() {
    std::string data;
    stream([&](std::string_view block) { data += block; });
    return data;
  }

 private:
  [[noreturn]] void fail() const {
    throw FormatError(cat("the archive's entry ", name_, " is missing or damaged; save it again"));
  }

  const std::string& name_;
  zip_stat_t status_{};
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_{nullptr, zip_fclose};
};

Zip::Zip(const Bytes& file) : file_(file) {
  zip_error_t error;
  zip_error_init(&error);
  source_ = zip_source_buffer_create(file.view.data(), file.view.size(), 0, &error);
  if (source_ != nullptr) zip_ = zip_open_from_source(source_, ZIP_RDONLY, &error);
  zip_error_fini(&error);
  if (zip_ == nullptr) {
    zip_source_free(source_);
    throw FormatError("the archive is truncated or damaged; copy or save it again");
  }
  for (int64_t i = 0; i < zip_get_num_entries(zip_, 0); ++i) {
    const char* name = zip_get_name(zip_, i, ZIP_FL_ENC_RAW);
    if (name != nullptr) entries_.emplace(name, i);
  }
}

Zip::~Zip() { zip_discard(zip_); }

std::vector<std::string> Zip::ending_in(std::string_view suffix) const {
  std::vector<std::string> names;
  for (const auto& [name, position] : entries_) {
    if (name.ends_with(suffix) && !name.starts_with("__MACOSX/")) names.push_back(name);
  }
  return names;
}

std::string Zip::copy(const std::string& name) const { return Entry(*this, name).read(); }

std::string Zip::text(const std::string& name) const {
  Entry entry(*this, name);
  kProgramBytes.check(entry.size());
  return entry.read();
}

Bytes Zip::borrow(const std::string& name) const {
  Entry entry(*this, name);
  if (entry.is_compressed() || entry.size() <= 1) return Bytes::own(entry.read());
  // libzip cannot tell where an entry's data starts, so read a byte and ask for the position.
  entry.skip_byte();
  const Bytes data = file_.slice(zip_source_tell(source_) - 1, entry.size());
  entry.stream([](std::string_view) {});
  data.evict();
  return data;
}

}  // namespace flambeau
