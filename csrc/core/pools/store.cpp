#include "core/pools/store.h"

#include <ranges>

#include "core/pools/unit_pool.h"

namespace kvpool::core {

Store::Store(const PoolContext& context, std::string name, int64_t capacity, Blocks* blocks)
    : Pool(context, std::move(name), Kind::backup, blocks ? "block" : "byte", capacity),
      blocks(blocks) {
  require_count("capacity_bytes", capacity);
  if (capacity) add_gap(0, capacity);
}

std::vector<Extent> Store::take(int64_t bytes) {
  std::vector<Extent> taken;
  stock.free -= bytes;
  // Each extent is a launch: the smallest gap that holds the rest, and until one does, the largest.
  while (bytes > 0) {
    auto gap = by_length_.lower_bound({bytes, 0});
    auto [length, offset] = gap == by_length_.end() ? *by_length_.rbegin() : *gap;
    int64_t used = std::min(bytes, length);
    taken.push_back({offset, used});
    remove_gap(offset, length);
    if (used < length) add_gap(offset + used, length - used);
    bytes -= used;
  }
  return taken;
}

bool Store::would_scatter(int64_t bytes) const {
  constexpr size_t kFew = 3;
  for (auto [length, offset] : by_length_ | std::views::reverse | std::views::take(kFew))
    bytes -= length;
  return bytes > 0;
}

void Store::take_back(Contents& contents, Parting parting) {
  const auto& saved = static_cast<Saved&>(contents);
  if (watcher_) watcher_->discarding(saved);
  for (const Saved::Part& part : saved.parts) {
    give(part.extents);
    if (!part.kept.empty()) part.pool->drop_kept(part.kept, parting);
  }
}

// Calls `visit(part, loan)` for each part of an extent, with `loans_.end()` for one that is not
// lent.
void Store::each_part(Extent extent, auto visit) {
  auto split = [this](int64_t at) {
    auto loan = loans_.upper_bound(at);
    if (loan == loans_.begin() || (--loan)->first == at) return;
    if (int64_t rest = loan->first + loan->second.bytes - at; rest > 0) {
      loans_.emplace(at, loan->second).first->second.bytes = rest;
      loan->second.bytes -= rest;
    }
  };
  int64_t at = extent.offset, end = at + extent.bytes;
  split(at), split(end);
  while (at < end) {
    auto loan = loans_.lower_bound(at);
    bool is_lent = loan != loans_.end() && loan->first == at;
    int64_t stop = is_lent                ? at + loan->second.bytes
                   : loan == loans_.end() ? end
                                          : std::min(loan->first, end);
    visit(Extent{at, stop - at}, is_lent ? loan : loans_.end());
    at = stop;
  }
}

int64_t Store::not_lent(std::span<const Extent> extents) {
  int64_t bytes = 0;
  for (Extent extent : extents)
    each_part(extent,
              [&](Extent part, auto loan) { bytes += (loan == loans_.end()) * part.bytes; });
  return bytes;
}

void Store::lend(std::span<const Extent> extents) {
  for (Extent extent : extents) {
    each_part(extent, [this](Extent part, auto loan) {
      if (loan != loans_.end()) return void(++loan->second.backups);
      loans_.emplace(part.offset, Loan{part.bytes});
      stock.cached -= part.bytes;
    });
  }
}

void Store::give(std::span<const Extent> extents) {
  for (Extent extent : extents) {
    each_part(extent, [this](Extent part, auto loan) {
      if (loan == loans_.end()) return join(part);
      if (--loan->second.backups) return;
      loan->second.is_cached ? void(stock.cached += part.bytes) : join(part);
      loans_.erase(loan);
    });
  }
}

void Store::uncache(std::span<const Extent> extents) {
  for (Extent extent : extents) {
    each_part(extent, [this](Extent part, auto loan) {
      if (loan != loans_.end()) return void(loan->second.is_cached = false);
      stock.cached -= part.bytes;
      join(part);
    });
  }
}

void Store::join(Extent extent) {
  stock.free += extent.bytes;
  auto [offset, length] = extent;
  auto after = free_.lower_bound(offset);
  if (after != free_.begin()) {
    if (auto [before, bytes] = *std::prev(after); before + bytes == offset)
      remove_gap(offset = before, bytes), length += bytes;
  }
  if (after != free_.end() && after->first == offset + length) {
    length += after->second;
    remove_gap(after->first, after->second);
  }
  add_gap(offset, length);
}

void Store::add_gap(int64_t offset, int64_t length) {
  free_.emplace(offset, length);
  by_length_.emplace(length, offset);
}

void Store::remove_gap(int64_t offset, int64_t length) {
  free_.erase(offset);
  by_length_.erase({length, offset});
}

}  // namespace kvpool::core
