// What the threads of a CUDA C++ program do between their calls of CUDA: their accesses to memory
// that the GPUs reach, and their synchronization with each other. emulation/cuda/cpu.py replays it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace sim::cpu {

struct Access {
  uint64_t address, size;
  bool write;
  bool strong;  // Atomic or volatile.
  uint64_t instruction;
};

// Counts the watched buffers by a hash of each granule that they cover.
constexpr int kGranuleBits = 16;
extern std::atomic<uint32_t> granules[1 << 16];
extern std::atomic<bool> has_threads;

inline bool MayBeWatched(uint64_t address, uint64_t size) {
  const uint64_t first = address >> kGranuleBits;
  return first != (address + size - 1) >> kGranuleBits ||
         granules[uint16_t(first)].load(std::memory_order_relaxed);
}

// Whether the program has written anything since the last poll, but for the poller's stack.
extern std::atomic<bool> has_written;
void NoteFirstWrite(uint64_t address);

inline void NoteWrite(uint64_t address) {
  if (!has_written.load(std::memory_order_relaxed)) NoteFirstWrite(address);
}

// GCC leaves some stores uninstrumented, so what a polling loop reads is part of its state too.
void HashRead(uint64_t address, uint64_t size);

inline void NoteRead(uint64_t address, uint64_t size) {
  if (!has_written.load(std::memory_order_relaxed)) HashRead(address, size);
}

void OnAccess(const Access& access);

// A strong access acquires and releases its address, whatever its memory order. `perform` makes an
// atomic one. A volatile one has none, and follows this call.
void OnStrongAccess(const Access& access, const std::function<void()>& perform);

// `object` is the address of a mutex or the like.
void Release(uint64_t object);
void Acquire(uint64_t object);

// `start` returns the pthread_t of a new thread that runs the code at `entry`, or zero.
void Fork(uint64_t entry, const std::function<uint64_t()>& start);
// `join` waits for the thread, and returns whether that has ended.
void Join(uint64_t pthread, const std::function<bool()>& join);

}  // namespace sim::cpu
