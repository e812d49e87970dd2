// A small linear layer, for which setting up a oneDNN primitive would cost more than the product.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "panels.h"

namespace halfproof {
namespace {

template <typename T>
at::Tensor run_linear(const at::Tensor& input, const at::Tensor& panels, const at::Tensor& bias) {
  const Rows<T> x(input);
  const int64_t outputs = bias.numel(), columns = round_up(outputs, kPanel);
  const T* weights = values<T>(panels, columns * x.depth, "weights");
  const float* biases = values<float>(bias, outputs, "bias");
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = outputs;
  at::Tensor output = at::empty(shape, panels.options());
  T* y = output.data_ptr<T>();

  at::parallel_for(0, input.numel() / x.size, kMaxRows, [&](int64_t begin, int64_t end) {
    Scratch<T> block(kMaxRows * x.depth);
    Scratch<float> sums(kMaxRows * columns);
    for (int64_t first = begin; first < end; first += kMaxRows) {
      const int64_t rows = std::min(kMaxRows, end - first);
      for (int64_t row = 0; row < rows; ++row) x.copy_padded(first + row, block.at(row * x.depth));
      multiply(rows, x.depth, columns, block.at(0), weights, sums.at(0));
      for (int64_t row = 0; row < rows; ++row) {
        float* sum = sums.at(row * columns);
        for (int64_t column = 0; column < outputs; ++column) sum[column] += biases[column];
        convert(sum, outputs, y + (first + row) * outputs);
      }
    }
    finish_multiplying<T>();
  });
  return output;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& panels, const at::Tensor& bias) {
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "linear: the input has no features");
  const bool is_bf16 = panels.scalar_type() == at::kBFloat16;
  return (is_bf16 ? run_linear<c10::BFloat16> : run_linear<float>)(x.contiguous(), panels, bias);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("linear(Tensor x, Tensor panels, Tensor bias) -> Tensor");
  library.impl("linear", c10::DispatchKey::CPU, linear);
}

}  // namespace halfproof
