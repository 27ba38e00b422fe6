// Input that is mapped or read, and output that appears whole or not at all.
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
  /// Throws if the range is not inside.
  Bytes slice(size_t offset, size_t size) const;
  /// Lets go of the memory that a mapping takes. The bytes come back when they are read again.
  void evict() const;
};

/// The path is not used again, so the file may then be replaced or deleted.
Bytes map_file(const std::filesystem::path& path);
/// Its first `most` bytes, in private memory, so the file may then be overwritten too.
Bytes read_file(const std::filesystem::path& path, size_t most = SIZE_MAX);

/// A new, open file, which is removed with this object unless it has been renamed. It is locked
/// meanwhile, so one with no lock was left by a process that was killed.
class TemporaryFile {
 public:
  TemporaryFile(const std::filesystem::path& folder, std::string_view extension);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  /// For a process that is about to end: a thread that then makes or drops one waits for ever.
  static void remove_all();

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// A file being written. Nothing is left of it unless it is committed.
class OutputFile {
 public:
  /// A file in memory alone.
  OutputFile();
  /// A file that replaces `destination` on commit, or what it links to, with the same mode.
  explicit OutputFile(const std::filesystem::path& destination);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void append(std::string_view data);
  size_t size() const { return size_; }
  void commit();

  /// What has been written so far; it outlives this object.
  Bytes map() const;
  /// Moves a file that is in memory alone to huge pages, where there are any.
  Bytes take();
  /// A path that opens the file while this object lives. No other file has had that path, unless
  /// it is gone from memory: the dynamic loader takes two libraries of one path for the same.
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
