/* Makes the calls that build_and_run.py does. */
#include <flambeau/flambeau.h>
#include <stdio.h>
#include <stdlib.h>

static void check(FlambeauStatus status) {
  if (status == FLAMBEAU_OK) return;
  puts(flambeau_last_error());
  exit(1);
}

static FlambeauArgument integers(int64_t* data, int64_t* count) {
  const DLTensor tensor = {data, {kDLCPU, 0}, count != NULL, {kDLInt, 64, 1}, count, NULL, 0};
  return (FlambeauArgument){.tensor = tensor};
}

static void feed(FlambeauSession* session, int64_t* ids, int64_t count, int64_t sequence,
                 FlambeauObject* cache, FlambeauObject* tally) {
  const FlambeauArgument inputs[] = {
      integers(ids, &count), integers(&sequence, NULL), {.object = cache}, {.object = tally}};
  FlambeauResult results[3];
  check(flambeau_session_call(session, "feed", inputs, 4, results, 3));
  printf("gaps");
  for (int64_t i = 0; i < count; ++i) printf(" %g", ((float*)results[0].tensor->dl_tensor.data)[i]);
  printf(" total %g\n", *(float*)results[1].tensor->dl_tensor.data);
  for (int i = 0; i < 2; ++i) results[i].tensor->deleter(results[i].tensor);
  if (results[2].object != tally) exit(1);
  flambeau_object_release(results[2].object);
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  FlambeauModel* model = NULL;
  FlambeauSession* session = NULL;
  FlambeauObject* cache = NULL;
  check(flambeau_model_load(argv[1], 0, &model));
  check(flambeau_session_create(model, &session));
  check(flambeau_cache_create(
      &(FlambeauCacheSettings){.layers = 1, .heads = 1, .width = 2, .pages = 2}, &cache));

  int64_t start = 100, first = 0, second = 0, pages = 0;
  const FlambeauArgument from = integers(&start, NULL);
  FlambeauResult tally;
  check(flambeau_session_call(session, "start", &from, 1, &tally, 1));
  check(flambeau_cache_add(cache, &first));
  feed(session, (int64_t[]){0, 1}, 2, first, cache, tally.object);
  check(flambeau_cache_fork(cache, first, &second));
  feed(session, (int64_t[]){2}, 1, second, cache, tally.object);

  start = -1;
  if (flambeau_session_call(session, "start", &from, 1, &tally, 1) != FLAMBEAU_INPUT_ERROR) {
    return 1;
  }
  puts(flambeau_last_error());
  flambeau_session_free(session);
  flambeau_model_free(model);
  check(flambeau_cache_free_pages(cache, &pages));
  printf("free pages %d\n", (int)pages);
  flambeau_object_release(cache);
  flambeau_object_release(tally.object);
  return 0;
}
