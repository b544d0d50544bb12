// The detector's containers. They count their bytes, so that `max_memory` can cover them.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/pool.h"

namespace sim::race {

// Bytes allocated, less those freed, since a detector on this host thread last took the count.
inline thread_local int64_t allocated_bytes = 0;
constexpr int64_t kHeapOverhead = 16;

template <class T>
struct CountingAllocator {
  using value_type = T;
  CountingAllocator() = default;
  template <class U>
  CountingAllocator(CountingAllocator<U>) {}

  T* allocate(size_t count) {
    allocated_bytes += count * sizeof(T) + kHeapOverhead;
    return static_cast<T*>(TakeBlock(count * sizeof(T)));
  }
  void deallocate(T* items, size_t count) {
    allocated_bytes -= count * sizeof(T) + kHeapOverhead;
    GiveBlock(items, count * sizeof(T));
  }
  bool operator==(const CountingAllocator&) const = default;
};

template <class T>
using Vector = std::vector<T, CountingAllocator<T>>;
template <class T>
using Deque = std::deque<T, CountingAllocator<T>>;
template <class Key, class T>
using HashMap = std::unordered_map<Key, T, std::hash<Key>, std::equal_to<Key>,
                                   CountingAllocator<std::pair<const Key, T>>>;

// A reference-counted pointer. It needs no atomics, since a machine runs on one host thread at a
// time.
template <class T>
class Counted {
 public:
  Counted() = default;
  explicit Counted(T value) : box_(new Box{{}, 1, std::move(value)}) {
    allocated_bytes += sizeof(Box) + kHeapOverhead;
  }
  Counted(const Counted& other) : box_(other.box_) {
    if (box_) ++box_->owners;
  }
  Counted(Counted&& other) noexcept : box_(std::exchange(other.box_, nullptr)) {}
  Counted& operator=(Counted other) noexcept {
    std::swap(box_, other.box_);
    return *this;
  }
  ~Counted() {
    if (box_ && --box_->owners == 0) Destroy(box_);
  }

  explicit operator bool() const { return box_ != nullptr; }
  T& operator*() const { return box_->value; }
  T* operator->() const { return &box_->value; }
  uint32_t owners() const { return box_->owners; }
  bool unique() const { return owners() == 1; }
  bool operator==(const Counted& other) const { return box_ == other.box_; }

  // Copy on write: a value that no other owner sees, made if there is none.
  T& Mutable() {
    if (!box_) {
      *this = Counted(T{});
    } else if (!unique()) {
      *this = Counted(box_->value);
    }
    return box_->value;
  }

 private:
  struct Box : Pooled {
    uint32_t owners;
    T value;
  };
  [[gnu::noinline]] static void Destroy(Box* box) {
    allocated_bytes -= sizeof(Box) + kHeapOverhead;
    delete box;
  }

  Box* box_ = nullptr;
};

}  // namespace sim::race
