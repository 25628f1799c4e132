#include "strict/strict.h"

namespace kvpool::strict {

template <class Work>
void Strict::guarded(Work work) noexcept {
  if (failure_) return;
  try {
    work();
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
}

template <class Work>
void Strict::on_pool(const core::Pool& pool, Work work) noexcept {
  auto watched = pools_.find(pool.index);
  if (watched != pools_.end() && !asleep_) guarded([&] { work(watched->second); });
}

void Strict::watch(core::UnitPool& pool, const backends::PoolMemory& memory) {
  Prober& prober = probers_.try_emplace(&memory.queue(), memory.queue()).first->second;
  pools_.try_emplace(pool.index, pool, memory, prober, damage_, wants_writes_);
}

void Strict::forget(const core::Pool& pool) noexcept {
  on_pool(pool, [](PoolWatch& watch) { watch.verify_all(); });
  pools_.erase(pool.index);
}

std::optional<core::Violation> Strict::check(core::Site site) {
  // A unit larger than the budget is paid for over the checks that follow it.
  credit_ = std::min(credit_ + budget_, budget_);
  guarded([&] { verify_lap(credit_); });
  return report(/*wait=*/false, site);
}

std::optional<core::Violation> Strict::audit(core::Site site) {
  Cursor resume = std::exchange(cursor_, {});
  int64_t unlimited = INT64_MAX;
  guarded([&] { verify_lap(unlimited); });
  cursor_ = resume;
  return report(/*wait=*/true, site);
}

// Goes on until the credit is spent or the lap ends.
void Strict::verify_lap(int64_t& credit) {
  if (asleep_) return;
  for (auto at = pools_.lower_bound(cursor_.pool); at != pools_.end(); ++at) {
    PoolWatch& watch = at->second;
    if (std::exchange(cursor_.pool, at->first) != at->first) cursor_.unit = 1;
    while (credit > 0 && cursor_.unit <= watch.pool.stock.capacity) {
      credit -= std::max(kLeastCost, watch.verify(cursor_.unit++));
    }
    watch.flush();
    if (cursor_.unit <= watch.pool.stock.capacity) return;
  }
  cursor_.pool = UINT64_MAX;
  for (auto at = backups_.lower_bound(cursor_.backup); !cursor_.on_host && at != backups_.end();
       ++at) {
    BackupWatch& watch = *at->second;
    if (std::exchange(cursor_.backup, at->first) != at->first) cursor_.block = 0;
    for (; cursor_.block < watch.blocks(); ++cursor_.block) {
      if (credit <= 0) return;
      credit -= std::max(kLeastCost, watch.probe(cursor_.block, cursor_.block + 1, true));
    }
  }
  if (!cursor_.on_host) cursor_.on_host.emplace();
  if (host_.verify_from(*cursor_.on_host, credit)) cursor_ = {};
}

void Strict::sleep() {
  guarded([&] {
    for (auto& [index, watch] : pools_) watch.verify_all();
  });
  asleep_ = true;
}

void Strict::wake() {
  asleep_ = false;
  for (auto& entry : pools_) guarded([&] { entry.second.wake(); });
}

std::optional<core::Violation> Strict::report(bool wait, core::Site site) {
  for (auto& entry : probers_) guarded([&] { entry.second.collect(wait); });
  if (failure_)
    throw std::runtime_error("strict mode has stopped watching the memory: " + *failure_);
  return damage_.take(site);
}

void Strict::taken(const core::Lease& lease, int64_t count, core::Site site) noexcept {
  on_pool(*lease.pool, [&](PoolWatch& watch) { watch.taken(lease, count, site); });
}

void Strict::freed(core::UnitPool& pool, core::Units units, core::Parting parting) noexcept {
  on_pool(pool, [&](PoolWatch& watch) { watch.freed(units, parting); });
}

void Strict::grown(const core::Lease& seq, core::Site site) noexcept {
  on_pool(*seq.pool, [&](PoolWatch& watch) { watch.grown(seq, site); });
}

void Strict::committed(const core::Lease& seq, int64_t before, core::Site site) noexcept {
  on_pool(*seq.pool, [&](PoolWatch& watch) { watch.committed(seq, before, site); });
}

void Strict::finished_batch() noexcept {
  for (auto& entry : pools_) guarded([&] { entry.second.flush(); });
}

void Strict::copied(const core::Lease& lease, core::Unit from, core::Site site) noexcept {
  on_pool(*lease.pool, [&](PoolWatch& watch) { watch.copied(lease, watch.stamp_of(from), site); });
}

void Strict::checkpointed(const core::Lease& state, bool is_checkpoint, core::Site site) noexcept {
  on_pool(*state.pool, [&](PoolWatch& watch) { watch.checkpointed(state, is_checkpoint, site); });
}

void Strict::sent(const core::Lease& state, core::Site site) noexcept {
  on_pool(*state.pool, [&](PoolWatch& watch) {
    watch.verify_state(state, "sent", site);
    watch.flush();
  });
}

void Strict::saved(const core::Lease& backup, std::span<core::Lease* const> from) noexcept {
  guarded([&] {
    auto watch = std::make_shared<BackupWatch>(backup, damage_, [&](const core::UnitPool& pool) {
      auto watched = pools_.find(pool.index);
      return watched == pools_.end() ? nullptr : &watched->second.prober;
    });
    watch->probe(0, watch->blocks(), /*compare=*/false);
    watch->stamps.resize(from.size());
    for (size_t i = 0; i < from.size(); ++i) {
      if (from[i]->kind != core::Kind::state) continue;
      on_pool(*from[i]->pool,
              [&](PoolWatch& pool) { watch->stamps[i] = pool.stamp_of(from[i]->slot()); });
    }
    backups_[&core::saved_in(backup)] = std::move(watch);
  });
}

void Strict::restored(const core::Saved& saved, std::span<const core::Ref<core::Lease>> to,
                      core::Site site) noexcept {
  for (size_t i = 0; i < to.size(); ++i) {
    on_pool(*to[i]->pool,
            [&](PoolWatch& watch) { watch.copied(*to[i], backups_.at(&saved)->stamps[i], site); });
  }
}

void Strict::discarding(const core::Saved& saved) noexcept {
  auto watch = backups_.extract(&saved);
  if (watch && !asleep_)
    guarded([&] { watch.mapped()->probe(0, watch.mapped()->blocks(), /*compare=*/true); });
}

void Strict::mirrored(const core::Store& store, core::UnitPool& pool,
                      std::span<const core::Extent> extents, core::Ticket ticket,
                      const core::Lease& source, core::Site site) noexcept {
  on_pool(pool, [&](PoolWatch& watch) {
    if (ticket) pool.memory->await(ticket, nullptr);
    host_.add(store, extents, pool.unit_bytes, watch.prober, {source.owner, source.acquired, site});
  });
}

void Strict::reading(const core::Store& store, std::span<const core::Extent> extents,
                     bool drops) noexcept {
  guarded([&] { host_.visit(store, extents, /*verify=*/!asleep_, drops); });
}

void Strict::loaded(const core::Lease& lease, core::Site site) noexcept {
  on_pool(*lease.pool, [&](PoolWatch& watch) { watch.loaded(lease, site); });
}

void Strict::note(const char* what, core::Owner* owner, const core::Pool* pool, int64_t amount,
                  core::Site site) noexcept {
  guarded([&] { ring.add({what, owner, pool, amount, {}, site, core::now()}); });
}

void Strict::note(const char* what, const core::Pin& pin, core::Site site) noexcept {
  guarded([&] {
    core::Owner* only = pin.owners.empty() ? nullptr : pin.owners[0].get();
    for (auto& owner : pin.owners) only = owner.get() == only ? only : nullptr;
    ring.add({what, only, nullptr, std::ssize(pin.holds), pin.label, site, core::now()});
  });
}

}  // namespace kvpool::strict
