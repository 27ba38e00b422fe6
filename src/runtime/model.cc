#include "runtime/model.h"

#include "abi/kernel.h"
#include "base/containers.h"
#include "base/error.h"
#include "base/resources.h"
#include "base/target.h"
#include "runtime/devices/executor.h"
#include "runtime/devices/library.h"

namespace flambeau {
namespace {

const stored::Variant& choose_variant(const stored::Artifact& header) {
  for (const stored::Variant* variant : *header.variants()) {
    if (host_supports(variant->target()->string_view())) return *variant;
  }
  if (header.variants()->size() == 0) throw FormatError("the model has no code");
  return **header.variants()->rbegin();
}

Device& device_for(const stored::Artifact& header, const stored::Variant& variant) {
  const std::string_view name = variant.target()->string_view();
  if (backend_of(name) == Backend::Cuda) return cuda_device();
  if (backend_of(name) == Backend::OpenCl) return opencl_device();
  if (host_supports(name)) return host_device();
  const auto target = [](const stored::Variant* each) { return each->target()->str(); };
  throw UnsupportedError(
      cat("the model was compiled for ", join(*header.variants(), " and ", target),
          ", which this processor cannot run",
          name.ends_with("-amx") ? ", or Linux does not let this process use AMX" : "",
          "; compile it again with --target host"));
}

/// Emulated float64 is good enough for a model's internal sums and sizes, but some of its functions
/// are too inexact for float64 inputs and outputs. Rank 0 is allowed, since that is a Python float.
void require_float64_for_ports(const stored::Variant& variant, const Device& device) {
  if (device.has_float64()) return;
  for (const stored::Function* function : *variant.functions()) {
    for (const auto* ports : {function->inputs(), function->outputs()}) {
      for (const stored::Port* port : *ports) {
        if (real_type(static_cast<DType>(port->dtype())) != DType::F64 ||
            port->sizes()->size() == 0) {
          continue;
        }
        throw UnsupportedError(
            cat("'", port->name()->str(), "' holds float64, which ", device.name(),
                " lacks; use float32, or choose another with FLAMBEAU_OPENCL_DEVICE"));
      }
    }
  }
}

int choose_threads(int wanted) {
  if (wanted < 0 || wanted > kMostThreads) {
    throw InputError(cat("expected between 1 and ", kMostThreads, " threads, got ", wanted));
  }
  return wanted != 0 ? wanted : std::min(usable_processors(), kMostThreads);
}

}  // namespace

Resident::Resident(const Bytes& file, const stored::Artifact& header,
                   const stored::Variant& variant, const FlambeauEmbeddedModel* embedded)
    : device_(device_for(header, variant)) {
  require_float64_for_ports(variant, device_);
  const std::string_view library = locate(file, *variant.library());
  if (embedded != nullptr) {
    library_ = std::make_unique<LinkedKernels>(std::span(embedded->kernels, embedded->kernel_count),
                                               variant.target()->string_view());
  } else if (device_.is_host() || !library.empty()) {
    library_ = host_device().load({&library, 1});
  }
  if (!device_.is_host()) {
    if (variant.images() == nullptr || variant.images()->size() == 0) {
      throw FormatError("the model has no code");
    }
    device_code_ = device_.load(mapped(
        *variant.images(), [&](const stored::Extent* image) { return locate(file, *image); }));
  }
  for (const flatbuffers::String* name : *variant.kernels()) {
    kernels_.push_back((device_code_ ? device_code_ : library_)->find(name->c_str()));
  }
  for (const stored::Function* function : *variant.functions()) {
    if (function->calls() == nullptr) continue;
    for (const stored::Call* call : *function->calls()) {
      callees_.emplace(call, find_callee(*call, library_.get()));
    }
  }
  for (const stored::Extent* weight : *header.weights()) place(locate(file, *weight));
  if (device_code_ && variant.has_copier()) copier_ = device_code_->find(kCopierName);
  device_.synchronise();  // Any stream may now read the weights.
}

Resident::~Resident() {
  uploaded_.clear();
  device_.drain();
}

void Resident::place(std::string_view weight) {
  // The cast is safe, since kernels only read weights.
  if (device_.is_host()) return weights_.push_back(const_cast<char*>(weight.data()));
  Allocation& memory = uploaded_.emplace_back();
  memory.reserve(std::ssize(weight), device_);
  device_.upload(memory.data(), weight.data(), std::ssize(weight));
  weights_.push_back(memory.data());
}

Model::Model(Bytes file, int threads, const FlambeauEmbeddedModel* embedded)
    : file_(std::move(file)),
      header_(read_header(file_)),
      variant_(choose_variant(header_)),
      threads_(choose_threads(threads)),
      embedded_(embedded) {}

const Resident& Model::resident() const {
  const std::scoped_lock lock(mutex_);
  if (!resident_) resident_ = std::make_unique<Resident>(file_, header_, variant_, embedded_);
  return *resident_;
}

int Model::find_function(std::string_view name) const {
  const auto names = mapped(*variant_.functions(),
                            [](const stored::Function* f) { return f->name()->string_view(); });
  if (contains(names, name)) return static_cast<int>(position_of(names, name));
  throw InputError(cat("the model has no method '", name, "'; it has ", join(names)));
}

std::optional<std::string_view> Model::asset(std::string_view name) const {
  if (header_.assets() == nullptr) return std::nullopt;
  for (const stored::Asset* each : *header_.assets()) {
    if (each->name()->string_view() == name) return locate(file_, *each->data());
  }
  return std::nullopt;
}

std::shared_ptr<const Model> Model::load(const std::filesystem::path& path,
                                         const LoadOptions& options) {
  const Bytes lead = read_file(path, kLeadBytes);
  try {
    check_lead(lead);  // Before a large file of another kind is read whole.
    return load(options.mmap ? map_file(path) : read_file(path), options);
  } catch (const FormatError& error) {
    throw FormatError(cat(path.string(), ": ", error.what()));
  }
}

std::shared_ptr<const Model> Model::load(Bytes file, const LoadOptions& options,
                                         const FlambeauEmbeddedModel* embedded) {
  auto model = std::make_shared<const Model>(std::move(file), options.threads, embedded);
  if (options.verify) model->verify_weights();
  model->resident();
  return model;
}

bool draws_random_numbers(const stored::Function& function) {
  const auto is_draw = [](const stored::Call* call) {
    return call->function()->string_view() == builtin::Draw<InCall>::kTraits.name;
  };
  const auto* calls = function.calls();
  return calls != nullptr && std::any_of(calls->begin(), calls->end(), is_draw);
}

}  // namespace flambeau
