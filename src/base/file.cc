#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

#include "base/error.h"
#include "base/text.h"

namespace flambeau {
namespace {

constexpr std::string_view kTemporaryPrefix = ".flambeau-", kDraftExtension = ".partial";

std::string last_error() { return std::generic_category().message(errno); }

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) {
      throw FormatError(cat("cannot open ", path.string(), ": ", last_error(), "; check the path"));
    }
    if (fstat(descriptor_, &status_) != 0 || !S_ISREG(status_.st_mode)) {
      close(descriptor_);
      throw FormatError(cat(path.string(), " is a folder or a device: name a file"));
    }
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  size_t size() const { return status_.st_size; }

 private:
  int descriptor_;
  struct stat status_{};
};

/// With a negative descriptor, maps anonymous writable memory.
Bytes map_descriptor(int descriptor, size_t size) {
  if (size == 0) return {};
  void* address = descriptor < 0 ? mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                 : mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (address == MAP_FAILED) throw Error(cat("cannot map ", size, " bytes: ", last_error()));
  madvise(address, size, MADV_HUGEPAGE);
  return {{static_cast<const char*>(address), size},
          std::shared_ptr<void>(address, [size](void* start) { munmap(start, size); }),
          descriptor >= 0};
}

/// Follows symlinks to the file that a write to `path` would reach. That file need not exist yet.
std::filesystem::path behind_links(std::filesystem::path path) {
  constexpr int kMostLinks = 40;  // Linux's limit.
  std::error_code ignored;
  for (int links = 0; is_symlink(path, ignored); ++links) {
    require(links < kMostLinks, "cannot write ", path.string(), ": its links go round in a circle");
    path = path.parent_path() / read_symlink(path, ignored);
  }
  return path;
}

/// Makes a rename in the folder outlast a power cut, where the file system can.
void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open((folder / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

/// False if `remove_abandoned_drafts` got to the file first. A file system without locks is fine.
bool lock_new_file(int descriptor) {
  struct stat status{};
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  return fstat(descriptor, &status) != 0 || status.st_nlink != 0;
}

void remove_abandoned_drafts(const std::filesystem::path& folder) {
  std::error_code failure;
  for (std::filesystem::directory_iterator entry(folder / ".", failure), end; entry != end;
       entry.increment(failure)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(kTemporaryPrefix) || !name.ends_with(kDraftExtension)) continue;
    const int descriptor = open(entry->path().c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (descriptor < 0) continue;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) unlink(entry->path().c_str());
    close(descriptor);
  }
}

struct TemporaryFiles {
  std::mutex mutex;
  std::set<std::filesystem::path> paths;
};

TemporaryFiles& temporary_files() {
  static auto* files = new TemporaryFiles;  // A signal may come while the process exits.
  return *files;
}

}  // namespace

TemporaryFile::TemporaryFile(const std::filesystem::path& folder, std::string_view extension) {
  const std::scoped_lock lock(temporary_files().mutex);
  static int count = 0;
  do {
    if (descriptor_ >= 0) close(descriptor_);
    path_ = folder / cat(kTemporaryPrefix, getpid(), "-", count++, extension);
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 ? errno == EEXIST : !lock_new_file(descriptor_));
  if (descriptor_ < 0) {
    throw Error(
        cat("cannot write in ", folder.empty() ? "." : folder.string(), ": ", last_error()));
  }
  temporary_files().paths.insert(path_);
}

TemporaryFile::~TemporaryFile() {
  close(descriptor_);
  const std::scoped_lock lock(temporary_files().mutex);
  unlink(path_.c_str());
  temporary_files().paths.erase(path_);
}

void TemporaryFile::remove_all() {
  temporary_files().mutex.lock();
  for (const std::filesystem::path& path : temporary_files().paths) unlink(path.c_str());
}

Bytes Bytes::own(std::string data) {
  auto held = std::make_shared<const std::string>(std::move(data));
  return {*held, held};
}

Bytes Bytes::slice(size_t offset, size_t size) const {
  if (offset > view.size() || size > view.size() - offset) {
    throw FormatError(cat("the file is truncated: it should hold ", size, " bytes at offset ",
                          offset, ", but ends at ", view.size(), "; copy or write it again"));
  }
  return {view.substr(offset, size), owner, is_mapped};
}

