#include "strict/backup_watch.h"

namespace kvpool::strict {

BackupWatch::BackupWatch(const core::Lease& backup, DamageLog& damage,
                         const std::function<Prober*(const core::UnitPool&)>& prober_of)
    : store_(*core::saved_in(backup).store),
      damage_(damage),
      trail_{backup.owner, backup.acquired} {
  constexpr int64_t kBlockBytes = 1 << 20;
  for (const core::Saved::Part& part : core::saved_in(backup).parts) {
    Prober* prober = prober_of(*part.pool);
    if (!prober) continue;
    backends::HostMemory& host = *backends::memory_of(store_);
    for (auto [offset, left] : part.extents) {
      for (int64_t bytes; left > 0; offset += bytes, left -= bytes) {
        bytes = std::min({left, kBlockBytes, host.left_in_chunk(offset)});
        blocks_.push_back({prober, offset, bytes, 0});
      }
    }
  }
}

int64_t BackupWatch::probe(size_t from, size_t to, bool compare) {
  int64_t bytes = 0;
  while (from < to && store_.memory) {
    Prober* prober = blocks_[from].prober;
    std::vector<kernels::Reading> probes;
    size_t first = from;
    for (; from < to && blocks_[from].prober == prober && probes.size() < Prober::kMostProbes;
         ++from) {
      const Block& block = blocks_[from];
      probes.push_back(
          prober->checksum_of(*backends::memory_of(store_), block.offset, block.bytes));
      bytes += block.bytes;
    }
    prober->run(nullptr, backends::memory_of(store_), probes,
                [self = shared_from_this(), first, compare](auto sums) {
                  for (size_t i = 0; i < sums.size(); ++i) {
                    if (std::exchange(self->blocks_[first + i].sum, sums[i]) == sums[i] || !compare)
                      continue;
                    self->damage_.add(Damage::backup, self->store_, 0, self->trail_, false);
                  }
                });
  }
  return bytes;
}

}  // namespace kvpool::strict
