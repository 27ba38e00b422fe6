/* A user's own object, which adds up what it is shown, and a user's own operator. */
#include <flambeau/extension.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  FlambeauObject base;
  float total;
} Tally;

static int64_t count_of(const FlambeauValue* x) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < x->rank; ++axis) count *= x->shape[axis];
  return count;
}

static void destroy(FlambeauObject* object) {
  printf("destroyed at %g\n", ((Tally*)object)->total);
  fflush(stdout);
  free(object);
}

/* NOLINTBEGIN(misc-use-internal-linkage): the model finds these by name. */

const char* tally_make(const FlambeauValue* inputs, FlambeauValue* outputs) {
  const int64_t start = *(const int64_t*)inputs[0].data;
  if (start < 0) return "a tally cannot start below zero";
  Tally* tally = malloc(sizeof(Tally));
  if (tally == NULL) return "out of memory";
  *tally = (Tally){.base = {.type = "Tally", .destroy = destroy}, .total = (float)start};
  outputs[0].object = &tally->base;
  return NULL;
}

const char* tally_add(const FlambeauValue* inputs, FlambeauValue* outputs) {
  Tally* tally = (Tally*)inputs[0].object;
  for (int64_t i = 0; i < count_of(&inputs[1]); ++i) {
    tally->total += ((const float*)inputs[1].data)[i];
  }
  *(float*)outputs[0].data = tally->total;
  return NULL;
}

const char* reverse(const FlambeauValue* inputs, FlambeauValue* outputs) {
  const int64_t count = count_of(inputs);
  for (int64_t i = 0; i < count; ++i) {
    ((float*)outputs[0].data)[i] = ((const float*)inputs[0].data)[count - 1 - i];
  }
  return NULL;
}

/* NOLINTEND(misc-use-internal-linkage) */
