/* The Flambeau runtime: loads a compiled model and runs it. See docs/c-api.md. */
#ifndef FLAMBEAU_FLAMBEAU_H_
#define FLAMBEAU_FLAMBEAU_H_

#include <dlpack/dlpack.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this header is C. */

typedef enum {
  FLAMBEAU_OK = 0,
  FLAMBEAU_ERROR = 1,             /* The system failed, as when memory runs out. */
  FLAMBEAU_UNSUPPORTED_ERROR = 2, /* This processor cannot run the model. */
  FLAMBEAU_INPUT_ERROR = 3,       /* This call is wrong. */
  FLAMBEAU_FORMAT_ERROR = 4       /* This file is wrong. */
} FlambeauStatus;

/* Immutable: any number of threads may share one. */
typedef struct FlambeauModel FlambeauModel;
/* Working memory and state. It runs one call at a time. */
typedef struct FlambeauSession FlambeauSession;

/* NOLINTEND(modernize-use-using, performance-enum-size) */

/* The message of this thread's last failure, valid until its next. */
const char* flambeau_last_error(void);

/* With 0 threads, uses as many as the process can keep busy. The file holds native code: load only
   what you would trust as a shared library. It may be replaced or deleted afterwards. */
FlambeauStatus flambeau_model_load(const char* path, int threads, FlambeauModel** model);
/* Its sessions stay valid. Null is allowed. */
void flambeau_model_free(FlambeauModel* model);

size_t flambeau_model_input_count(const FlambeauModel* model);
size_t flambeau_model_output_count(const FlambeauModel* model);
/* Valid as long as the model is. Null if there is no such position. */
const char* flambeau_model_input_name(const FlambeauModel* model, size_t position);
const char* flambeau_model_output_name(const FlambeauModel* model, size_t position);

FlambeauStatus flambeau_session_create(const FlambeauModel* model, FlambeauSession** session);
/* Null is allowed. */
void flambeau_session_free(FlambeauSession* session);
/* Gives the model's state its first value again. */
FlambeauStatus flambeau_session_reset(FlambeauSession* session);

/* Inputs are borrowed, in the CPU's memory, with any strides; a bool has type code 6 and 8 bits.
   On success each output is a new row-major tensor, which the caller frees by calling its deleter.
   On failure `outputs` is left as it was. */
FlambeauStatus flambeau_session_run(FlambeauSession* session, const DLTensor* inputs,
                                    size_t input_count, DLManagedTensor** outputs,
                                    size_t output_count);

#ifdef __cplusplus
}
#endif

#endif /* FLAMBEAU_FLAMBEAU_H_ */
