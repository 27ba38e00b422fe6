#include "runtime/model.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/processors.h"
#include "base/target.h"
#include "runtime/thread_pool.h"

namespace flambeau {
namespace {

const stored::Variant& choose_variant(const stored::Artifact& header) {
  for (const stored::Variant* variant : *header.variants()) {
    if (host_supports(variant->target()->string_view())) return *variant;
  }
  const auto target = [](const stored::Variant* variant) { return variant->target()->str(); };
  throw UnsupportedError(
      cat("the model was compiled for ", join(*header.variants(), " and ", target),
          ", which this processor cannot run; compile it again with --target host"));
}

int choose_threads(int wanted) {
  if (wanted < 0 || wanted > kMostThreads) {
    throw InputError(cat("expected between 1 and ", kMostThreads, " threads, got ", wanted));
  }
  return wanted != 0 ? wanted : std::min(usable_processors(), kMostThreads);
}

}  // namespace

Model::Model(Bytes file, int threads)
    : file_(std::move(file)),
      header_(read_header(file_)),
      variant_(choose_variant(header_)),
      threads_(choose_threads(threads)) {
  library_file_.append(read_checked(file_, *variant_.library()));
  void* handle = dlopen(library_file_.handle_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw Error(cat("cannot load the model's code: ", dlerror()));
  library_ = {handle, dlclose};
  for (const flatbuffers::String* name : *variant_.kernels()) {
    kernels_.push_back(reinterpret_cast<KernelFunction>(dlsym(handle, name->c_str())));
    if (kernels_.back() == nullptr) throw FormatError(cat("the model's code lacks ", name->str()));
  }
}

std::shared_ptr<const Model> Model::load(const std::filesystem::path& path, int threads) {
  Bytes file = map_file(path);
  try {
    return std::make_shared<const Model>(std::move(file), threads);
  } catch (const FormatError& error) {
    throw FormatError(cat(path.string(), ": ", error.what()));
  }
}

}  // namespace flambeau
