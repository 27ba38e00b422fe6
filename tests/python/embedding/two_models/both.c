/* Prints what each of two models inside the program gives for 300 rows of 64 ones. */
#include <stdio.h>

#include "features.h"
#include "first.h"

enum { kRows = 300, kWidth = 64 };

static int print_last_row(const FlambeauEmbeddedModel* embedded) {
  static float ones[kRows * kWidth];
  for (int i = 0; i < kRows * kWidth; ++i) ones[i] = 1;
  int64_t shape[] = {kRows, kWidth};
  const DLTensor x = {ones, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  const FlambeauLoadOptions options = {.size = sizeof options, .threads = 2};
  FlambeauModel* model = NULL;
  FlambeauSession* session = NULL;
  DLManagedTensor* y = NULL;
  if (flambeau_model_load_embedded(embedded, &options, &model) != FLAMBEAU_OK ||
      flambeau_session_create(model, &session) != FLAMBEAU_OK ||
      flambeau_session_run(session, &x, 0, &y, 1) != FLAMBEAU_INPUT_ERROR ||
      flambeau_session_run(session, &x, 1, &y, 1) != FLAMBEAU_OK) {
    puts(flambeau_last_error());
    return 1;
  }
  const int64_t width = y->dl_tensor.shape[1];
  const float* last = (const float*)y->dl_tensor.data + (kRows - 1) * width;
  for (int64_t i = 0; i < width; ++i) printf("%.9g ", last[i]);
  puts("");
  y->deleter(y);
  flambeau_session_free(session);
  flambeau_model_free(model);
  return 0;
}

int main(void) { return print_last_row(&first_flam) || print_last_row(&features_flam); }
