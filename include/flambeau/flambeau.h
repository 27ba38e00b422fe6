/* The Flambeau runtime: loads a compiled model and runs it. See docs/c-api.md. */
#ifndef FLAMBEAU_FLAMBEAU_H_
#define FLAMBEAU_FLAMBEAU_H_

#include <dlpack/dlpack.h>
#include <stddef.h>

#include "flambeau/extension.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this header is C. */

typedef enum {
  FLAMBEAU_OK = 0,
  FLAMBEAU_ERROR = 1,             /* The system failed, as when memory runs out. */
  FLAMBEAU_UNSUPPORTED_ERROR = 2, /* This machine cannot run the model. */
  FLAMBEAU_INPUT_ERROR = 3,       /* An argument of the call is invalid. */
  FLAMBEAU_FORMAT_ERROR = 4,      /* A file is missing, damaged or of the wrong kind. */
  FLAMBEAU_CANCELLED_ERROR = 5,   /* The call's cancellation was triggered. */
  FLAMBEAU_TIMEOUT_ERROR = 6      /* The call ran past its deadline. */
} FlambeauStatus;

/* Immutable: any number of threads may share one. */
typedef struct FlambeauModel FlambeauModel;
/* Working memory and state. Any number of threads may share one. Their calls run concurrently, or
   one at a time if the model has state or draws random numbers. */
typedef struct FlambeauSession FlambeauSession;

/* Stops the calls that were given it. Any thread may trigger it. */
typedef struct FlambeauCancellation FlambeauCancellation;
/* A model inside the program. The header from `flambeau compile --emit object` declares one. */
typedef struct FlambeauEmbeddedModel FlambeauEmbeddedModel;

/* One size of a tensor. It is fixed if `least` equals `most`. INT64_MAX stands for no bound. */
typedef struct {
  const char* text; /* For display, such as "768", "batch" or "2 * batch". */
  int64_t least, most;
} FlambeauSize;

/* An input or an output. */
typedef struct {
  const char* name;
  const char* object; /* The type of an opaque object, or null for a tensor. */
  DLDataType dtype;
  size_t rank;
  const FlambeauSize* sizes;
  int is_written; /* Whether a call writes to this input. */
} FlambeauPort;

typedef struct {
  const char* name;
  size_t input_count, output_count;
  const FlambeauPort *inputs, *outputs;
} FlambeauMethod;

/* An input of a method: the object if that is not null, and otherwise the tensor. */
typedef struct {
  DLTensor tensor;
  FlambeauObject* object;
} FlambeauArgument;

/* One of the two is null, and the caller owns the other. */
typedef struct {
  DLManagedTensor* tensor;
  FlambeauObject* object;
} FlambeauResult;

/* A page holds 16 tokens of every layer. `heads` is the number of KV heads, and `width` is
   head_dim. With a sliding `window`, a sequence keeps only the pages that its last `window` tokens
   need; 0 keeps all. */
typedef struct {
  int64_t layers, heads, width, pages, window;
  int is_float16;
} FlambeauCacheSettings;

/* Start from {.size = sizeof options}: any other field that is zero has its default. */
typedef struct {
  size_t size;
  int threads;
  int no_verify; /* Skips the weights' checksums, which saves reading them all. */
  /* Maps the weights, so that processes share one copy. The file may then be replaced or deleted,
     but must not be written to in place, as `cp` does. */
  int mmap;
} FlambeauLoadOptions;

/* Start from {.size = sizeof options}: any other field that is zero has its default. A call that is
   stopped ends between two kernels, or between the slices of a long one. */
typedef struct {
  size_t size;
  const char* method; /* By default, the first. */
  const FlambeauCancellation* cancellation;
  /* From the start of the call, including any wait for the session. A negative one has passed. */
  double timeout_seconds;
} FlambeauCallOptions;

/* NOLINTEND(modernize-use-using, performance-enum-size) */

/* The library's version, such as "0.2.0". */
const char* flambeau_version(void);

/* The message of this thread's last failure. It is valid until the thread's next failure. */
const char* flambeau_last_error(void);

/* Every function that takes FlambeauLoadOptions also takes null.
   With 0 threads, uses as many as the process can keep busy. The file holds native code: load only
   what you would trust as a shared library. The whole file is read and checked for damage, and is
   not needed afterwards. */
FlambeauStatus flambeau_model_load(const char* path, int threads, FlambeauModel** model);
FlambeauStatus flambeau_model_load_with(const char* path, const FlambeauLoadOptions* options,
                                        FlambeauModel** model);
/* Loads the bytes of a .flam file, which are copied. With `mmap` they are used in place: they must
   then be aligned to 64 bytes, and outlive the model and all that is made from it. */
FlambeauStatus flambeau_model_load_memory(const void* data, size_t size,
                                          const FlambeauLoadOptions* options,
                                          FlambeauModel** model);
/* Uses the code and the weights where they are in the program. It opens no file. */
FlambeauStatus flambeau_model_load_embedded(const FlambeauEmbeddedModel* embedded,
                                            const FlambeauLoadOptions* options,
                                            FlambeauModel** model);
/* Verifies the weights' checksums, as loading does unless `no_verify` is set. */
FlambeauStatus flambeau_model_verify(const FlambeauModel* model);
/* Bytes that are stored with the model, such as "tokenizer.json". They are valid as long as the
   model is, and are not null-terminated. */
FlambeauStatus flambeau_model_asset(const FlambeauModel* model, const char* name, const char** data,
                                    size_t* size);
/* Valid as long as the model is. Null if there is no such position. */
const char* flambeau_model_asset_name(const FlambeauModel* model, size_t position);
/* The model's sessions stay valid. Null is allowed. */
void flambeau_model_free(FlambeauModel* model);

