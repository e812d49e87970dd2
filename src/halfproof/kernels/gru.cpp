// One GRU layer over packed sequences: a time loop around oneDNN's BRGEMM micro-kernel.
// Products take FP32 or BF16 operands. Sums, gates and the state are always FP32.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "lanes.h"

namespace halfproof {
namespace {

// gru.py lays the weights out with these same two sizes.
constexpr int64_t kPanel = 64;  // columns that one micro-kernel call produces
constexpr int64_t kDepth = 32;  // inner sizes are padded to this, a whole AMX tile
// oneDNN generates code for each row count, and a block of gates should stay in L2.
constexpr int64_t kMaxRows = 64;

template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t size) : memory_(c10::GetCPUAllocator()->allocate(size * sizeof(T))) {}
  T* at(int64_t offset) const { return static_cast<T*>(memory_.get()) + offset; }

 private:
  c10::DataPtr memory_;
};

template <typename T>
struct Layer {
  int64_t steps, batch, directions, inputs, hidden;
  const int64_t* batch_sizes;  // [steps], never growing
  const int64_t* first_rows;   // [steps], where each step starts in x
  const T* x;                  // [tokens, inputs]
  const T* input_weights;      // [directions, panels, input_depth, kPanel]
  const T* state_weights;      // [directions, panels, width, kPanel]
  const float* biases;         // [directions, 4, width]: reset, update, new input, new state
  const float* initial;        // [directions, batch, hidden]
  T* y;                        // [tokens, directions, hidden]
  T* last;                     // [directions, batch, hidden]

  int64_t input_depth() const { return round_up(inputs, kDepth); }
  int64_t width() const { return round_up(hidden, kDepth); }
  int64_t columns() const { return round_up(3 * width(), kPanel); }
};

template <typename T>
void multiply(int64_t rows, int64_t depth, int64_t columns, const T* a, const T* panels, float* c) {
  constexpr bool kPairInterleaved = !std::is_same_v<T, float>;
  for (int64_t column = 0; column < columns; column += kPanel) {
    at::native::cpublas::brgemm(rows, kPanel, depth, depth, kPanel, columns, /*add_C=*/false, a,
                                panels + column * depth, c + column, kPairInterleaved);
  }
}

template <typename T>
void update_state(int64_t width, const float* from_input, const float* from_state,
                  const float* biases, float* state, T* operand) {
  for (int64_t r = 0; r < width; r += kLanes) {
    const int64_t z = r + width, n = z + width;
    const Floats reset = sigmoid(load(from_input + r) + load(from_state + r) + load(biases + r));
    const Floats update = sigmoid(load(from_input + z) + load(from_state + z) + load(biases + z));
    const Floats remembered = load(from_state + n) + load(biases + n + width);
    const Floats fresh = tanh(load(from_input + n) + load(biases + n) + reset * remembered);
    const Floats next = fresh + update * (load(state + r) - fresh);
    store(state + r, next);
    store(operand + r, next);
  }
}

// Runs one direction for the sequences group, group + groups, ... Sequences are sorted by length,
// so dealing them out in turn gives each group a like share of the work.
template <typename T>
void run_group(const Layer<T>& layer, int64_t direction, int64_t group, int64_t groups) {
  const int64_t depth = layer.input_depth(), width = layer.width(), columns = layer.columns();
  const int64_t hidden = layer.hidden;
  const auto share = [&](int64_t sequences) { return (sequences - group + groups - 1) / groups; };
  const auto time = [&](int64_t step) { return direction ? layer.steps - 1 - step : step; };
  const auto rows_at = [&](int64_t step) { return share(layer.batch_sizes[time(step)]); };
  const auto token = [&](int64_t step, int64_t row) {
    return layer.first_rows[time(step)] + group + row * groups;
  };
  const auto sequence = [&](int64_t row) { return direction * layer.batch + group + row * groups; };

  const int64_t sequences = share(layer.batch);
  Scratch<T> inputs(kMaxRows * depth), operand(sequences * width);
  Scratch<float> from_input(kMaxRows * columns), from_state(sequences * columns);
  Scratch<float> state(sequences * width);
  std::fill_n(state.at(0), sequences * width, 0.f);
  for (int64_t row = 0; row < sequences; ++row) {
    std::copy_n(layer.initial + sequence(row) * hidden, hidden, state.at(row * width));
  }
  std::copy_n(state.at(0), sequences * width, operand.at(0));

  for (int64_t step = 0; step < layer.steps;) {
    // The inputs' products do not wait on the state, so thin steps share one call.
    int64_t end = step, gathered = 0;
    for (; end < layer.steps && gathered + rows_at(end) <= kMaxRows; ++end) {
      for (int64_t row = 0; row < rows_at(end); ++row, ++gathered) {
        T* to = inputs.at(gathered * depth);
        std::copy_n(layer.x + token(end, row) * layer.inputs, layer.inputs, to);
        std::fill(to + layer.inputs, to + depth, T(0));
      }
    }
    if (gathered == 0) break;  // this group's sequences have all ended
    multiply(gathered, depth, columns, inputs.at(0),
             layer.input_weights + direction * columns * depth, from_input.at(0));

    for (int64_t used = 0; step < end; ++step) {
      const int64_t rows = rows_at(step);
      if (rows == 0) continue;
      multiply(rows, width, columns, operand.at(0),
               layer.state_weights + direction * columns * width, from_state.at(0));
      for (int64_t row = 0; row < rows; ++row, ++used) {
        T* next = operand.at(row * width);
        update_state(width, from_input.at(used * columns), from_state.at(row * columns),
                     layer.biases + direction * 4 * width, state.at(row * width), next);
        std::fill(next + hidden, next + width, T(0));
        std::copy_n(next, hidden,
                    layer.y + (token(step, row) * layer.directions + direction) * hidden);
      }
    }
  }
  for (int64_t row = 0; row < sequences; ++row) {
    std::copy_n(operand.at(row * width), hidden, layer.last + sequence(row) * hidden);
  }
  at::native::cpublas::brgemm_release(!std::is_same_v<T, float>);
}

