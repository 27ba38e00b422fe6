#include "importer/pt2/archive.h"

#include <zip.h>

#include "base/containers.h"

namespace flambeau::pt2 {
namespace {

constexpr std::string_view kHowToExport =
    "make one with torch.export.save(torch.export.export(model, args), \"model.pt2\")";

class Zip {
 public:
  explicit Zip(const Bytes& file) : file_(file) {
    zip_error_t error;
    zip_error_init(&error);
    source_ = zip_source_buffer_create(file.view.data(), file.view.size(), 0, &error);
    if (source_ != nullptr) zip_ = zip_open_from_source(source_, ZIP_RDONLY, &error);
    zip_error_fini(&error);
    if (zip_ == nullptr) {
      zip_source_free(source_);
      throw FormatError("the archive is truncated or damaged; copy or export it again");
    }
    for (int64_t i = 0; i < zip_get_num_entries(zip_, 0); ++i) {
      entries_.emplace(zip_get_name(zip_, i, ZIP_FL_ENC_RAW), i);
    }
  }
  Zip(const Zip&) = delete;
  Zip& operator=(const Zip&) = delete;
  ~Zip() { zip_discard(zip_); }

  bool has(const std::string& name) const { return entries_.contains(name); }

  std::vector<std::string> ending_in(std::string_view suffix) const {
    std::vector<std::string> names;
    for (const auto& [name, position] : entries_) {
      if (name.ends_with(suffix) && !name.starts_with("__MACOSX/")) names.push_back(name);
    }
    return names;
  }

  /// `in_place` skips the checksum, so that a weight is not read until it is needed.
  Bytes read(const std::string& name, bool in_place = false) const {
    const auto damaged = [&] {
      return FormatError(
          cat("the archive's entry ", name, " is missing or damaged; export it again"));
    };
    zip_stat_t status;
    if (!has(name) || zip_stat_index(zip_, entries_.at(name), 0, &status) != 0) throw damaged();
    const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> entry(
        zip_fopen_index(zip_, status.index, 0), zip_fclose);
    if (entry == nullptr) throw damaged();
    std::array<char, 1 << 16> block{};
    if (in_place && status.comp_method == ZIP_CM_STORE && status.size > 1) {
      // libzip has no call for where an entry's data starts, but reading a byte leaves it just
      // past.
      if (zip_fread(entry.get(), block.data(), 1) != 1) throw damaged();
      return file_.slice(zip_source_tell(source_) - 1, status.size);
    }
    std::string data;
    for (int64_t count = 0; (count = zip_fread(entry.get(), block.data(), block.size())) != 0;) {
      if (count < 0 || data.size() + count > status.size) throw damaged();
      data.append(block.data(), count);
    }
    return Bytes::own(std::move(data));
  }

 private:
  Bytes file_;
  zip_source_t* source_ = nullptr;
  zip_t* zip_ = nullptr;
  std::map<std::string, int64_t> entries_;
};

[[noreturn]] void refuse(std::string_view what, std::string_view remedy = kHowToExport) {
  throw FormatError(cat("this is ", what, ", not a .pt2 archive; ", remedy));
}

[[noreturn]] void refuse_other_file(std::string_view file) {
  if (file.starts_with("FLAMBEAU")) refuse("a compiled model", "run it with `flambeau run`");
  if (file.starts_with("\x80\x02\x8a\x0a")) refuse("a torch.save checkpoint in the old format");
  if (file.starts_with("version https://git-lfs")) {
    refuse("a Git LFS pointer", "fetch the file with `git lfs pull`");
  }
  if (file.size() > 8 && file[8] == '{') refuse("a safetensors file, with weights but no program");
  refuse(file.empty() ? "an empty file" : "an unknown kind of file");
}

[[noreturn]] void refuse_other_zip(const Zip& zip) {
  const auto has = [&](std::string_view suffix) { return !zip.ending_in(suffix).empty(); };
  if (has("serialized_exported_program.json") || has("data/weights/model.pt")) {
    throw FormatError(
        "this archive is from a torch older than 2.9, which pickles the weights; export it "
        "again with torch 2.9 or later");
  }
  if (has("/constants.pkl")) {
    refuse("a TorchScript archive", cat("from the original nn.Module, ", kHowToExport));
  }
  if (has("data.pkl")) {
    refuse("a torch.save checkpoint", cat("load it into its model, and ", kHowToExport));
  }
  if (has("archive_format")) refuse("a package with no exported program, such as AOTInductor's");
  refuse("some other zip archive");
}

}  // namespace

Program read_archive(const Bytes& file) {
  if (!file.view.starts_with("PK")) refuse_other_file(file.view);
  const Zip zip(file);
  constexpr std::string_view kConfig = "_weights_config.json", kFolder = "data/weights/";
  const std::vector<std::string> configs = zip.ending_in(kConfig);
  if (configs.empty() || configs[0].rfind(kFolder) == std::string::npos) refuse_other_zip(zip);
  if (configs.size() > 1) {
    throw UnsupportedError(
        cat("the archive holds ", configs.size(), " programs; save each with torch.export.save"));
  }
  const std::string root = configs[0].substr(0, configs[0].rfind(kFolder));
  std::string model = configs[0].substr(root.size() + kFolder.size());
  model.resize(model.size() - kConfig.size());
  if (zip.has(root + "byteorder") && zip.read(root + "byteorder").view != "little") {
    throw UnsupportedError(
        "the archive's weights are big-endian; export it on a little-endian machine");
  }

  Program program = parse_program(zip.read(cat(root, "models/", model, ".json")).view);
  for (const std::string kind : {"weights", "constants"}) {
    const std::string folder = cat(root, "data/", kind, "/");
    add_weights(program, zip.read(cat(folder, model, "_", kind, "_config.json")).view,
                [&](const std::string& payload) { return zip.read(folder + payload, true); });
  }
  return program;
}

}  // namespace flambeau::pt2