size_t flambeau_model_method_count(const FlambeauModel* model);
/* Valid as long as the model is. Null if there is no such position. */
const FlambeauMethod* flambeau_model_method(const FlambeauModel* model, size_t position);
/* The method of that name, or the first if `name` is null. */
FlambeauStatus flambeau_model_find_method(const FlambeauModel* model, const char* name,
                                          const FlambeauMethod** method);

/* These four describe the first method. */
size_t flambeau_model_input_count(const FlambeauModel* model);
size_t flambeau_model_output_count(const FlambeauModel* model);
/* Valid as long as the model is. Null if there is no such position. */
const char* flambeau_model_input_name(const FlambeauModel* model, size_t position);
const char* flambeau_model_output_name(const FlambeauModel* model, size_t position);

FlambeauStatus flambeau_session_create(const FlambeauModel* model, FlambeauSession** session);
/* Null is allowed. */
void flambeau_session_free(FlambeauSession* session);
/* Restores the model's initial state, and restarts the random numbers from the seed. */
FlambeauStatus flambeau_session_reset(FlambeauSession* session);
/* Gives the working memory back to the system, and keeps the state. Calls that are running keep
   theirs. The next call is slower. */
FlambeauStatus flambeau_session_trim(FlambeauSession* session);
/* Fixes the random numbers of the calls that follow. Without a seed they differ on every run. */
FlambeauStatus flambeau_session_seed(FlambeauSession* session, uint64_t seed);
/* For a model compiled for cuda: later calls run on this stream instead of the default one. The
   stream must outlive the session, and the outputs and caches that were used on it. */
FlambeauStatus flambeau_session_set_stream(FlambeauSession* session, void* stream);

/* Inputs are borrowed, and may have any strides; a bool has type code 6 and 8 bits. They are in the
   CPU's memory or, for a model compiled for cuda, on the first CUDA device. If any input is on the
   device, the outputs are too, and they are ready in stream order on the session's stream. On
   success each output is a new row-major tensor, which the caller frees by calling its deleter. On
   failure `outputs` is left as it was. */
FlambeauStatus flambeau_session_run(FlambeauSession* session, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs,
                                    size_t output_count);

/* As flambeau_session_run, but the results are written to your own tensors, which may have any
   strides and must not overlap each other or the inputs. A warm call then allocates no tensor. If
   an output's size is wrong, the message gives the right one, and nothing has changed. The
   exception is a size that depends on data, which may be found only after the state has begun to
   change; the message then asks for a reset. After any other failure the outputs may be partly
   written. */
FlambeauStatus flambeau_session_run_into(FlambeauSession* session, const DLTensor* inputs,
                                         size_t input_count, const DLTensor* outputs,
                                         size_t output_count);

/* As flambeau_session_run, but calls any method by name, and takes objects as well as tensors. */
FlambeauStatus flambeau_session_call(FlambeauSession* session, const char* method,
                                     const FlambeauArgument* inputs, size_t input_count,
                                     FlambeauResult* outputs, size_t output_count);

/* As flambeau_session_call and flambeau_session_run_into, with options, which may be null. */
FlambeauStatus flambeau_session_call_with(FlambeauSession* session,
                                          const FlambeauCallOptions* options,
                                          const FlambeauArgument* inputs, size_t input_count,
                                          FlambeauResult* outputs, size_t output_count);
FlambeauStatus flambeau_session_run_into_with(FlambeauSession* session,
                                              const FlambeauCallOptions* options,
                                              const DLTensor* inputs, size_t input_count,
                                              const DLTensor* outputs, size_t output_count);

/* The shapes that a call with these inputs would give. It runs nothing, and reads no input's data,
   which may be null. Each of `shapes` has room for its output's rank. A null `method` is the first.
   It gives FLAMBEAU_UNSUPPORTED_ERROR if a size is known only when the model runs. */
FlambeauStatus flambeau_session_output_shapes(FlambeauSession* session, const char* method,
                                              const DLTensor* inputs, size_t input_count,
                                              int64_t* const* shapes, size_t output_count);

FlambeauStatus flambeau_cancellation_create(FlambeauCancellation** cancellation);
/* It stays triggered, so it also stops later calls. A signal handler may call this. */
void flambeau_cancellation_trigger(FlambeauCancellation* cancellation);
/* No call may still be using it. Null is allowed. */
void flambeau_cancellation_free(FlambeauCancellation* cancellation);

/* An object that you make yourself must be retained before its first use. Null is allowed. */
void flambeau_object_retain(FlambeauObject* object);
void flambeau_object_release(FlambeauObject* object);

/* The paged KV cache. Only one thread may use a cache at a time. A failure changes no sequence. */
FlambeauStatus flambeau_cache_create(const FlambeauCacheSettings* settings, FlambeauObject** cache);
FlambeauStatus flambeau_cache_add(FlambeauObject* cache, int64_t* sequence);
/* The new sequence shares its parent's pages, copy-on-write. */
FlambeauStatus flambeau_cache_fork(FlambeauObject* cache, int64_t parent, int64_t* sequence);
FlambeauStatus flambeau_cache_remove(FlambeauObject* cache, int64_t sequence);
/* Removes the sequence's last `tokens` tokens. */
FlambeauStatus flambeau_cache_roll_back(FlambeauObject* cache, int64_t sequence, int64_t tokens);
FlambeauStatus flambeau_cache_length(FlambeauObject* cache, int64_t sequence, int64_t* tokens);
FlambeauStatus flambeau_cache_free_pages(FlambeauObject* cache, int64_t* pages);

#ifdef __cplusplus
}
#endif

#endif /* FLAMBEAU_FLAMBEAU_H_ */
