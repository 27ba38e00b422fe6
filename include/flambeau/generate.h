/* Generates token ids with a language model that flambeau.llm has saved. See docs/c-api.md. */
#ifndef FLAMBEAU_GENERATE_H_
#define FLAMBEAU_GENERATE_H_

#include "flambeau/flambeau.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this header is C. */

/* One queue, one batch and one KV cache. Any number of threads may use it at once. It has no thread
   of its own: a caller that waits for a token runs the model, for all requests at once. */
typedef struct FlambeauEngine FlambeauEngine;
/* One reply. Any thread may read or cancel it, and each token is returned only once. */
typedef struct FlambeauRequest FlambeauRequest;

/* Start from {.size = sizeof options, .max_new_tokens = n}: any other field that is zero has its
   default. docs/llm.md says what each does. Later releases may add fields at the end. */
typedef struct {
  size_t size;
  int64_t max_new_tokens;
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  double repetition_penalty, presence_penalty, frequency_penalty;
  const int64_t* biased_tokens;
  const double* biases;
  size_t bias_count;
  const int64_t* stop_tokens; /* If null, the model's own stop tokens are used. */
  size_t stop_count;
  uint64_t seed;
  int has_seed;
  int wants_logprobs;
  int64_t likeliest_count; /* With logprobs: how many top logprobs each token lists. */
  int64_t max_batch, prefill_chunk;
  int no_speculation;
  const char* cache_salt; /* Only requests with equal salts share cached prefixes. */
  int num_beams;
  int forced_bos_token_id, has_forced_bos_token; /* Such as a translation's target language. */
  int no_checkpoint_settings; /* Leaves out all that the checkpoint's generation config sets. */
} FlambeauRequestOptions;

typedef enum {
  FLAMBEAU_NOT_FINISHED = 0,
  FLAMBEAU_FINISHED_BY_STOP = 1, /* The last token was a stop token. */
  FLAMBEAU_FINISHED_BY_LENGTH = 2,
  FLAMBEAU_CANCELLED = 3
} FlambeauFinish;

typedef struct {
  int64_t id;
  float logprob;
} FlambeauLogprob;

/* The next token, or else the reason why the reply has finished. */
typedef struct {
  FlambeauFinish finish;
  int64_t id;
  float logprob;
  const FlambeauLogprob* likeliest; /* Valid until the request is freed. */
  size_t likeliest_count;
} FlambeauToken;

/* NOLINTEND(modernize-use-using, performance-enum-size) */

/* With a `cache_bytes` of 0, the cache has its default size. The model may be freed afterwards. */
FlambeauStatus flambeau_engine_create(const FlambeauModel* model, int64_t cache_bytes,
                                      FlambeauEngine** engine);
/* The engine's requests stay valid. Null is allowed. */
void flambeau_engine_free(FlambeauEngine* engine);
/* Counts the KV cache's pages. While no request runs, each is free or holds a reusable prefix. */
FlambeauStatus flambeau_engine_pages(const FlambeauEngine* engine, int64_t* all, int64_t* free,
                                     int64_t* prefixes);

/* Queues a request, or refuses it at once if it could not fit in the cache even alone. For an
   encoder-decoder, the prompt is the encoder's input. The prompt and the options are copied. */
FlambeauStatus flambeau_engine_submit(FlambeauEngine* engine, const int64_t* prompt, size_t count,
                                      const FlambeauRequestOptions* options,
                                      FlambeauRequest** request);
/* Waits for the next token. After the last, `finish` is set and the other fields mean nothing. */
FlambeauStatus flambeau_request_next(FlambeauRequest* request, FlambeauToken* token);
/* The tokens generated so far can still be read. Null is allowed. */
void flambeau_request_cancel(FlambeauRequest* request);
/* Also cancels the request. Null is allowed. */
void flambeau_request_free(FlambeauRequest* request);

/* For Whisper: from mono samples at 16 kHz, of any length, to an int64 vector of tokens, which the
   caller frees by calling its deleter. `language` is a token, or -1 to detect it. */
FlambeauStatus flambeau_engine_transcribe(FlambeauEngine* engine, const float* samples,
                                          size_t count, int64_t language, int translates,
                                          DLManagedTensor** tokens);

#ifdef __cplusplus
}
#endif

#endif /* FLAMBEAU_GENERATE_H_ */
