// Mapped or copied input files, and output files that are written atomically.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace flambeau {

/// Read-only bytes, with whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;
  bool is_mapped = false;

  static Bytes own(std::string data);
  /// A copy that starts on a page, in huge pages where they are available.
  static Bytes aligned_copy(std::string_view data);
  /// Throws a FormatError if the range is out of bounds.
  Bytes slice(size_t offset, size_t size) const;
  /// Drops a mapping's resident pages. They are faulted in again when they are next read.
  void evict() const;
};

/// The path is not used again, so the file may then be replaced or deleted.
Bytes map_file(const std::filesystem::path& path);
/// Copies the file's first `most` bytes to private memory, so the file may even be overwritten.
Bytes read_file(const std::filesystem::path& path, size_t most = SIZE_MAX);

/// A new, open file, which the destructor removes unless it has been renamed. It stays locked while
/// in use, so an unlocked temporary file must have been left by a killed process.
class TemporaryFile {
 public:
  TemporaryFile(const std::filesystem::path& folder, std::string_view extension);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  /// Only for a process about to exit: a thread that then creates or destroys one blocks for ever.
  static void remove_all();

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// A file being written. Nothing is left of it unless it is committed.
class OutputFile {
 public:
  /// A file that exists only in memory.
  OutputFile();
  /// On commit, it replaces `destination` (or the target of that symlink) and keeps its mode.
  explicit OutputFile(const std::filesystem::path& destination);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void append(std::string_view data);
  size_t size() const { return size_; }
  void commit();

  /// What has been written so far; it outlives this object.
  Bytes map() const;
  /// Moves an in-memory file's contents to private memory, in huge pages where they are available.
  Bytes take();
  /// A path that opens the file while this object lives. No other file still in memory has had this
  /// path, which matters because `dlopen` treats two libraries with one path as the same.
  std::string handle_path() const;

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path destination_;
  std::optional<TemporaryFile> temporary_;
  int descriptor_ = -1;
  size_t size_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view data);

}  // namespace flambeau
