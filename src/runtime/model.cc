#include "runtime/model.h"

#include "base/containers.h"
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
      threads_(choose_threads(threads)),
      library_(read_checked(file_, *variant_.library())),
      kernels_(mapped(*variant_.kernels(), [&](const flatbuffers::String* name) {
        return library_.find(name->c_str());
      })) {
  for (const stored::Function* function : *variant_.functions()) {
    if (function->calls() == nullptr) continue;
    for (const stored::Call* call : *function->calls()) {
      callees_.emplace(call, find_callee(call->function()->str(), library_));
    }
  }
}

int Model::find_function(std::string_view name) const {
  const auto names = mapped(*variant_.functions(),
                            [](const stored::Function* f) { return f->name()->string_view(); });
  if (contains(names, name)) return static_cast<int>(position_of(names, name));
  throw InputError(cat("the model has no method '", name, "'; it has ", join(names)));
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
