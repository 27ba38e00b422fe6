#include "codegen/shared_object.h"

#include <llvm/Object/ELFObjectFile.h>

#include "base/error.h"

namespace flambeau {
namespace {

template <class T>
T or_refuse(llvm::Expected<T> result) {
  if (!result) {
    throw FormatError(cat("the model's code is damaged: ", toString(result.takeError())));
  }
  return std::move(*result);
}

}  // namespace

SelfContainedCode read_self_contained(std::string_view shared_object) {
  using namespace llvm::ELF;
  const auto file = or_refuse(llvm::object::ELF64LEObjectFile::create({shared_object, "kernels"}));
  for (const auto& section : or_refuse(file.getELFFile().sections())) {
    const bool is_variable =
        (section.sh_flags & SHF_WRITE) != 0 && section.sh_type != SHT_DYNAMIC &&
        or_refuse(file.getELFFile().getSectionName(section)) != ".relro_padding";
    if (section.sh_size != 0 && (is_variable || section.sh_type == SHT_RELA)) {
      throw UnsupportedError(
          "the model calls C functions that have variables or imports, so it cannot be an object "
          "file; ship it as a .flam file");
    }
  }
  SelfContainedCode code;
  for (const auto& segment : or_refuse(file.getELFFile().program_headers())) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
    code.segments.push_back({segment.p_vaddr, segment.p_offset, segment.p_filesz});
  }
  for (const auto& symbol : file.getDynamicSymbolIterators()) {
    if (symbol.getELFType() == STT_FUNC) {
      code.functions.emplace(or_refuse(symbol.getName()), or_refuse(symbol.getAddress()));
    }
  }
  return code;
}

}  // namespace flambeau
