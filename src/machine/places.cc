#include "machine/places.h"

#include <algorithm>
#include <functional>

#include "machine/machine.h"
#include "program/kernel.h"

namespace sim {
namespace {

std::string Offset(std::string_view name, int64_t offset) {
  if (offset == 0) return std::string(name);
  return Str(name, offset < 0 ? " - " : " + ", Hex{offset < 0 ? -uint64_t(offset) : offset});
}

struct Index {
  std::vector<int64_t> along;  // Only the outermost axis can be out of range.
  uint64_t bits_past;          // The start of that element.
};

Index IndexOf(const Region& region, uint64_t address) {
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < region.shape.size(); ++axis) {
    if (region.shape[axis] > 1 && region.strides[axis]) axes.push_back(axis);
  }
  std::ranges::stable_sort(axes, std::greater(), [&](size_t axis) { return region.strides[axis]; });
  if (axes.empty()) axes.push_back(region.shape.size() - 1);
  Index index{std::vector<int64_t>(region.shape.size()), 0};
  int64_t bits = 8 * static_cast<int64_t>(address - region.start);
  for (size_t axis : axes) {
    const int64_t step = std::max<uint64_t>(region.strides[axis], 1) * region.item_bits;
    int64_t steps = bits / step - (bits % step < 0);
    if (axis != axes.front()) steps = std::min<int64_t>(steps, region.shape[axis] - 1);
    index.along[axis] = steps;
    bits -= steps * step;
  }
  index.bits_past = bits;
  return index;
}

// The smallest of `regions` that holds `address`, and another that does and is `in_use`.
std::optional<std::string> Choose(std::vector<const Region*> regions, uint64_t address,
                                  const std::function<bool(const Region*)>& in_use) {
  std::erase_if(regions, [&](const Region* region) { return !region->Holds(address); });
  if (regions.empty()) return {};
  std::ranges::stable_sort(regions, {}, &Region::size);
  std::string text = regions[0]->Element(address);
  for (const Region* other : regions) {
    if (other->name != regions[0]->name && !other->shape.empty() && in_use(other)) {
      return Str(text, " (also ", other->Element(address), ")");
    }
  }
  return text;
}

// The names that `launch` uses, then those that last.
std::vector<const Region*> NamesFor(const Allocation& memory, uint32_t launch) {
  std::vector<const Region*> regions;
  if (!memory.names) return regions;
  const auto [first, last] = memory.names->by_launch.equal_range(launch);
  for (auto it = first; it != last; ++it) regions.push_back(&it->second);
  for (const Region& region : memory.names->lasting) regions.push_back(&region);
  return regions;
}

std::string DescribeGlobal(const Allocation& memory, uint64_t address, uint32_t launch) {
  auto of_launch = [&](const Region* region) {
    return std::ranges::none_of(memory.names->lasting, [&](auto& each) { return &each == region; });
  };
  if (auto text = Choose(NamesFor(memory, launch), address, of_launch)) return *text;
  if (memory.names) {
    const auto& others = memory.names->by_launch;
    for (auto it = others.rbegin(); it != others.rend(); ++it) {
      if (it->second.Holds(address)) return it->second.Element(address);
    }
  }
  return Offset(memory.name, address - memory.address);
}

// TVM calls the storage of `x`, or of its private member, `x_ptr` or `x__member_ptr`.
std::string_view SourceName(std::string_view name) {
  name = LocalName(name);
  if (name == "_ptr" || !name.ends_with("_ptr")) return name;
  return name.substr(0, std::min(name.find("__", 1), name.size() - 4));
}

}  // namespace

bool Region::Holds(uint64_t address) const {
  return address - start < size && (shape.empty() || IndexOf(*this, address).bits_past < item_bits);
}

std::string Region::Element(uint64_t address) const {
  if (shape.empty() || (size * 8 == item_bits && address - start < size)) {
    return Offset(name, address - start);
  }
  const Index index = IndexOf(*this, address);
  std::string text = name;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += Str(axis ? ", " : "[", index.along[axis]);
  }
  return Offset(text + "]", index.bits_past / 8);
}

std::string Region::Extent() const {
  if (shape.empty()) return Str(size, " bytes");
  std::string text;
  for (uint64_t length : shape) text += Str(text.empty() ? "" : " x ", length);
  return Str(text, text == "1" ? " element" : " elements");
}

void AddName(GlobalMemory& memory, Region region, uint64_t launch) {
  Allocation* buffer = memory.Find(region.start);
  if (!buffer) return;
  region.start += buffer->shift;
  if (buffer->whole) buffer = buffer->whole;
  if (!buffer->names) buffer->names = std::make_shared<RegionNames>();
  if (launch) {
    if (buffer->names->by_launch.empty()) memory.named_by_launches.push_back(buffer);
    buffer->names->by_launch.emplace(launch, std::move(region));
  } else {
    buffer->names->lasting.push_back(std::move(region));
  }
}

std::string_view LocalName(std::string_view symbol) {
  if (!symbol.starts_with("_ZZ")) return symbol;
  for (size_t length = 1; length < symbol.size(); ++length) {
    const std::string_view head = symbol.substr(0, symbol.size() - length);
    if (head.ends_with(Str("E", length))) return symbol.substr(head.size());
  }
  return symbol;
}

std::string DescribeShared(const Cta& cta, uint64_t address) {
  std::vector<const Region*> regions;
  if (cta.launch.annotations) {
    for (const Annotations::Buffer& buffer : cta.launch.annotations->buffers) {
      if (buffer.base == buffer.kShared && !buffer.region.name.empty())
        regions.push_back(&buffer.region);
    }
  }
  if (auto text = Choose(regions, address, [](const Region*) { return true; }))
    return "shared " + *text;
  const Placement* owner = nullptr;
  for (const Placement& placement : cta.launch.kernel->shared) {
    if (placement.offset <= address) owner = &placement;
  }
  if (!owner) return Str("shared address ", Hex{address});
  const Region* before = nullptr;  // Which an index has probably overrun.
  for (const Region* region : regions) {
    if (region->start < owner->offset || region->start > address) continue;
    if (!before || region->start + region->size > before->start + before->size) before = region;
  }
  if (before) return "shared " + before->Element(address);
  return "shared " + Offset(SourceName(owner->variable->name), address - owner->offset);
}

std::string DescribeAddress(const Allocation& buffer, uint64_t address, uint64_t launch) {
  const Allocation& memory = buffer.whole ? *buffer.whole : buffer;
  if (address - buffer.address < buffer.size) {
    return DescribeGlobal(memory, address + buffer.shift, launch);
  }
  for (const Region* region : NamesFor(memory, launch)) {
    if (region->start == buffer.address + buffer.shift && region->size == buffer.size) {
      return region->Element(address + buffer.shift);
    }
  }
  return Offset(buffer.name, address - buffer.address);
}

std::string Describe(const Ref& ref) {
  switch (ref.space) {
    case Space::kGlobal:
      return DescribeGlobal(*ref.allocation, ref.address, ref.launch);
    case Space::kShared:
      return Str(DescribeShared(*ref.cta, ref.address), " of ", Describe(*ref.cta));
    case Space::kTensor:
      return Str("TMEM lane ", ref.address / 4 / 512, ", column ", ref.address / 4 % 512, " of ",
                 Describe(*ref.cta));
    default:
      return Str(ref.space == Space::kLocal ? "local" : "parameter", " address ", Hex{ref.address});
  }
}

}  // namespace sim
