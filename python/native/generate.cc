#include "generate.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "generate/encoder.h"
#include "generate/speech.h"

namespace nb = nanobind;

namespace flambeau {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// `mask(last)` takes the reply's last token, or None, and returns a bit mask of the tokens that
/// may follow.
Constraint python_constraint(nb::callable mask) {
  const std::shared_ptr<nb::callable> held(new nb::callable(std::move(mask)), [](nb::callable* f) {
    const nb::gil_scoped_acquire acquired;
    delete f;
  });
  return [held](const Ints& reply, std::span<float> logits) {
    const nb::gil_scoped_acquire acquired;
    const auto bits =
        nb::cast<nb::bytes>((*held)(reply.empty() ? nb::none() : nb::cast(reply.back())));
    const std::span bytes(static_cast<const uint8_t*>(bits.data()), bits.size());
    for (size_t token = 0; token < logits.size(); ++token) {
      if (token / 8 >= bytes.size() || (bytes[token / 8] >> token % 8 & 1) == 0) {
        logits[token] = -INFINITY;
      }
    }
  };
}

void bind_settings(nb::module_& module) {
  using S = stored::SpeechT;
  using G = stored::GenerationT;
  nb::enum_<stored::Rotary>(module, "Rotary")
      .value("FIXED", stored::Rotary::Fixed)
      .value("DYNAMIC", stored::Rotary::Dynamic)
      .value("LONG", stored::Rotary::Long)
      .value("LONG_FROM_START", stored::Rotary::LongFromStart);
  nb::class_<S>(module, "Speech")
      .def(nb::init<>())
      .def_rw("frame_samples", &S::frame_samples)
      .def_rw("hop", &S::hop)
      .def_rw("frames", &S::frames)
      .def_rw("languages", &S::languages)
      .def_rw("transcribe", &S::transcribe)
      .def_rw("translate", &S::translate)
      .def_rw("no_timestamps", &S::no_timestamps)
      .def_rw("suppressed", &S::suppressed)
      .def_rw("suppressed_at_start", &S::suppressed_at_start)
      .def_rw("first_timestamps", &S::first_timestamps);
  using D = stored::DecodingT;
  nb::enum_<stored::EarlyStopping>(module, "EarlyStopping")
      .value("HEURISTIC", stored::EarlyStopping::Heuristic)
      .value("AT_ONCE", stored::EarlyStopping::AtOnce)
      .value("NEVER", stored::EarlyStopping::Never);
  nb::class_<D>(module, "Decoding")
      .def_rw("repetition_penalty", &D::repetition_penalty)
      .def_rw("no_repeat_ngram_size", &D::no_repeat_ngram_size)
      .def_rw("encoder_no_repeat_ngram_size", &D::encoder_no_repeat_ngram_size)
      .def_rw("min_length", &D::min_length)
      .def_rw("min_new_tokens", &D::min_new_tokens)
      .def_rw("suppress_tokens", &D::suppress_tokens)
      .def_rw("begin_suppress_tokens", &D::begin_suppress_tokens)
      .def_rw("bad_words_ids", &D::bad_words_ids)
      .def_rw("forced_bos_token_id", &D::forced_bos_token_id)
      .def_rw("forced_eos_token_id", &D::forced_eos_token_id)
      .def_rw("num_beams", &D::num_beams)
      .def_rw("length_penalty", &D::length_penalty)
      .def_rw("early_stopping", &D::early_stopping)
      .def_rw("renormalize_logits", &D::renormalize_logits);
  using I = stored::ImagesT;
  nb::class_<I>(module, "Images")
      .def(nb::init<>())
      .def_rw("token", &I::token)
      .def_rw("width", &I::width)
      .def_rw("both_ways", &I::both_ways);
  nb::class_<G>(module, "Generation")
      .def(nb::init<>())
      .def_static("of",
                  [](const Model& model) {
                    const stored::Generation* stored = model.header().generation();
                    return std::shared_ptr<G>(stored == nullptr ? nullptr : stored->UnPack());
                  })
      .def("add_cache_group",
           [](G& g, std::vector<int> layers, int kv_heads, int head_dim, int window,
              const std::string& dtype, int state_elements) {
             g.cache_groups.push_back(std::make_unique<stored::CacheGroupT>(
                 stored::CacheGroupT{{},
                                     std::move(layers),
                                     kv_heads,
                                     head_dim,
                                     window,
                                     static_cast<uint8_t>(parse_dtype(dtype).value_or(DType::F32)),
                                     state_elements}));
           })
      .def("set_decoding",
           [](G& g, const D& decoding) { g.decoding = std::make_unique<D>(decoding); })
      .def_prop_rw(
          "images", [](const G& g) { return g.images.get(); },
          [](G& g, const I& images) { g.images = std::make_unique<I>(images); })
      .def_rw("vocabulary", &G::vocabulary)
      .def_rw("positions", &G::positions)
      .def_rw("context", &G::context)
      .def_rw("stop_tokens", &G::stop_tokens)
      .def_rw("rotary", &G::rotary)
      .def_rw("rotary_length", &G::rotary_length)
      .def_rw("start_tokens", &G::start_tokens)
      .def_rw("source_positions", &G::source_positions)
      .def_prop_rw(
          "speech", [](const G& g) { return g.speech.get(); },
          [](G& g, const S& speech) { g.speech = std::make_unique<S>(speech); });
}

void bind_requests(nb::module_& module) {
  using O = RequestOptions;
  nb::class_<O>(module, "RequestOptions")
      .def(nb::init<>())
      .def_rw("max_new_tokens", &O::max_new_tokens)
      .def_rw("temperature", &O::temperature)
      .def_rw("top_k", &O::top_k)
      .def_rw("top_p", &O::top_p)
      .def_rw("min_p", &O::min_p)
      .def_rw("decoding", &O::decoding)
      .def_rw("presence_penalty", &O::presence_penalty)
      .def_rw("frequency_penalty", &O::frequency_penalty)
      .def_prop_rw(
          "logit_bias", [](const O& o) { return *o.logit_bias; },
          [](O& o, LogitBias bias) {
            o.logit_bias = std::make_shared<const LogitBias>(std::move(bias));
          })
      .def_rw("seed", &O::seed)
      .def_rw("logprobs", &O::logprobs)
      .def_rw("prompt_logprobs", &O::prompt_logprobs)
      .def_rw("stop_tokens", &O::stop_tokens)
      .def_rw("max_batch", &O::max_batch)
      .def_rw("prefill_chunk", &O::prefill_chunk)
      .def_rw("speculate", &O::speculate)
      .def_rw("cache_salt", &O::cache_salt)
      .def_rw("caller", &O::caller);
  nb::class_<Token>(module, "Token")
      .def_ro("id", &Token::id)
      .def_ro("logprob", &Token::logprob)
      .def_ro("top_logprobs", &Token::top_logprobs);
  nb::class_<Request>(module, "Request")
      .def_prop_ro("has_output", &Request::has_output)
      .def_prop_ro("has_finished", &Request::has_finished)
      .def("take_prompt_tokens", &Request::take_prompt_tokens)
      .def("take", [](Request& request, int64_t most) {
        constexpr std::array<const char*, 4> kReasons{nullptr, "stop", "length", "cancelled"};
        const Request::OutputDelta delta = request.take(most);
        const char* reason = kReasons.at(static_cast<size_t>(delta.finish));
        return nb::make_tuple(delta.tokens, reason == nullptr ? nb::none() : nb::cast(reason),
                              delta.reused_tokens);
      });
}

void bind_images(nb::module_& module) {
  using Features = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  nb::class_<Image>(module, "Image")
      .def("__init__", [](Image* image, const Features& x, int64_t columns) {
        new (image)
            Image{std::make_shared<std::vector<float>>(x.data(), x.data() + x.size()), columns};
      });
  module.def("layout_of",
             [](const stored::ImagesT& model, const Ints& prompt, std::vector<Image> images) {
               const PromptImages placed(model, prompt, std::move(images));
               return mapped(sequence(0, std::ssize(prompt)), [&](int64_t i) {
                 const auto [run, position] = placed.layout_at(i);
                 return Ints{run, position[0], position[1], position[2]};
               });
             });
}

std::map<std::string, int64_t> statistics_of(const Engine& engine) {
  const EngineStatistics s = engine.statistics();
  return {{"pages", s.pages},
          {"free_pages", s.free_pages},
          {"prefix_pages", s.prefix_pages},
          {"running", s.running},
          {"waiting", s.waiting},
          {"steps", s.steps},
          {"prompt_tokens", s.prompt_tokens},
          {"reused_tokens", s.reused_tokens},
          {"new_tokens", s.new_tokens},
          {"drafted_tokens", s.drafted_tokens},
          {"accepted_tokens", s.accepted_tokens},
          {"preemptions", s.preemptions}};
}

std::shared_ptr<Request> submit(Engine& engine, Ints prompt, RequestOptions options,
                                uint32_t choice, std::optional<nb::callable> mask,
                                std::vector<Image> images) {
  options.choice = choice;
  if (mask) options.constraint = python_constraint(std::move(*mask));
  return engine.submit(std::move(prompt), options, std::move(images));
}

/// Each row has the fields of a Decoder::Row.
nb::ndarray<nb::numpy, float> take_step(
    Decoder& decoder, const ObjectRef& cache,
    const std::vector<std::tuple<int64_t, Ints, int64_t, int64_t, int64_t>>& given) {
  const auto rows =
      mapped(given, [](const auto& row) { return std::make_from_tuple<Decoder::Row>(row); });
  const nb::gil_scoped_release released;
  const std::span<float> logits = decoder.step(cache, rows);
  const auto vocabulary = static_cast<size_t>(decoder.settings().vocabulary);
  const nb::gil_scoped_acquire acquired;
  return {logits.data(), {logits.size() / vocabulary, vocabulary}};
}

using Samples = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// `watch` is called between steps, and may raise to stop the work.
Transcript transcribe_array(Engine& engine, const Samples& samples, std::optional<int64_t> language,
                            const std::string& task, std::optional<int64_t> max_new_tokens,
                            bool timestamps, Ints prompt, const nb::callable& watch) {
  const SpeechTask chosen = task == "transcribe"  ? SpeechTask::Transcribe
                            : task == "translate" ? SpeechTask::Translate
                                                  : SpeechTask::Unstated;
  const auto interrupt = [&] {
    const nb::gil_scoped_acquire acquired;
    watch();  // Python also handles any signal here.
  };
  const nb::gil_scoped_release released;
  return transcribe(engine, {samples.data(), samples.size()},
                    {language, chosen, max_new_tokens, timestamps, std::move(prompt), interrupt});
}

void bind_speech(nb::module_& module) {
  nb::class_<Segment>(module, "Segment")
      .def_ro("start", &Segment::start)
      .def_ro("end", &Segment::end)
      .def_ro("tokens", &Segment::tokens)
      .def_ro("mean_logprob", &Segment::mean_logprob)
      .def_ro("no_speech_probability", &Segment::no_speech_probability);
  nb::class_<Transcript>(module, "Transcript")
      .def_ro("tokens", &Transcript::tokens)
      .def_ro("segments", &Transcript::segments)
      .def_ro("language", &Transcript::language);
}

void bind_encoder(nb::module_& module) {
  using R = Encoder::Request;
  nb::class_<R>(module, "EncoderRequest")
      .def_prop_ro("has_finished", &R::has_finished)
      .def("cancel", &R::cancel)
      .def(
          "rows",
          [](const R& request) {
            const std::span<const float> rows = request.rows();
            const auto count = static_cast<size_t>(request.size());
            return nb::ndarray<nb::numpy, float>(const_cast<float*>(rows.data()),
                                                 {count, rows.size() / count});
          },
          nb::rv_policy::copy);
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<std::shared_ptr<const Model>, bool>())
      .def("submit",
           [](Encoder& encoder, const std::vector<std::tuple<Ints, Ints, int64_t>>& texts) {
             return encoder.submit(
                 mapped(texts, [](const auto& x) { return std::make_from_tuple<EncoderText>(x); }));
           })
      .def("step", &Encoder::step, WithoutGil())
      .def("statistics", [](const Encoder& encoder) -> std::map<std::string, int64_t> {
        const Encoder::Statistics s = encoder.statistics();
        return {{"waiting", s.waiting}, {"steps", s.steps}, {"prompt_tokens", s.tokens}};
      });
}

}  // namespace

void bind_generation(nb::module_& module) {
  bind_settings(module);
  bind_requests(module);
  bind_images(module);
  bind_speech(module);
  bind_encoder(module);
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<std::shared_ptr<const Model>>())
      .def_prop_ro("session", &Decoder::session)
      .def("new_cache", &Decoder::new_cache)
      .def("encode",
           [](Decoder& decoder, const ObjectRef& cache, int64_t sequence, Ints tokens,
              std::vector<float> spectrogram) {
             decoder.encode(cache, sequence, {std::move(tokens), std::move(spectrogram)});
           })
      .def("step", take_step, nb::rv_policy::copy);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<std::shared_ptr<const Model>, int64_t>())
      .def("submit", submit, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("default_options", &Engine::default_options)
      .def("room_after", &Engine::room_after)
      .def("step", &Engine::step, WithoutGil())
      .def("cancel", &Engine::cancel)
      .def("statistics", statistics_of)
      .def("transcribe", transcribe_array, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg(), nb::arg());
}

}  // namespace flambeau
