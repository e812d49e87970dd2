// Two probes of where the threads' cores are. Together they take about half a millisecond.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "lanes.h"

namespace halfproof {
namespace {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::duration<double, std::nano>;

// The threads pass one cache line round a ring. That is slow between cores with no cache in common.
double core_latency_ns() {
  constexpr int64_t kHandovers = 256, kSpinsPerLook = 4096;
  // Threads that take turns on one core would spin for whole time slices.
  const auto deadline = Clock::now() + std::chrono::milliseconds(2);
  const int64_t threads = at::get_num_threads();
  // The first lap waits for every thread to wake, and is not timed.
  const int64_t last = threads + kHandovers;

  alignas(128) std::atomic<int64_t> baton = 0;
  alignas(128) Clock::time_point start, finish;
  at::parallel_for(0, threads, 1, [&](int64_t own, int64_t) {
    for (int64_t turn = own; turn <= last; turn += threads) {
      for (int64_t spins = 1; baton.load(std::memory_order_acquire) != turn; ++spins) {
        if (spins % kSpinsPerLook == 0 && Clock::now() > deadline) return;
      }
      if (turn == threads) start = Clock::now();
      if (turn == last) finish = Clock::now();
      baton.store(turn + 1, std::memory_order_release);
    }
  });
  if (baton <= last) return 0;  // the ring broke, so there is no reading
  return Nanoseconds(finish - start).count() / kHandovers;
}

// The slowest thread's rate while all multiply and add in registers. It halves if two share a core.
double core_gflops() {
  constexpr int64_t kChains = 12, kSteps = 20'000;
  // Only the last lap counts. Wide vector units sleep during scalar work and are slow to wake, so
  // the first would read half as fast after a model that ends in such work.
  constexpr int64_t kLaps = 5;
  std::vector<double> spent(at::get_num_threads());
  at::parallel_for(0, spent.size(), 1, [&](int64_t own, int64_t) {
    volatile float opaque = 0.5f;  // or the compiler would work out the sums, or drop them
    const Floats half = splat(opaque);
    Floats sums[kChains];
    for (int64_t lap = 0; lap < kLaps; ++lap) {
      const auto start = Clock::now();
      for (Floats& sum : sums) sum = splat(opaque);
      for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll kChains
        for (Floats& sum : sums) sum = sum * half + half;
      }
      for (const Floats& sum : sums) {
        for (int64_t lane = 0; lane < kLanes; ++lane) opaque = sum[lane];
      }
      spent[own] = Nanoseconds(Clock::now() - start).count();
    }
  });
  return 2 * kLanes * kChains * kSteps / std::ranges::max(spent);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("core_latency_ns", &core_latency_ns);
  library.def("core_gflops", &core_gflops);
}

}  // namespace halfproof
