// A CPU allocator that hands a freed block to the next request of its size, as CUDA's does.
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <unordered_map>

namespace halfproof {
namespace {

// Every block comes from the default allocator and is its own context, so either allocator can
// free it. oneDNN frees through whichever one is in force by then.
class Recycler final : public c10::Allocator {
 public:
  static Recycler& only() {
    static auto* recycler = new Recycler;  // never destroyed, since tensors may outlive it
    return *recycler;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = take(bytes);
    return {block, block, raw_deleter(), c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) { only().give_back(block); };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // An allocator of the user's own stays in force.
  void start() {
    std::lock_guard lock(mutex_);
    if (c10::GetCPUAllocator() != stock_) return;
    c10::SetCPUAllocator(this);
    running_ = true;
  }

  void stop() {
    std::lock_guard lock(mutex_);
    if (c10::GetCPUAllocator() == this) c10::SetCPUAllocator(stock_);
    running_ = false;
    for (void* block : spare_) stock_->raw_deallocate(block);
    spare_.clear();
    sizes_.clear();
  }

 private:
  static constexpr size_t kSmallest = 64 << 10;  // malloc reuses smaller blocks by itself
  static constexpr size_t kMostSpare = 16;       // for a function whose sizes never repeat

  void* take(size_t bytes) {
    if (bytes < kSmallest) return stock_->raw_allocate(bytes);
    std::lock_guard lock(mutex_);
    auto fits = std::ranges::find(spare_, bytes, [&](void* block) { return sizes_.at(block); });
    if (fits != spare_.end()) {
      void* block = *fits;
      spare_.erase(fits);
      return block;
    }
    void* block = stock_->raw_allocate(bytes);
    if (running_) sizes_[block] = bytes;
    return block;
  }

  void give_back(void* block) {
    std::lock_guard lock(mutex_);
    if (sizes_.contains(block)) {
      spare_.push_front(block);
      if (spare_.size() <= kMostSpare) return;
      block = spare_.back();
      spare_.pop_back();
      sizes_.erase(block);
    }
    stock_->raw_deallocate(block);
  }

  c10::Allocator* const stock_ = c10::GetDefaultCPUAllocator();
  std::mutex mutex_;
  bool running_ = false;
  std::deque<void*> spare_;  // the latest to be freed comes first
  std::unordered_map<void*, size_t> sizes_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(halfproof, library) {
  library.def("start_recycling", [] { Recycler::only().start(); });
  library.def("stop_recycling", [] { Recycler::only().stop(); });
}

}  // namespace halfproof
