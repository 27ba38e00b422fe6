// Calls the methods of a compiled language model. Its `main` runs one step, and takes whichever
// of these inputs it needs, by name:
//   ids        the new tokens of all sequences, concatenated
//   sequences  their ids in the cache, and `counts`, how many of the tokens each one has
//   keep       the indices in `ids` whose logits are wanted
//   lengths    for each token, the length that RoPE is scaled for
//   span       as many zeros as the longest sequence has tokens after the step
//   features   for each token, its row of an image's features, or zeros
//   layout     for each token, the four numbers of a PromptImages::Layout
//   sources    for each sequence, the cache sequence that holds its encoder's keys and values
//   cache      the paged KV cache
// An encoder-decoder also has `encode(source, sequences, cache)`, which fills such a source.
// A model that takes images has `image`, which turns a processor's arrays into features.
#pragma once

#include "generate/images.h"
#include "runtime/kv_cache/paged_cache.h"
#include "runtime/vm/session.h"

namespace flambeau {

/// What an encoder reads: tokens, or else a spectrogram of [mel bins, frames].
struct Source {
  Ints tokens = {};
  std::vector<float> spectrogram = {};
};

/// The groups of a model's KV cache, with no pages yet.
CacheGroups cache_groups_of(const stored::GenerationT& model);

class Decoder {
 public:
  /// One sequence's part in a step.
  struct Row {
    int64_t sequence;
    Ints tokens;
    int64_t wanted = 1;      ///< Return the logits of this many of the last tokens.
    int64_t scaled_for = 0;  ///< RoPE is scaled for at least this sequence length.
    int64_t source = 0;
    const PromptImages* images = nullptr;
  };

  /// Throws an InputError if it is no language model.
  explicit Decoder(std::shared_ptr<const Model> model);
  /// Borrows the session.
  explicit Decoder(Session& session);

  const stored::GenerationT& settings() const { return settings_; }
  const Model& model() const { return session_.model(); }
  Session& session() { return session_; }
  bool has_encoder() const { return !settings_.start_tokens.empty(); }

  /// A cache with `pages` pages in each group of keys and values, and with the recurrent states of
  /// this many sequences.
  ObjectRef new_cache(int64_t pages, int64_t sequences) const;
  /// The number of positions that the encoder's output takes in the cache.
  int64_t length_of(const Source& source) const;
  /// For a model of speech.
  int64_t mel_bins() const;

  void encode(const ObjectRef& cache, int64_t sequence, const Source& source);
  /// Returns the wanted logits of each row in turn. They are valid until the next step.
  std::span<float> step(const ObjectRef& cache, const std::vector<Row>& rows);

 private:
  using Inputs = std::map<std::string_view, TensorView>;
  std::vector<TensorView> bind(int method, const Inputs& inputs) const;

  /// Adds the inputs that a model with images takes for a row whose first token is at `first`.
  void add_images(const Row& row, int64_t first, Ints& layout, std::vector<float>& features) const;

  std::unique_ptr<Session> own_session_;
  Session& session_;
  stored::GenerationT settings_;
  Allocation logits_;
};

}  // namespace flambeau
