/* Runs a model that takes one float32 [n, 4] and gives one, such as ../softmax.ir. */
#include <flambeau/flambeau.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  float data[] = {1, 2, 3, 4};
  int64_t shape[] = {1, 4};
  const DLTensor input = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};

  FlambeauModel* model = NULL;
  FlambeauSession* session = NULL;
  DLManagedTensor* output = NULL;
  FlambeauStatus status = flambeau_model_load(argv[1], 0, &model);
  if (status == FLAMBEAU_OK) status = flambeau_session_create(model, &session);
  if (status == FLAMBEAU_OK) status = flambeau_session_run(session, &input, 1, &output, 1);
  if (status == FLAMBEAU_OK) {
    const float* y = output->dl_tensor.data;
    printf("%s: %.4f %.4f %.4f %.4f\n", flambeau_model_output_name(model, 0), y[0], y[1], y[2],
           y[3]);
    output->deleter(output);
  } else {
    puts(flambeau_last_error());
  }
  flambeau_session_free(session);
  flambeau_model_free(model);
  return status != FLAMBEAU_OK;
}
