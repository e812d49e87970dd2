// A linear layer with an optional GELU and residual. It has no primitive to set up, which costs a
// small layer more than its product, and it adds the residual for free, where oneDNN's post-op is
// slow.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <numeric>

#include "gelu.h"
#include "panels.h"
#include "tiles.h"

namespace halfproof {
namespace {

constexpr int64_t kBriefWork = 4096;  // rows x panels x depth: less than waking a thread costs

// T is the operands' type, and Y that of the residual and the output. Tiles are for FP32 only.
template <typename T, typename Y, bool kTiled = false, typename Activation = std::identity>
at::Tensor run_linear(const at::Tensor& input, const at::Tensor& panels, const at::Tensor& bias,
                      const Optional& residual) {
  const Rows<T> x(input);
  const float* in_place = kTiled ? input.const_data_ptr<float>() : nullptr;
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
  // Equal blocks are equal shares, but BRGEMM would generate code for each height.
  const int64_t height = kTiled ? round_up(count, blocks) / blocks : kMaxRows;
  const bool is_brief = count * all_panels * x.depth < kBriefWork;
  const int64_t parts = is_brief ? 1 : std::min(all_panels, threads / std::gcd(threads, blocks));
  at::parallel_for(0, blocks * parts, 1, [&](int64_t begin, int64_t end) {
    const Scratch<T> block(kTiled ? 0 : kMaxRows * x.depth);
    const Scratch<float> sums(kMaxRows * kPanel);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / parts * height, last = std::min(first + height, count);
      if (first >= last) continue;
      if (!kTiled && (task == begin || task % parts == 0)) {
        for (int64_t i = first; i < last; ++i) x.copy_padded(i, block.at((i - first) * x.depth));
      }
      const int64_t part = task % parts, last_panel = all_panels * (part + 1) / parts;
      for (int64_t panel = all_panels * part / parts; panel < last_panel; ++panel) {
        const int64_t column = panel * kPanel, width = std::min(kPanel, outputs - column);
        const T* columns = weights + column * x.depth;
        const auto fetch = [&](int64_t top, int64_t bottom) {
          for (int64_t row = first + top; row < first + bottom; ++row) {
            prefetch(y + row * outputs + column, width);
            if (residuals) prefetch(residuals + row * outputs + column, width);
          }
        };
        const auto finish = [&](int64_t top, int64_t bottom) {
          for (int64_t i = top; i < bottom; ++i) {
            const int64_t at = (first + i) * outputs + column;
            finish_row(sums.at(i * kPanel), biases + column, residuals ? residuals + at : nullptr,
                       width, y + at, Activation());
          }
        };
        if constexpr (kTiled) {
          const float* top = in_place + first * x.size;
          multiply_in_tiles({last - first, x.size, width, top, columns, sums.at(0)}, fetch, finish);
        } else {
          multiply(last - first, x.depth, kPanel, block.at(0), columns, sums.at(0));
          finish(0, last - first);
        }
      }
    }
    finish_multiplying<T>();
  });
  return output;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& panels, const at::Tensor& bias,
                  const Optional& residual, std::optional<bool> tiled) {
  using BF16 = c10::BFloat16;
  TORCH_CHECK(x.dim() > 0 && x.numel() > 0, "linear: the input is empty");
  auto run = tiled.value_or(tiles_win()) ? run_linear<float, float, true> : run_linear<float, float>;
  if (panels.scalar_type() == at::kBFloat16) {
    const bool sums_in_fp32 = residual && residual->scalar_type() == at::kFloat;
    run = sums_in_fp32 ? run_linear<BF16, float> : run_linear<BF16, BF16>;
  }
  return run(x.contiguous(), panels, bias, residual);
}

template <Floats (*kFunction)(Floats)>
struct Inlined {
  Floats operator()(Floats x) const { return kFunction(x); }
};

template <Floats (*kFunction)(Floats)>
auto with_activation(const at::Tensor& panels, bool tiled) {
  using BF16 = c10::BFloat16;
  using Activation = Inlined<kFunction>;
  if (panels.scalar_type() == at::kBFloat16) return run_linear<BF16, BF16, false, Activation>;
  return tiled ? run_linear<float, float, true, Activation>
               : run_linear<float, float, false, Activation>;
}

at::Tensor linear_gelu(const at::Tensor& x, const at::Tensor& panels, const at::Tensor& bias,
                       bool tanh_form, std::optional<bool> tiled) {
  TORCH_CHECK(x.dim() > 0 && x.numel() > 0, "linear_gelu: the input is empty");
  const auto choose =
      tanh_form ? with_activation<gelu_tanh<false, false>> : with_activation<gelu_erf>;
  return choose(panels, tiled.value_or(tiles_win()))(x.contiguous(), panels, bias, std::nullopt);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def(
      "linear(Tensor x, Tensor panels, Tensor bias, Tensor? residual=None, *, bool? tiled=None)"
      " -> Tensor");
  library.impl("linear", c10::DispatchKey::CPU, linear);
  library.def(
      "linear_gelu(Tensor x, Tensor panels, Tensor bias, bool tanh_form, *, bool? tiled=None)"
      " -> Tensor");
  library.impl("linear_gelu", c10::DispatchKey::CPU, linear_gelu);
  library.def("tiles_win() -> bool", tiles_win);
}

}  // namespace halfproof
