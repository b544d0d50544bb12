#include "machine/poison.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "machine/warp.h"

namespace sim {
namespace {

constexpr uint64_t kFileSize = 4 << 20;

// The whole pages of a range, or none if it is smaller than the file.
std::span<uint8_t> MappedPart(uint8_t* data, uint64_t size) {
  if (size < kFileSize) return {data, 0};
  const uint64_t page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<uint64_t>(data);
  const uint64_t skipped = AlignUp(start, page) - start;
  return {data + skipped, (size - skipped) / page * page};
}

void MapOver(std::span<uint8_t> pages, int flags, int file) {
  flags |= MAP_FIXED | MAP_PRIVATE | MAP_NORESERVE;
  if (mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED)
    throw std::bad_alloc();
}

int OpenPoisonFile() {
  const int file = memfd_create("poison", MFD_CLOEXEC);
  const std::vector<uint8_t> bytes(kFileSize, kPoison);
  if (file < 0 || write(file, bytes.data(), kFileSize) != ssize_t{kFileSize})
    throw std::bad_alloc();
  return file;
}

}  // namespace

void FillWithPoison(uint8_t* data, uint64_t size) {
  const std::span<uint8_t> pages = MappedPart(data, size);
  std::fill(data, pages.data(), kPoison);
  std::fill(pages.data() + pages.size(), data + size, kPoison);
  for (uint64_t done = 0; done < pages.size(); done += kFileSize) {
    static const int file = OpenPoisonFile();
    MapOver(pages.subspan(done, std::min(kFileSize, pages.size() - done)), 0, file);
  }
}

void UnmapPoison(uint8_t* data, uint64_t size) {
  const std::span<uint8_t> pages = MappedPart(data, size);
  if (!pages.empty()) MapOver(pages, MAP_ANONYMOUS, -1);
}

void PoisonDeleter::operator()(uint8_t* data) const {
  UnmapPoison(data, size);
  delete[] data;
}

PoisonedBytes AllocatePoison(uint64_t size) {
  PoisonedBytes bytes(new uint8_t[size], {size});
  FillWithPoison(bytes.get(), size);
  return bytes;
}

}  // namespace sim
