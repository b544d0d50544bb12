#include "analysis/race/shadow/shadow.h"

#include <algorithm>

namespace sim::race {
namespace {

void ClearCells(Lists& lists, std::span<Cell> cells) {
  for (Cell& cell : cells) lists.Clear(cell);
}

template <class Visit>
void ForAllLocations(const Page& page, Visit visit) {
  for (const Counted<Location>& first : page.locations) {
    for (const Counted<Location>* at = &first; *at; at = &(*at)->next) visit(**at);
  }
}

}  // namespace

Entry& Lists::Own(List& list) {
  if (!list.is_long() || lists_[list.lanes].owners > 1) {
    if (free_.empty()) {
      free_.push_back(lists_.size());
      lists_.emplace_back();
    }
    const uint32_t index = free_.back();
    free_.pop_back();
    Long& copy = lists_[index];
    if (list.is_long()) {
      copy = lists_[list.lanes];
      --lists_[list.lanes].owners;
    } else {
      copy.few[0] = list;
      copy.size = 1;
    }
    copy.owners = 1;
    list = {{List::kLong, index}};
  }
  Long& own = lists_[list.lanes];
  return own.many ? own.many.Mutable().entries.back() : own.few[own.size - 1];
}

size_t Lists::Mark(LiveRecords& live) const {
  size_t work = lists_.size();
  for (const Long& list : lists_) {
    if (!list.owners) continue;
    for (const Entry& entry : list.entries()) live[entry.record] = true;
    work += list.entries().size();
  }
  return work;
}

[[gnu::noinline]] void Page::Refine(Lists& lists, int bits) {
  Vector<Cell> finer(kSize >> bits);
  const int parts = 1 << (cell_bits - bits);
  for (size_t i = 0; i < cells.size(); ++i) {
    std::fill_n(&finer[i * parts], parts, cells[i]);
    lists.Share(cells[i], parts - 1);
  }
  cells = std::move(finer);
  cell_bits = bits;
}

Location& Page::LocationAt(uint32_t offset, uint32_t size, uint64_t& last_id) {
  locations.resize(kSize / kWord);
  Counted<Location>* at = &locations[offset / kWord];
  while (*at && ((*at)->offset != offset || (*at)->size != size)) at = &(*at)->next;
  if (*at) return **at;
  Location& location = at->Mutable();
  location.id = ++last_id;
  location.offset = offset;
  location.size = size;
  widest_location = std::max(widest_location, size);
  return location;
}

[[gnu::noinline]] Page& Shadow::AddPage(uint64_t index) {
  if (index >= pages_.size()) pages_.resize(index + 1);
  return pages_[index].Mutable();
}

size_t Shadow::Mark(LiveRecords& live) const {
  size_t work = pages_.size();
  auto mark = [&](const auto& entries) {
    for (const auto& entry : entries) live[entry.record] = true;
    work += entries.size();
  };
  for (const Counted<Page>& page : pages_) {
    if (!page) continue;
    uint8_t* const marks = live.data();
    for (Cell& cell : page->cells) {
      for (const List* list : cell.lists()) marks[list->is_long() ? 0 : list->record] = true;
    }
    work += page->cells.size() + page->locations.size();
    mark(page->log);
    ForAllLocations(*page, [&](const Location& location) {
      mark(location.writes);
      mark(location.reads);
      mark(location.awaited);
    });
  }
  return work;
}

void Shadow::MarkWritten(Records& records, std::vector<bool>& bytes) const {
  bytes.resize(std::max<size_t>(bytes.size(), pages_.size() * Page::kSize));
  for (size_t index = 0; index < pages_.size(); ++index) {
    if (!pages_[index]) continue;
    const Page& page = *pages_[index];
    auto mark = [&](uint32_t offset, uint32_t size) {
      std::fill_n(bytes.begin() + index * Page::kSize + offset, size, true);
    };
    for (size_t i = 0; i < page.cells.size(); ++i) {
      if (!page.cells[i].writes.empty()) mark(i << page.cell_bits, 1 << page.cell_bits);
    }
    for (const LoggedRun& run : std::span(page.log).first(page.logged_writes)) {
      if (records[run.record].writes()) mark(run.begin(), run.end() - run.begin());
    }
    ForAllLocations(page, [&](const Location& location) {
      if (!location.writes.empty()) mark(location.offset, location.size);
    });
  }
}

void Shadow::Clear(Lists& lists) {
  for (Counted<Page>& page : pages_) {
    if (page) ClearCells(lists, page->cells);
  }
  pages_.clear();
}

void Shadow::Clear(Lists& lists, uint64_t offset, uint64_t size) {
  if (offset >> Page::kBits >= pages_.size()) return;
  ForRange(offset, size, [&](Page& page, uint32_t begin, uint32_t end, uint64_t) {
    ClearCells(lists, page.Split(lists, begin, end));
  });
}

}  // namespace sim::race
