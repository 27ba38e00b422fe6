/* For writing C functions that a model calls. They need not link to Flambeau. See docs/nn.md. */
#ifndef FLAMBEAU_EXTENSION_H_
#define FLAMBEAU_EXTENSION_H_

#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using): this header is C. */

/* The first member of every opaque object. Set the first two fields, and zero the rest. */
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

/* Reads the inputs, which are valid until it returns, and fills the outputs. A tensor output is
   already allocated. Set an object output to a new object or to one of the inputs. Returns null on
   success, or an error message that fails the call. */
typedef const char* FlambeauFunction(const FlambeauValue* inputs, FlambeauValue* outputs);

/* NOLINTEND(modernize-use-using) */

#endif /* FLAMBEAU_EXTENSION_H_ */
