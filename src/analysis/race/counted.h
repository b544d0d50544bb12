// Shared ownership without atomics: a machine runs on one host thread.
#pragma once

#include <cstdint>
#include <utility>

namespace sim::race {

template <class T>
class Counted {
 public:
  Counted() = default;
  explicit Counted(T value) : box_(new Box{std::move(value), 1}) {}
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
  bool unique() const { return box_->owners == 1; }
  bool operator==(const Counted& other) const { return box_ == other.box_; }

 private:
  struct Box {
    T value;
    uint32_t owners;
  };
  [[gnu::noinline]] static void Destroy(Box* box) { delete box; }

  Box* box_ = nullptr;
};

}  // namespace sim::race
