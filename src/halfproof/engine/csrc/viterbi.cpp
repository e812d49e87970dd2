// Viterbi decoding. It adds in the same order as hp.CRF and breaks ties the same way,
// so the two give the same path.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "lanes.h"

namespace halfproof {
namespace {

constexpr int64_t kPadding = -100, kNonfinite = -1;
constexpr int64_t kVectors = 4;  // independent maxima, to hide their latency
constexpr int64_t kBlock = kVectors * kLanes;

struct Chain {
  int64_t labels, width;
  const float *start, *end;
  std::vector<float> leaving;   // [from, width]
  std::vector<float> arriving;  // [to, labels]
};

bool all_finite(const float* values, int64_t count) {
  int nonfinite = 0;
  for (int64_t i = 0; i < count; ++i) nonfinite |= values[i] - values[i] != 0;
  return !nonfinite;
}

// Minus infinity bars a move. NaN and plus infinity mean nothing.
bool all_usable(const at::Tensor& scores) {
  const float* first = scores.const_data_ptr<float>();
  return std::all_of(first, first + scores.numel(), [](float score) { return score < INFINITY; });
}

int64_t best_label(const float* scores, const float* moves, int64_t labels) {
  int64_t best = 0;
  float top = scores[0] + moves[0];
  for (int64_t label = 1; label < labels; ++label) {
    if (const float score = scores[label] + moves[label]; score > top) top = score, best = label;
  }
  return best;
}

void extend(const Chain& chain, const float* previous, float* next) {
  for (int64_t to = 0; to < chain.width; to += kBlock) {
    Floats best[kVectors];
    std::fill_n(best, kVectors, splat(-INFINITY));
    for (int64_t from = 0; from < chain.labels; ++from) {
      const float* moves = &chain.leaving[from * chain.width + to];
      for (int64_t v = 0; v < kVectors; ++v) {
        best[v] = larger(previous[from] + load(moves + v * kLanes), best[v]);
      }
    }
    for (int64_t v = 0; v < kVectors; ++v) store(next + to + v * kLanes, best[v]);
  }
}

// Keeps every step's scores instead of back-pointers: the way back needs only one argmax a step.
bool decode(const Chain& chain, const float* emissions, int64_t length, float* scores,
            int64_t* path) {
  const int64_t labels = chain.labels, width = chain.width;
  if (!all_finite(emissions, length * labels)) return false;
  std::copy_n(chain.start, labels, scores);
  for (int64_t step = 0; step < length; ++step) {
    float* now = scores + step * width;
    if (step > 0) extend(chain, now - width, now);
    for (int64_t label = 0; label < labels; ++label) now[label] += emissions[step * labels + label];
  }
  const float* moves = chain.end;
  for (int64_t step = length - 1; step >= 0; --step) {
    const int64_t label = path[step] = best_label(scores + step * width, moves, labels);
    if (!std::isfinite(scores[step * width + label] + moves[label])) return false;
    moves = &chain.arriving[label * labels];
  }
  return true;
}

// Each row's number of tokens.
std::vector<int64_t> lengths_of(const at::Tensor& mask) {
  std::vector<int64_t> lengths;
  const bool* row = mask.const_data_ptr<bool>();
  for (int64_t i = 0, steps = mask.size(1); i < mask.size(0); ++i, row += steps) {
    TORCH_CHECK_VALUE(std::is_sorted(row, row + steps, std::greater<>()), "viterbi: bad mask");
    lengths.push_back(std::count(row, row + steps, true));
  }
  return lengths;
}

at::Tensor viterbi(const at::Tensor& any_emissions, const at::Tensor& mask,
                   const at::Tensor& any_start, const at::Tensor& any_transitions,
                   const at::Tensor& any_end) {
  const auto fp32 = [](const at::Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); };
  const at::Tensor emissions = fp32(any_emissions), transitions = fp32(any_transitions);
  const at::Tensor start = fp32(any_start), end = fp32(any_end);
  const int64_t batch = emissions.size(0), steps = emissions.size(1), labels = emissions.size(2);
  TORCH_CHECK(emissions.dim() == 3 && labels > 0 && mask.sizes() == emissions.sizes().slice(0, 2) &&
                  start.numel() == labels && end.numel() == labels &&
                  transitions.numel() == labels * labels,
              "viterbi: the sizes do not agree");
  const std::vector<int64_t> length = lengths_of(mask.contiguous());

  const int64_t width = round_up(labels, kBlock);
  Chain chain{labels, width, start.const_data_ptr<float>(), end.const_data_ptr<float>(),
              std::vector<float>(labels * width), std::vector<float>(labels * labels)};
  const float* moves = transitions.const_data_ptr<float>();
  for (int64_t from = 0; from < labels; ++from) {
    for (int64_t to = 0; to < labels; ++to) {
      chain.leaving[from * width + to] = chain.arriving[to * labels + from] = *moves++;
    }
  }

  const bool usable = all_usable(start) && all_usable(transitions) && all_usable(end);
  const float* sentences = emissions.const_data_ptr<float>();
  at::Tensor paths = at::full({batch, steps}, kPadding, mask.options().dtype(at::kLong));
  int64_t* path = paths.data_ptr<int64_t>();
  at::parallel_for(0, batch, 8, [&](int64_t first, int64_t last) {
    std::vector<float> scores(steps * width);
    for (int64_t i = first; i < last; ++i) {
      const float* sentence = sentences + i * steps * labels;
      if (!usable || !decode(chain, sentence, length[i], scores.data(), path + i * steps)) {
        std::fill_n(path + i * steps, length[i], kNonfinite);
      }
    }
  });
  return paths;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def(
      "viterbi(Tensor emissions, Tensor mask, Tensor start, Tensor transitions, Tensor end) "
      "-> Tensor");
  library.impl("viterbi", c10::DispatchKey::CPU, viterbi);
}

}  // namespace halfproof
