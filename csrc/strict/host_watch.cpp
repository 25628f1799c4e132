#include "strict/host_watch.h"

namespace kvpool::strict {

void HostWatch::add(const core::Store& store, std::span<const core::Extent> extents,
                    int64_t unit_bytes, Prober& prober, Trail trail) {
  constexpr int64_t kBlockBytes = 1 << 20;
  auto shared = std::make_shared<const Trail>(std::move(trail));
  Blocks added;
  int64_t done = 0;
  for (auto [offset, left] : extents) {
    for (int64_t bytes; left > 0; offset += bytes, left -= bytes, done += bytes) {
      bytes = std::min({left, kBlockBytes, backends::memory_of(store)->left_in_chunk(offset),
                        unit_bytes - done % unit_bytes});
      added.push_back(blocks_[{store.index, offset}] =
                          std::make_shared<Block>(&store, &prober, offset, bytes, shared));
    }
  }
  probe(added, /*compare=*/false);
}

void HostWatch::visit(const core::Store& store, std::span<const core::Extent> extents, bool verify,
                      bool drop) {
  Blocks found;
  for (auto [offset, bytes] : extents) {
    auto first = blocks_.lower_bound({store.index, offset}),
         last = blocks_.lower_bound({store.index, offset + bytes});
    for (auto at = first; at != last; ++at) found.push_back(at->second);
    if (drop) blocks_.erase(first, last);
  }
  if (verify) probe(found, /*compare=*/true);
}

bool HostWatch::verify_from(Key& cursor, int64_t& credit) {
  Blocks found;
  auto at = blocks_.lower_bound(cursor);
  for (; at != blocks_.end() && credit > 0; ++at)
    credit -= std::max(kLeastCost, found.emplace_back(at->second)->bytes);
  probe(found, /*compare=*/true);
  if (at != blocks_.end()) cursor = at->first;
  return at == blocks_.end();
}

void HostWatch::probe(const Blocks& blocks, bool compare) {
  for (auto at = blocks.begin(); at != blocks.end();) {
    const Block& first = **at;
    backends::HostMemory* host = backends::memory_of(*first.store);
    Blocks batch;
    while (at != blocks.end() && (*at)->prober == first.prober && (*at)->store == first.store &&
           batch.size() < Prober::kMostProbes)
      batch.push_back(*at++);
    if (!host) continue;
    std::vector<kernels::Reading> probes;
    for (auto& block : batch)
      probes.push_back(first.prober->checksum_of(*host, block->offset, block->bytes));
    first.prober->run(nullptr, host, probes, [this, batch, compare](auto sums) {
      for (size_t i = 0; i < sums.size(); ++i) {
        if (std::exchange(batch[i]->sum, sums[i]) == sums[i] || !compare) continue;
        damage_.add(Damage::on_host, *batch[i]->store, 0, *batch[i]->trail, false);
      }
    });
  }
}

}  // namespace kvpool::strict
