// The C API's functions for a model.
#include "runtime/capi/c_api.h"

namespace flambeau {
namespace {

const char* name_at(const Ports& ports, size_t position) {
  return position < ports.size() ? ports[position]->name()->c_str() : nullptr;
}

FlambeauStatus load_by(
    const FlambeauLoadOptions* options, FlambeauModel** model,
    const std::function<std::shared_ptr<const Model>(const LoadOptions&)>& load) {
  return attempt([&] {
    FlambeauModel*& result = *non_null(model, "model");
    const FlambeauLoadOptions given =
        options == nullptr ? FlambeauLoadOptions() : whole_options(options);
    result = new FlambeauModel{load({given.threads, given.no_verify == 0, given.mmap != 0})};
  });
}

Bytes bytes_for(std::string_view file, bool in_place) {
  check_lead({file});  // Before much of another kind is copied.
  if (!in_place) return Bytes::aligned_copy(file);
  if (reinterpret_cast<uintptr_t>(file.data()) % kFileAlignment != 0) {
    throw InputError(cat("with `mmap`, the data must be aligned to ", kFileAlignment, " bytes"));
  }
  return {file};
}

}  // namespace
}  // namespace flambeau

using flambeau::attempt;
using flambeau::LoadOptions;
using flambeau::Model;
using flambeau::non_null;

FlambeauStatus flambeau_model_load(const char* path, int threads, FlambeauModel** model) {
  const FlambeauLoadOptions options{.size = sizeof options, .threads = threads};
  return flambeau_model_load_with(path, &options, model);
}

FlambeauStatus flambeau_model_load_with(const char* path, const FlambeauLoadOptions* options,
                                        FlambeauModel** model) {
  return flambeau::load_by(options, model, [&](const LoadOptions& how) {
    return Model::load(non_null(path, "path"), how);
  });
}

FlambeauStatus flambeau_model_load_memory(const void* data, size_t size,
                                          const FlambeauLoadOptions* options,
                                          FlambeauModel** model) {
  return flambeau::load_by(options, model, [&](const LoadOptions& how) {
    return Model::load(
        flambeau::bytes_for({static_cast<const char*>(non_null(data, "data")), size}, how.mmap),
        how);
  });
}

FlambeauStatus flambeau_model_load_embedded(const FlambeauEmbeddedModel* embedded,
                                            const FlambeauLoadOptions* options,
                                            FlambeauModel** model) {
  return flambeau::load_by(options, model, [&](const LoadOptions& how) {
    if (non_null(embedded, "embedded")->version != flambeau::kEmbeddedVersion) {
      throw flambeau::FormatError("the object file is from a later Flambeau than this runtime");
    }
    return Model::load(flambeau::Bytes{{embedded->file, embedded->file_bytes}}, how, embedded);
  });
}

FlambeauStatus flambeau_model_verify(const FlambeauModel* model) {
  return attempt([&] { non_null(model, "model")->model->verify_weights(); });
}

FlambeauStatus flambeau_model_asset(const FlambeauModel* model, const char* name, const char** data,
                                    size_t* size) {
  return attempt([&] {
    const auto asset = non_null(model, "model")->model->asset(non_null(name, "name"));
    if (!asset) throw flambeau::InputError(flambeau::cat("the model has no asset '", name, "'"));
    *non_null(data, "data") = asset->data();
    *non_null(size, "size") = asset->size();
  });
}

const char* flambeau_model_asset_name(const FlambeauModel* model, size_t position) {
  const auto* assets = model == nullptr ? nullptr : model->model->header().assets();
  return assets != nullptr && position < assets->size() ? assets->Get(position)->name()->c_str()
                                                        : nullptr;
}

size_t flambeau_model_method_count(const FlambeauModel* model) {
  return model == nullptr ? 0 : model->signatures.methods().size();
}

const FlambeauMethod* flambeau_model_method(const FlambeauModel* model, size_t position) {
  return position < flambeau_model_method_count(model) ? &model->signatures.methods()[position]
                                                       : nullptr;
}

FlambeauStatus flambeau_model_find_method(const FlambeauModel* model, const char* name,
                                          const FlambeauMethod** method) {
  return attempt([&] {
    const int position = flambeau::method_position(*non_null(model, "model")->model, name);
    *non_null(method, "method") = &model->signatures.methods().at(position);
  });
}

void flambeau_model_free(FlambeauModel* model) { delete model; }

size_t flambeau_model_input_count(const FlambeauModel* model) {
  return model == nullptr ? 0 : model->model->function().inputs()->size();
}

size_t flambeau_model_output_count(const FlambeauModel* model) {
  return model == nullptr ? 0 : model->model->function().outputs()->size();
}

const char* flambeau_model_input_name(const FlambeauModel* model, size_t position) {
  return model == nullptr ? nullptr
                          : flambeau::name_at(*model->model->function().inputs(), position);
}

const char* flambeau_model_output_name(const FlambeauModel* model, size_t position) {
  return model == nullptr ? nullptr
                          : flambeau::name_at(*model->model->function().outputs(), position);
}
