// The object file is written as assembly. It holds the artifact as data, except each variant's
// shared object. Those are laid out in a section of code, as a loader would have done.
#include "driver/object_file.h"

#include "abi/container.h"
#include "abi/embedded.h"
#include "base/containers.h"
#include "base/error.h"
#include "codegen/native.h"
#include "codegen/shared_object.h"

namespace flambeau {
namespace {

/// On x86-64, a program's code must be within 2 GiB of its data.
constexpr size_t kMostEmbeddedBytes = size_t{15} << 27;
constexpr std::string_view kHeaderMark = "/* Written by `flambeau compile --emit object`. */\n";

std::string symbol_for(const std::filesystem::path& path) {
  std::string name = path.stem().string() + "_flam";
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return std::isalpha(name[0]) != 0 ? name : "model_" + name;
}

/// The processor that all the variants are for. A GPU's model is linked into a program for this
/// machine.
Target processor_of(const stored::Artifact& header) {
  std::optional<Target> found;
  for (const stored::Variant* variant : *header.variants()) {
    const std::string name = variant->target()->str();
    const Target target =
        backend_of(name) == Backend::Cpu ? parse_targets(name).at(0) : host_target();
    if (found && found->is_arm() != target.is_arm()) {
      throw InputError("an object file is for x86-64 or for ARM; compile one for each");
    }
    found = target;
  }
  return found.value_or(host_target());
}

/// As bytes, so that no name needs escaping.
std::string string_data(std::string_view text) {
  return cat(".byte ", join(text, "", [](unsigned char c) { return cat(int{c}, ","); }), "0\n");
}

void write_without_code(const Bytes& artifact, OutputFile& file) {
  ContainerWriter writer(file);
  const auto copy = [&](stored::Extent& extent) { extent = writer.add(locate(artifact, extent)); };
  stored::ArtifactT header;
  read_header(artifact).UnPackTo(&header);
  std::ranges::for_each(header.weights, copy);
  for (const auto& asset : header.assets) copy(*asset->data);
  for (const auto& variant : header.variants) {
    *variant->library = writer.add({});
    std::ranges::for_each(variant->images, copy);
  }
  writer.finish(header);
}

std::string assembly_of(const Bytes& artifact, const std::string& symbol, OutputFile& scratch) {
  write_without_code(artifact, scratch);
  const size_t data_bytes = scratch.size();
  const std::string include = cat(".incbin \"", scratch.handle_path(), "\",");
  std::ostringstream code, names, table;
  int64_t variants = 0, kernels = 0;
  for (const stored::Variant* variant : *read_header(artifact).variants()) {
    const std::string_view library = locate(artifact, *variant->library());
    if (library.empty()) continue;
    const SelfContainedCode found = read_self_contained(library);
    const std::string start = cat(".Lcode", ++variants), target = cat(".Ltarget", variants);
    code << ".balign 4096\n" << start << ":\n";  // ARM's code finds its constants by the page.
    for (const auto& [address, offset, size] : found.segments) {
      code << ".org " << start << "+" << address << "\n"
           << include << scratch.size() + offset << "," << size << "\n";
    }
    scratch.append(library);
    names << target << ": " << string_data(variant->target()->string_view());
    for (const auto& [name, address] : found.functions) {
      names << ".Lname" << ++kernels << ": " << string_data(name);
      table << ".quad " << target << ",.Lname" << kernels << "," << start << "+" << address << "\n";
    }
  }
  return cat(".section .text.", symbol, ",\"ax\"\n", code.str(), ".section .rodata.", symbol,
             ",\"a\"\n.balign ", kFileAlignment, "\n.Lfile: ", include, "0,", data_bytes, "\n",
             names.str(), ".section .data.rel.ro.", symbol, ",\"aw\"\n.balign 8\n.Lkernels:\n",
             table.str(), ".globl ", symbol, "\n.type ", symbol, ",%object\n.size ", symbol, ",",
             sizeof(FlambeauEmbeddedModel), "\n", symbol, ": .quad ", kEmbeddedVersion, ",.Lfile,",
             data_bytes, ",.Lkernels,", kernels, "\n");
}

std::string header_of(const std::string& symbol) {
  return cat(kHeaderMark, R"(#pragma once

#include <flambeau/flambeau.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Give it to flambeau_model_load_embedded, or to flambeau::Model. */
extern const FlambeauEmbeddedModel )",
             symbol, R"(;

#ifdef __cplusplus
}
#endif
)");
}

}  // namespace

void write_object_file(const Bytes& artifact, const std::filesystem::path& path) {
  const std::filesystem::path header = std::filesystem::path(path).replace_extension(".h");
  std::error_code ignored;
  if (header == path || (std::filesystem::exists(header, ignored) &&
                         !read_file(header, kHeaderMark.size()).view.starts_with(kHeaderMark))) {
    throw InputError(
        cat("the header would replace ", header.string(), "; give the object file another name"));
  }
  if (artifact.view.size() > kMostEmbeddedBytes) {
    throw UnsupportedError("a model of 2 GB or more is too large to link; ship it as a .flam file");
  }
  const stored::Artifact& contents = read_header(artifact);
  verify_weights(artifact, contents);
  const Target processor = processor_of(contents);
  OutputFile scratch;
  const std::string symbol = symbol_for(path);
  write_file(path, assemble_text(assembly_of(artifact, symbol, scratch), processor));
  write_file(header, header_of(symbol));
}

}  // namespace flambeau
