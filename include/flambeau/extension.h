/* For C functions that a model calls. They need no library. See docs/nn.md. */
#ifndef FLAMBEAU_EXTENSION_H_
#define FLAMBEAU_EXTENSION_H_

#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using): this header is C. */

/* An opaque object begins with this. Its maker sets the first two fields, and zeroes the rest. */
typedef struct FlambeauObject {
  const char* type;
  /* Called once, when nothing refers to the object any more. */
  void (*destroy)(struct FlambeauObject* self);
  int64_t references;
  void* home;
} FlambeauObject;

/* A row-major tensor, or an object. */
typedef struct {
  void* data;
  const int64_t* shape;
  int64_t rank;
  FlambeauObject* object;
} FlambeauValue;

/* Reads the inputs, which are valid until it returns, and fills the outputs: the memory of a tensor
   is there already, and an object is set to a new one or to an input. Gives null, or a message that
   fails the call. */
typedef const char* FlambeauFunction(const FlambeauValue* inputs, FlambeauValue* outputs);

/* NOLINTEND(modernize-use-using) */

#endif /* FLAMBEAU_EXTENSION_H_ */
