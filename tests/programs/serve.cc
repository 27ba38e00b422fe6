// Runs a model for tests/python/support/emulated.py, which states the protocol.
#include <cstdio>
#include <flambeau/flambeau.hpp>

namespace {

int64_t read_number() {
  int64_t number = 0;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void write_bytes(const void* data, int64_t count) {
  write_number(count);
  std::fwrite(data, 1, count, stdout);
}

struct Input {
  DLDataType dtype{static_cast<uint8_t>(read_number()), static_cast<uint8_t>(read_number()), 1};
  std::vector<int64_t> shape = std::vector<int64_t>(read_number());
  std::vector<int64_t> strides = shape;
  std::vector<char> data;

  Input() {
    for (int64_t& size : shape) size = read_number();
    for (int64_t& stride : strides) stride = read_number();
    data.resize(read_number());
    if (std::fread(data.data(), 1, data.size(), stdin) != data.size()) std::exit(1);
  }

  DLTensor tensor() {
    return {data.data(),
            {kDLCPU, 0},
            static_cast<int>(shape.size()),
            dtype,
            shape.data(),
            strides.data(),
            0};
  }
};

void write_tensor(const DLTensor& tensor) {
  int64_t bytes = tensor.dtype.bits / 8;
  write_number(tensor.dtype.code);
  write_number(tensor.dtype.bits);
  write_number(tensor.ndim);
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    write_number(tensor.shape[axis]);
    bytes *= tensor.shape[axis];
  }
  write_bytes(tensor.data, bytes);
}

void answer(flambeau::Session& session) {
  std::vector<Input> inputs(read_number());
  std::vector<DLTensor> tensors;
  tensors.reserve(inputs.size());
  for (Input& input : inputs) tensors.push_back(input.tensor());
  try {
    const std::vector<flambeau::Tensor> outputs = session.run(tensors);
    write_number(FLAMBEAU_OK);
    for (const flambeau::Tensor& output : outputs) write_tensor(output->dl_tensor);
    for (const Input& input : inputs) write_bytes(input.data.data(), std::ssize(input.data));
  } catch (const flambeau::Error& error) {
    const std::string message = error.what();
    write_number(error.status());
    write_bytes(message.data(), static_cast<int64_t>(message.size()));
  }
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  flambeau::Session session{flambeau::Model(argv[1], 2)};
  while (true) answer(session);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
