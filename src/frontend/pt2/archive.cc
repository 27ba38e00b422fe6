#include "frontend/pt2/archive.h"

#include "base/containers.h"
#include "io/zip.h"

namespace flambeau::pt2 {
namespace {

constexpr std::string_view kHowToExport =
    "make one with torch.export.save(torch.export.export(model, args), \"model.pt2\")";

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
        cat("the archive holds ", configs.size(),
            " programs; save each with torch.export.save, and give them as methods"));
  }
  const std::string root = configs[0].substr(0, configs[0].rfind(kFolder));
  std::string model = configs[0].substr(root.size() + kFolder.size());
  model.resize(model.size() - kConfig.size());
  if (zip.has(root + "byteorder") && zip.text(root + "byteorder") != "little") {
    throw UnsupportedError(
        "the archive's weights are big-endian; export it on a little-endian machine");
  }

  Program program = parse_program(zip.text(cat(root, "models/", model, ".json")));
  for (const std::string kind : {"weights", "constants"}) {
    const std::string folder = cat(root, "data/", kind, "/");
    add_weights(program, zip.text(cat(folder, model, "_", kind, "_config.json")),
                [&](const std::string& payload) { return zip.borrow(folder + payload); });
  }
  return program;
}

}  // namespace flambeau::pt2