template <typename T>
std::tuple<at::Tensor, at::Tensor> run_layer(const at::Tensor& x, const at::Tensor& batch_sizes,
                                             const at::Tensor& initial,
                                             const at::Tensor& input_weights,
                                             const at::Tensor& state_weights,
                                             const at::Tensor& biases) {
  const int64_t steps = batch_sizes.numel(), *sizes = batch_sizes.const_data_ptr<int64_t>();
  const int64_t directions = initial.size(0), batch = initial.size(1), hidden = initial.size(2);
  std::vector<int64_t> first_rows(steps + 1);
  std::partial_sum(sizes, sizes + steps, first_rows.begin() + 1);
  TORCH_CHECK(steps > 0 && sizes[0] == batch && sizes[steps - 1] > 0 &&
                  std::is_sorted(sizes, sizes + steps, std::greater<>()) &&
                  first_rows[steps] == x.size(0),
              "gru_layer: batch_sizes does not describe the input");

  at::Tensor y = at::empty({x.size(0), directions * hidden}, x.options());
  at::Tensor last = at::empty(initial.sizes(), x.options());
  const Layer<T> layer{steps, batch, directions, x.size(1), hidden, sizes, first_rows.data(),
                       x.const_data_ptr<T>(), input_weights.const_data_ptr<T>(),
                       state_weights.const_data_ptr<T>(), biases.const_data_ptr<float>(),
                       initial.const_data_ptr<float>(), y.data_ptr<T>(), last.data_ptr<T>()};
  TORCH_CHECK(input_weights.numel() == directions * layer.columns() * layer.input_depth() &&
                  state_weights.numel() == directions * layer.columns() * layer.width() &&
                  biases.numel() == directions * 4 * layer.width(),
              "gru_layer: the weights were packed for other sizes");

  // Directions split first, which keeps the products tall. Each thread gets as many groups.
  const int64_t threads = at::get_num_threads();
  const int64_t per_direction = threads / std::gcd(threads, directions);
  const int64_t groups = std::min(batch, round_up((batch + kMaxRows - 1) / kMaxRows, per_direction));
  at::parallel_for(0, directions * groups, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      run_group(layer, task / groups, task % groups, groups);
    }
  });
  return {y, last};
}

std::tuple<at::Tensor, at::Tensor> gru_layer(const at::Tensor& x, const at::Tensor& batch_sizes,
                                             const at::Tensor& initial,
                                             const at::Tensor& input_weights,
                                             const at::Tensor& state_weights,
                                             const at::Tensor& biases) {
  TORCH_CHECK(x.dim() == 2 && initial.dim() == 3, "gru_layer: x must be 2-D and initial 3-D");
  const auto run = x.scalar_type() == at::kBFloat16 ? run_layer<c10::BFloat16> : run_layer<float>;
  return run(x.contiguous(), batch_sizes.contiguous(), initial.contiguous(),
             input_weights.contiguous(), state_weights.contiguous(), biases.contiguous());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def(
      "gru_layer(Tensor x, Tensor batch_sizes, Tensor initial, Tensor input_weights, "
      "Tensor state_weights, Tensor biases) -> (Tensor, Tensor)");
  library.impl("gru_layer", c10::DispatchKey::CPU, gru_layer);
}

}  // namespace halfproof