void Bytes::evict() const {
  if (!is_mapped) return;
  const size_t before = reinterpret_cast<uintptr_t>(view.data()) % getpagesize();
  madvise(const_cast<char*>(view.data() - before), view.size() + before, MADV_DONTNEED);
}

Bytes map_file(const std::filesystem::path& path) {
  const InputFile file(path);
  return map_descriptor(file.descriptor(), file.size());
}

Bytes Bytes::aligned_copy(std::string_view data) {
  Bytes copy = map_descriptor(-1, data.size());
  data.copy(const_cast<char*>(copy.view.data()), data.size());
  return copy;
}

Bytes read_file(const std::filesystem::path& path, size_t most) {
  const InputFile file(path);
  Bytes bytes = map_descriptor(-1, std::min(file.size(), most));
  for (std::string_view rest = bytes.view; !rest.empty();) {
    const ssize_t count = read(file.descriptor(), const_cast<char*>(rest.data()), rest.size());
    if (count < 0 && errno == EINTR) continue;
    require(count >= 0, "cannot read ", path.string(), ": ", last_error());
    if (count == 0) return bytes.slice(0, bytes.view.size() - rest.size());  // File shrank.
    rest.remove_prefix(count);
  }
  return bytes;
}

OutputFile::OutputFile()
    : destination_("a file in memory"), descriptor_(memfd_create("flambeau", MFD_CLOEXEC)) {
  if (descriptor_ < 0) fail();
}

OutputFile::OutputFile(const std::filesystem::path& destination)
    : destination_(behind_links(destination)) {
  struct stat old{};
  const bool replaces = stat(destination.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) {
    throw Error(cat("cannot write ", destination.string(), ": it is a folder or a device"));
  }
  remove_abandoned_drafts(destination_.parent_path());
  descriptor_ = temporary_.emplace(destination_.parent_path(), kDraftExtension).descriptor();
  if (!replaces) return;
  // Only root may change a file's owner, and some file systems have neither owners nor modes.
  std::ignore = fchown(descriptor_, geteuid() == 0 ? old.st_uid : -1, old.st_gid);
  fchmod(descriptor_, old.st_mode & ACCESSPERMS);
}

OutputFile::~OutputFile() {
  if (!temporary_) close(descriptor_);
}

void OutputFile::append(std::string_view data) {
  while (!data.empty()) {
    const ssize_t written = write(descriptor_, data.data(), data.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail();
    data.remove_prefix(written);
    size_ += written;
  }
}

void OutputFile::commit() {
  if (!temporary_ || fsync(descriptor_) != 0 ||
      rename(temporary_->path().c_str(), destination_.c_str()) != 0) {
    fail();
  }
  sync_folder(destination_.parent_path());
}

Bytes OutputFile::map() const { return map_descriptor(descriptor_, size_); }

// Copies from the end and truncates after each piece, so that the data is never held twice.
Bytes OutputFile::take() {
  constexpr size_t kPiece = size_t{16} << 20;
  const Bytes source = map();
  Bytes result = map_descriptor(-1, size_);
  while (size_ > 0) {
    const size_t start = (size_ - 1) / kPiece * kPiece;
    source.view.copy(const_cast<char*>(result.view.data()) + start, size_ - start, start);
    size_ = start;
    if (ftruncate(descriptor_, static_cast<off_t>(size_)) != 0) fail();
  }
  return result;
}

// Descriptor numbers are reused, so the path also encodes the inode number in binary: "./" is a
// one, and "/" a zero.
std::string OutputFile::handle_path() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail();
  std::string digits;
  for (ino_t rest = status.st_ino; rest != 0; rest /= 2) digits += rest % 2 == 1 ? "./" : "/";
  return cat("/proc/self/fd/", digits, descriptor_);
}

void OutputFile::fail() const {
  throw Error(cat("cannot write ", destination_.string(), ": ", last_error()));
}

void write_file(const std::filesystem::path& path, std::string_view data) {
  OutputFile file(path);
  file.append(data);
  file.commit();
}

}  // namespace flambeau
