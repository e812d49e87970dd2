// A stack of GRU layers over packed sequences: a time loop around oneDNN's BRGEMM micro-kernel.
// Products take FP32 or BF16 operands. Sums, gates and the state are always FP32.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tiles.h"

namespace halfproof {
namespace {

template <typename T>
struct Layer {
  int64_t steps, batch, directions, hidden;
  const int64_t* batch_sizes;  // [steps], never growing
  const int64_t* first_rows;   // [steps], where each step starts in x
  Rows<T> x;                   // [tokens, inputs]
  const T* input_weights;      // [directions, panels, x.depth, kPanel]
  const T* state_weights;      // [directions, panels, width, kPanel]
  const float* biases;         // [directions, 4, width]: reset, update, new input, new state
  const float* initial;        // [directions, batch, hidden], or null for zeros
  const int64_t* order;        // [batch], each sequence's row in initial and last, or null
  T* y;                        // [tokens, directions, hidden]
  T* last;                     // [directions, batch, hidden]

  int64_t width() const { return round_up(hidden, kDepth); }
  int64_t columns() const { return round_up(3 * width(), kPanel); }
};

// Two short loops, not one long one: the CPU can overlap far more of their iterations.
template <typename T>
void update_state(int64_t width, const float* from_input, float* gates, const float* biases,
                  float* state, T* operand) {
  for (int64_t i = 0; i < 2 * width; i += kLanes) {
    store(gates + i, sigmoid(load(from_input + i) + load(biases + i) + load(gates + i)));
  }
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t n = i + 2 * width;
    const Floats reset = load(gates + i), update = load(gates + width + i);
    const Floats remembered = load(gates + n) + load(biases + n + width);
    const Floats fresh = tanh(load(from_input + n) + load(biases + n) + reset * remembered);
    const Floats next = fresh + update * (load(state + i) - fresh);
    store(state + i, next);
    store_quickly(operand + i, next);
  }
}

// Runs one direction for the sequences group, group + groups, ... Sequences are sorted by length,
// so dealing them out in turn gives each group a like share of the work.
template <typename T>
void run_group(const Layer<T>& layer, int64_t direction, int64_t group, int64_t groups) {
  const int64_t depth = layer.x.depth, width = layer.width(), columns = layer.columns();
  const int64_t hidden = layer.hidden;
  const auto share = [&](int64_t sequences) { return (sequences - group + groups - 1) / groups; };
  const auto time = [&](int64_t step) { return direction ? layer.steps - 1 - step : step; };
  const auto rows_at = [&](int64_t step) { return share(layer.batch_sizes[time(step)]); };
  const auto token = [&](int64_t step, int64_t row) {
    return layer.first_rows[time(step)] + group + row * groups;
  };
  const auto sequence = [&](int64_t row) {
    const int64_t rank = group + row * groups;
    return direction * layer.batch + (layer.order ? layer.order[rank] : rank);
  };

  const int64_t sequences = share(layer.batch);
  Scratch<T> inputs(kMaxRows * depth), operand(sequences * width);
  Scratch<float> from_input(kMaxRows * columns), from_state(sequences * columns);
  const auto state = Scratch<float>::zeros(sequences * width);
  for (int64_t row = 0; layer.initial && row < sequences; ++row) {
    std::copy_n(layer.initial + sequence(row) * hidden, hidden, state.at(row * width));
  }
  convert(state.at(0), sequences * width, operand.at(0));

  for (int64_t step = 0; step < layer.steps;) {
    // The inputs' products do not wait on the state, so thin steps share one call.
    int64_t end = step, gathered = 0;
    for (; end < layer.steps && gathered + rows_at(end) <= kMaxRows; ++end) {
      for (int64_t row = 0; row < rows_at(end); ++row, ++gathered) {
        layer.x.copy_padded(token(end, row), inputs.at(gathered * depth));
      }
    }
    if (gathered == 0) break;  // this group's sequences have all ended
    multiply_quickly(gathered, depth, columns, inputs.at(0),
                     layer.input_weights + direction * columns * depth, from_input.at(0));

    for (int64_t used = 0; step < end; ++step) {
      const int64_t rows = rows_at(step);
      if (rows == 0) continue;
      multiply_quickly(rows, width, columns, operand.at(0),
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
  finish_multiplying<T>();
}

template <typename T>
void run_layer(const Layer<T>& layer) {
  // Directions split first, which keeps the products tall. Each thread gets as many groups.
  const int64_t threads = at::get_num_threads();
  const int64_t fewest = (layer.batch + kMaxRows - 1) / kMaxRows;
  const int64_t groups =
      std::min(layer.batch, round_up(fewest, threads / std::gcd(threads, layer.directions)));
  at::parallel_for(0, layer.directions * groups, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      run_group(layer, task / groups, task % groups, groups);
    }
  });
}

template <typename T>
std::tuple<at::Tensor, at::Tensor> run_stack(at::Tensor x, const at::Tensor& batch_sizes,
                                             const Optional& order, const Optional& initial,
                                             at::TensorList weights, int64_t hidden) {
  Layer<T> layer{};
  layer.steps = batch_sizes.numel();
  const int64_t* sizes = values<int64_t>(batch_sizes, layer.steps, "batch_sizes");
  std::vector<int64_t> first_rows(layer.steps + 1);
  std::partial_sum(sizes, sizes + layer.steps, first_rows.begin() + 1);
  TORCH_CHECK(layer.steps > 0 && sizes[layer.steps - 1] > 0 && first_rows.back() == x.size(0) &&
                  std::is_sorted(sizes, sizes + layer.steps, std::greater<>()),
              "gru: batch_sizes does not describe the input");
  layer.batch_sizes = sizes, layer.first_rows = first_rows.data();
  layer.batch = sizes[0], layer.directions = weights[0].size(0), layer.hidden = hidden;
  if (order) {
    layer.order = values<int64_t>(*order, layer.batch, "order");
    const auto [least, most] = std::minmax_element(layer.order, layer.order + layer.batch);
    TORCH_CHECK(*least >= 0 && *most < layer.batch, "gru: order is out of range");
  }

  const int64_t layers = weights.size() / 3, states = layer.directions * layer.batch * hidden;
  const int64_t columns = layer.directions * layer.columns();
  const float* initials = initial ? values<float>(*initial, layers * states, "initial") : nullptr;
  const at::TensorOptions options = weights[0].options();
  at::Tensor last = at::empty({layers * layer.directions, layer.batch, hidden}, options);
  for (int64_t i = 0; i < layers; ++i) {
    at::Tensor y = at::empty({x.size(0), layer.directions * hidden}, options);
    layer.x = Rows<T>(x);
    layer.input_weights = values<T>(weights[3 * i], columns * layer.x.depth, "weights");
    layer.state_weights = values<T>(weights[3 * i + 1], columns * layer.width(), "weights");
    layer.biases = values<float>(weights[3 * i + 2], layer.directions * 4 * layer.width(), "biases");
    layer.initial = initials ? initials + i * states : nullptr;
    layer.y = y.data_ptr<T>(), layer.last = last.data_ptr<T>() + i * states;
    run_layer(layer);
    x = y;
  }
  return {x, last};
}

// `weights` holds each layer's input weights, state weights and biases in turn.
std::tuple<at::Tensor, at::Tensor> gru(const at::Tensor& x, const at::Tensor& batch_sizes,
                                       const Optional& order, const Optional& initial,
                                       at::TensorList weights, int64_t hidden) {
  TORCH_CHECK(x.dim() == 2 && !weights.empty(), "gru: x must be 2-D, and weights not empty");
  const bool is_bf16 = weights[0].scalar_type() == at::kBFloat16;
  const auto run = is_bf16 ? run_stack<c10::BFloat16> : run_stack<float>;
  return run(x.contiguous(), batch_sizes, order, initial, weights, hidden);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def(
      "gru(Tensor x, Tensor batch_sizes, Tensor? order, Tensor? initial, Tensor[] weights, "
      "int hidden) -> (Tensor, Tensor)");
  library.impl("gru", c10::DispatchKey::CPU, gru);
}

}  // namespace halfproof
