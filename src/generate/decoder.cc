#include "generate/decoder.h"

namespace flambeau {
namespace {

TensorView vector_of(const Ints& items) {
  return {const_cast<int64_t*>(items.data()), DType::I64, {std::ssize(items)}};
}

TensorView object_of(const ObjectRef& object) { return {.shape = {}, .object = object}; }

stored::GenerationT settings_of(const Model& model) {
  const stored::Generation* stored = model.header().generation();
  if (stored == nullptr) throw InputError("this is no language model; make one with flambeau.llm");
  stored::GenerationT settings;
  stored->UnPackTo(&settings);
  return settings;
}

}  // namespace

CacheGroups cache_groups_of(const stored::GenerationT& model) {
  if (model.cache_groups.empty()) {
    constexpr int kMostLayers = 1 << 16;
    return {{sequence(0, std::clamp(model.layers, 0, kMostLayers)), model.kv_heads, model.head_dim,
             model.window, static_cast<DType>(model.page_dtype)}};
  }
  return mapped(model.cache_groups, [](const auto& group) {
    return CacheGroup{{group->layers.begin(), group->layers.end()},
                      group->kv_heads,
                      group->head_dim,
                      group->window,
                      static_cast<DType>(group->dtype),
                      0,
                      group->state_elements};
  });
}

Decoder::Decoder(std::shared_ptr<const Model> model)
    : own_session_(std::make_unique<Session>(std::move(model))),
      session_(*own_session_),
      settings_(settings_of(session_.model())) {}

Decoder::Decoder(Session& session) : session_(session), settings_(settings_of(session.model())) {}

ObjectRef Decoder::new_cache(int64_t pages, int64_t sequences) const {
  CacheGroups groups = cache_groups_of(settings_);
  for (CacheGroup& group : groups) group.pages = group.holds_states() ? 2 * sequences : pages;
  return ObjectRef::make<PagedCache>(std::move(groups));
}

std::vector<TensorView> Decoder::bind(int method, const Inputs& inputs) const {
  std::vector<TensorView> bound;
  for (const stored::Port* port : *model().function(method).inputs()) {
    const auto found = inputs.find(port->name()->string_view());
    if (found == inputs.end()) {
      throw FormatError(
          cat("the language model takes an unknown input, '", port->name()->str(), "'"));
    }
    bound.push_back(found->second);
  }
  return bound;
}

int64_t Decoder::length_of(const Source& source) const {
  return source.spectrogram.empty() ? std::ssize(source.tokens) : settings_.source_positions;
}

int64_t Decoder::mel_bins() const {
  return model().function(model().find_function("encode")).inputs()->Get(0)->example()->Get(0);
}

void Decoder::encode(const ObjectRef& cache, int64_t sequence, const Source& source) {
  const Ints sequences{sequence};
  const TensorView input = source.spectrogram.empty()
                               ? vector_of(source.tokens)
                               : TensorView{const_cast<float*>(source.spectrogram.data()),
                                            DType::F32,
                                            {mel_bins(), settings_.speech->frames}};
  const int method = model().find_function("encode");
  session_.run(
      bind(method,
           {{"source", input}, {"sequences", vector_of(sequences)}, {"cache", object_of(cache)}}),
      method);
}

void Decoder::add_images(const Row& row, int64_t first, Ints& layout,
                         std::vector<float>& features) const {
  for (int64_t at = first; at < first + std::ssize(row.tokens); ++at) {
    const auto [run, position] =
        row.images == nullptr ? PromptImages::Layout{0, {at, at, at}} : row.images->layout_at(at);
    layout.insert(layout.end(), {run, position[0], position[1], position[2]});
    features.resize(features.size() + settings_.images->width);
    if (run == 0) continue;
    std::ranges::copy(row.images->features_at(at), features.end() - settings_.images->width);
  }
}

std::span<float> Decoder::step(const ObjectRef& cache, const std::vector<Row>& rows) {
  Ints ids, sequences, counts, keep, lengths, sources, layout;
  std::vector<float> features;
  int64_t longest = 0;
  for (const Row& row : rows) {
    ids = joined(std::move(ids), row.tokens);
    sequences.push_back(row.sequence);
    counts.push_back(std::ssize(row.tokens));
    keep = joined(std::move(keep), sequence(std::ssize(ids) - row.wanted, std::ssize(ids)));
    const int64_t position = PagedCache::Lock(cache).length(row.sequence);
    for (int64_t i = 1; i <= counts.back(); ++i) {
      lengths.push_back(std::max(position + i, row.scaled_for));
    }
    sources.push_back(row.source);
    if (settings_.images) add_images(row, position, layout, features);
    longest = std::max(longest, position + counts.back());
  }
  const Ints span(longest);
  TensorView logits{nullptr, DType::F32, {std::ssize(keep), settings_.vocabulary}};
  logits_.reserve(logits.bytes());
  logits.data = logits_.data();
  Inputs inputs{{"ids", vector_of(ids)},         {"sequences", vector_of(sequences)},
                {"counts", vector_of(counts)},   {"keep", vector_of(keep)},
                {"lengths", vector_of(lengths)}, {"sources", vector_of(sources)},
                {"span", vector_of(span)},       {"cache", object_of(cache)}};
  if (settings_.images) {
    inputs["layout"] = {layout.data(), DType::I64, {std::ssize(ids), 4}};
    inputs["features"] = {features.data(), DType::F32, {std::ssize(ids), settings_.images->width}};
  }
  session_.run_into(bind(0, inputs), {&logits, 1});
  return {static_cast<float*>(logits.data), static_cast<size_t>(logits.count())};
}

}  // namespace flambeau
