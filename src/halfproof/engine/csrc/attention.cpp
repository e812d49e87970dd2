// Scaled dot-product attention for encoders, one head at a time. PyTorch's CPU kernel leaves its
// BF16 products unpacked unless there is AMX, and then takes a fifth of a BERT block's time.
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>

#include "panels.h"

namespace halfproof {
namespace {

// A [batch, heads, rows, size] tensor whose rows are contiguous.
template <typename T>
struct Heads {
  explicit Heads(const at::Tensor& tensor)
      : data(tensor.const_data_ptr<T>()), heads(tensor.size(1)), strides(tensor.strides()) {
    TORCH_CHECK(tensor.size(3) == 1 || strides[3] == 1, "attention: rows must be contiguous");
  }
  const T* row(int64_t head, int64_t index) const {
    return data + head / heads * strides[0] + head % heads * strides[1] + index * strides[2];
  }
  const T* data;
  int64_t heads;
  at::IntArrayRef strides;
};

template <typename T>
constexpr int64_t kTogether = kPairInterleaved<T> ? 2 : 1;

// Where the weight for this input and output goes, as in panels.py.
template <typename T>
int64_t place(int64_t input, int64_t output, int64_t depth) {
  const int64_t within = input % kTogether<T>;
  return output / kPanel * kPanel * depth + (input - within) * kPanel +
         output % kPanel * kTogether<T> + within;
}

template <typename T>
void pack_key(const T* key, int64_t index, int64_t size, int64_t depth, T* panels) {
  T* to = panels + place<T>(0, index, depth);
  int64_t i = 0;
  for (; i + kTogether<T> <= size; i += kTogether<T>) {
    std::memcpy(to + i * kPanel, key + i, kTogether<T> * sizeof(T));
  }
  if (i < size) to[i * kPanel] = key[i];
}

// Takes the kTogether rows that are interleaved. `next` is null past the last one.
template <typename T>
void pack_values(const T* value, const T* next, int64_t index, int64_t size, int64_t depth,
                 T* panels) {
  for (int64_t first = 0; first < size; first += kPanel) {
    T* __restrict to = panels + place<T>(index, first, depth);
    const int64_t count = std::min(kPanel, size - first);
    if (kPairInterleaved<T> && next) {
      for (int64_t i = 0; i < count; ++i) to[2 * i] = value[first + i], to[2 * i + 1] = next[first + i];
    } else {
      for (int64_t i = 0; i < count; ++i) to[i * kTogether<T>] = value[first + i];
    }
  }
}

// Writes the softmax's numerators, and returns what to scale them by.
template <typename T>
float exponentiate(float* scores, const float* bias, int64_t keys, float scale, T* weights) {
  const int64_t padded = round_up(keys, kLanes);
  for (int64_t i = 0; i < keys; ++i) scores[i] = scores[i] * scale + (bias ? bias[i] : 0.f);
  std::fill(scores + keys, scores + padded, -INFINITY);
  Floats tops = splat(-INFINITY), sums{};
  for (int64_t i = 0; i < padded; i += kLanes) tops = larger(load(scores + i), tops);
  const float top = largest_lane(tops), shift = top == -INFINITY ? 0 : top;
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats weight = exp(load(scores + i) - shift);
    store_quickly(weights + i, weight);
    sums += weight;
  }
  const float sum = sum_of_lanes(sums);
  return sum == 0 ? 0 : 1 / sum;  // a row that may see nothing gives zeros, as in PyTorch
}

template <typename T>
at::Tensor run_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Optional& bias, float scale) {
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  const int64_t size = query.size(3), keys = key.size(2);
  const int64_t size_depth = round_up(size, kDepth), size_columns = round_up(size, kPanel);
  const int64_t key_depth = round_up(keys, kDepth), key_columns = round_up(keys, kPanel);
  const Heads<T> q(query), k(key), v(value);
  const auto biases = bias ? std::optional(Heads<float>(*bias)) : std::nullopt;
  at::Tensor output = at::empty_like(query);  // stock keeps the query's layout too
  const Heads<T> y(output);
  const auto output_row = [&](int64_t head, int64_t index) {
    return const_cast<T*>(y.row(head, index));
  };

  at::parallel_for(0, batch * heads, 1, [&](int64_t begin, int64_t end) {
    // Padding starts as zeros, and nothing writes over it.
    const auto key_panels = Scratch<T>::zeros(key_columns * size_depth);
    const auto value_panels = Scratch<T>::zeros(size_columns * key_depth);
    const auto block = Scratch<T>::zeros(kMaxRows * size_depth);
    const auto weights = Scratch<T>::zeros(kMaxRows * key_depth);
    const Scratch<float> scores(kMaxRows * key_columns), sums(kMaxRows * size_columns);
    float scales[kMaxRows];
    for (int64_t head = begin; head < end; ++head) {
      for (int64_t i = 0; i < keys; ++i) {
        pack_key(k.row(head, i), i, size, size_depth, key_panels.at(0));
      }
      for (int64_t i = 0; i < keys; i += kTogether<T>) {
        const T* next = i + 1 < keys ? v.row(head, i + 1) : nullptr;
        pack_values(v.row(head, i), next, i, size, key_depth, value_panels.at(0));
      }
      for (int64_t first = 0; first < queries; first += kMaxRows) {
        const int64_t rows = std::min(kMaxRows, queries - first);
        for (int64_t i = 0; i < rows; ++i) {
          std::copy_n(q.row(head, first + i), size, block.at(i * size_depth));
        }
        multiply(rows, size_depth, key_columns, block.at(0), key_panels.at(0), scores.at(0));
        for (int64_t i = 0; i < rows; ++i) {
          if (head + 1 < end) {  // a head's rows lie too far apart for the CPU to foresee
            prefetch(q.row(head + 1, first + i), size);
            prefetch(k.row(head + 1, (first + i) % keys), size);
            prefetch(v.row(head + 1, (first + i) % keys), size);
          }
          prefetch(output_row(head, first + i), size);
          const float* row_bias = biases ? biases->row(head, first + i) : nullptr;
          scales[i] = exponentiate(scores.at(i * key_columns), row_bias, keys, scale,
                                   weights.at(i * key_depth));
        }
        multiply(rows, key_depth, size_columns, weights.at(0), value_panels.at(0), sums.at(0));
        for (int64_t i = 0; i < rows; ++i) {
          float* sum = sums.at(i * size_columns);
          for (int64_t j = 0; j < size; j += kLanes) store(sum + j, load(sum + j) * scales[i]);
          convert(sum, size, output_row(head, first + i));
        }
      }
    }
    finish_multiplying<T>();
  });
  return output;
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const Optional& bias, double scale) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && key.sizes() == value.sizes() &&
                  key.sizes().slice(0, 2) == query.sizes().slice(0, 2) &&
                  key.size(3) == query.size(3),
              "attention: the sizes do not agree");
  const Optional expanded =
      bias ? Optional(bias->expand({query.size(0), query.size(1), query.size(2), key.size(2)}))
           : bias;
  const bool is_bf16 = query.scalar_type() == at::kBFloat16;
  const auto run = is_bf16 ? run_attention<c10::BFloat16> : run_attention<float>;
  return run(query, key, value, expanded, scale);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float scale) -> Tensor");
  library.impl("attention", c10::DispatchKey::CPU, attention);
}

}  // namespace halfproof
