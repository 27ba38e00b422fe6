/* Generates two replies at once, one greedy and one sampled, from a file that `llm.save` wrote:
     generate chat.flam 1 4093 198
   The prompt and the replies are token ids. The file's asset "tokenizer.json" turns them into text,
   in any binding of the `tokenizers` library. */
#include <flambeau/generate.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMostTokens = 256, kReplies = 2 };

static FlambeauStatus print_reply(FlambeauRequest* request) {
  FlambeauToken token;
  FlambeauStatus status = flambeau_request_next(request, &token);
  while (status == FLAMBEAU_OK && token.finish == FLAMBEAU_NOT_FINISHED) {
    printf("%" PRId64 " ", token.id);
    status = flambeau_request_next(request, &token);
  }
  puts("");
  return status;
}

int main(int argc, char** argv) {
  if (argc < 3 || argc - 2 > kMostTokens) return 2;
  int64_t prompt[kMostTokens];
  for (int i = 2; i < argc; ++i) prompt[i - 2] = strtoll(argv[i], NULL, 10);
  const FlambeauRequestOptions options[kReplies] = {
      {.size = sizeof options[0], .max_new_tokens = 24},
      {.size = sizeof options[0],
       .max_new_tokens = 24,
       .temperature = 0.8,
       .top_p = 0.95,
       .seed = 1,
       .has_seed = 1}};

  FlambeauModel* model = NULL;
  FlambeauEngine* engine = NULL;
  FlambeauRequest* requests[kReplies] = {NULL, NULL};
  FlambeauStatus status = flambeau_model_load(argv[1], 0, &model);
  if (status == FLAMBEAU_OK) status = flambeau_engine_create(model, 0, &engine);
  for (int i = 0; i < kReplies && status == FLAMBEAU_OK; ++i) {
    status = flambeau_engine_submit(engine, prompt, argc - 2, &options[i], &requests[i]);
  }
  /* They are in one batch, so the second is made while the first is read. */
  for (int i = 0; i < kReplies && status == FLAMBEAU_OK; ++i) status = print_reply(requests[i]);
  if (status != FLAMBEAU_OK) fprintf(stderr, "%s\n", flambeau_last_error());

  for (int i = 0; i < kReplies; ++i) flambeau_request_free(requests[i]);
  flambeau_engine_free(engine);
  flambeau_model_free(model);
  return status != FLAMBEAU_OK;
}
