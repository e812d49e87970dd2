// A linear layer with an optional residual. It has no primitive to set up, which costs a small
// layer more than its product, and it adds the residual for free, where oneDNN's post-op is slow.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <numeric>

#include "panels.h"

namespace halfproof {
namespace {

constexpr int64_t kBriefWork = 4096;  // rows x panels x depth: less than waking a thread costs

// T is the operands' type, and Y that of the residual and the output.
template <typename T, typename Y>
at::Tensor run_linear(const at::Tensor& input, const at::Tensor& panels, const at::Tensor& bias,
                      const Optional& residual) {
  const Rows<T> x(input);
  const int64_t count = input.numel() / x.size, outputs = bias.numel();
  const int64_t all_panels = round_up(outputs, kPanel) / kPanel;
  const T* weights = values<T>(panels, all_panels * kPanel * x.depth, "weights");
  const float* biases = values<float>(bias, outputs, "bias");
  const Y* residuals = residual ? values<Y>(*residual, count * outputs, "residual") : nullptr;
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = outputs;
  at::Tensor output = at::empty(shape, residual ? residual->options() : panels.options());
  Y* y = output.data_ptr<Y>();

  // Threads share out blocks of rows, and the columns too when the blocks do not go round.
  const int64_t blocks = round_up(count, kMaxRows) / kMaxRows, threads = at::get_num_threads();
  const bool is_brief = count * all_panels * x.depth < kBriefWork;
  const int64_t parts = is_brief ? 1 : std::min(all_panels, threads / std::gcd(threads, blocks));
  at::parallel_for(0, blocks * parts, 1, [&](int64_t begin, int64_t end) {
    const Scratch<T> block(kMaxRows * x.depth);
    const Scratch<float> sums(kMaxRows * kPanel);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / parts * kMaxRows, rows = std::min(kMaxRows, count - first);
      if (task == begin || task % parts == 0) {
        for (int64_t i = 0; i < rows; ++i) x.copy_padded(first + i, block.at(i * x.depth));
      }
      for (int64_t panel = task % parts; panel < all_panels; panel += parts) {
        const int64_t column = panel * kPanel, width = std::min(kPanel, outputs - column);
        multiply(rows, x.depth, kPanel, block.at(0), weights + column * x.depth, sums.at(0));
        for (int64_t i = 0; i < rows; ++i) {
          const int64_t at = (first + i) * outputs + column;
          finish_row(sums.at(i * kPanel), biases + column, residuals ? residuals + at : nullptr,
                     width, y + at);
        }
      }
    }
    finish_multiplying<T>();
  });
  return output;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& panels, const at::Tensor& bias,
                  const Optional& residual) {
  using BF16 = c10::BFloat16;
  TORCH_CHECK(x.dim() > 0 && x.numel() > 0, "linear: the input is empty");
  const auto run = panels.scalar_type() != at::kBFloat16               ? run_linear<float, float>
                   : residual && residual->scalar_type() == at::kFloat ? run_linear<BF16, float>
                                                                       : run_linear<BF16, BF16>;
  return run(x.contiguous(), panels, bias, residual);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("linear(Tensor x, Tensor panels, Tensor bias, Tensor? residual=None) -> Tensor");
  library.impl("linear", c10::DispatchKey::CPU, linear);
}

}  // namespace halfproof
