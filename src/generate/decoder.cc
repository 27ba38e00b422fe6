#include "generate/decoder.h"

#include "runtime/kv_cache/paged_cache.h"

namespace flambeau {
namespace {

TensorView vector_of(const Ints& items) {
  return {const_cast<int64_t*>(items.data()), DType::I64, {std::ssize(items)}};
}

TensorView object_of(const ObjectRef& object) { return {.shape = {}, .object = object}; }

}  // namespace

Decoder::Decoder(std::shared_ptr<const Model> model) : session_(std::move(model)) {
  const stored::Generation* stored = this->model().header().generation();
  if (stored == nullptr) throw InputError("this is no language model; make one with flambeau.llm");
  stored->UnPackTo(&settings_);
}

int64_t Decoder::page_bytes() const {
  return checked_bytes(static_cast<DType>(settings_.page_dtype),
                       {settings_.layers, 2, settings_.heads, kPageTokens, settings_.width});
}

ObjectRef Decoder::new_cache(int64_t pages) const {
  const stored::GenerationT& s = settings_;
  return ObjectRef::make<PagedCache>(PagedCache::Settings{
      s.layers, s.heads, s.width, pages, s.window, static_cast<DType>(s.page_dtype)});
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
  session_.run(std::array{input, vector_of(sequences), object_of(cache)},
               model().find_function("encode"));
}

std::span<float> Decoder::step(const ObjectRef& cache, const std::vector<Row>& rows) {
  Ints ids, sequences, counts, keep, lengths, sources;
  for (const Row& row : rows) {
    ids = joined(std::move(ids), row.tokens);
    sequences.push_back(row.sequence);
    counts.push_back(std::ssize(row.tokens));
    keep = joined(std::move(keep), sequence(std::ssize(ids) - row.wanted, std::ssize(ids)));
    for (int64_t i = 1; i <= counts.back(); ++i) {
      lengths.push_back(std::max(row.position + i, row.scaled_for));
    }
    sources.push_back(row.source);
  }
  TensorView logits{nullptr, DType::F32, {std::ssize(keep), settings_.vocabulary}};
  logits_.reserve(logits.bytes());
  logits.data = logits_.data();
  session_.run_into(
      std::array{vector_of(ids), vector_of(sequences), vector_of(counts), vector_of(keep),
                 vector_of(lengths), vector_of(sources), object_of(cache)},
      {&logits, 1});
  return {static_cast<float*>(logits.data), static_cast<size_t>(logits.count())};
}

}  // namespace flambeau
