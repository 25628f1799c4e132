#pragma once

#include <map>

#include "strict/backup_watch.h"
#include "strict/event_ring.h"
#include "strict/host_watch.h"
#include "strict/pool_watch.h"

namespace kvpool::strict {

// Strict mode: watches the memory itself, for the bugs that never call the allocator.
class Strict final : public core::Watcher {
 public:
  // `budget` is the bytes that one `check` verifies, on average. With `wants_writes`, every layer
  // must have written a token before it is committed.
  explicit Strict(int64_t budget, bool wants_writes = false)
      : budget_(budget), wants_writes_(wants_writes) {}

  // If it throws, the other pools are still watched.
  void watch(core::UnitPool& pool, const backends::PoolMemory& memory);
  // Takes a last look, before the pool's memory goes.
  void forget(const core::Pool& pool) noexcept;

  // Verifies the next share of the memory, and returns the damage known so far. Never waits.
  std::optional<core::Violation> check(core::Site site);
  // Verifies all of it, and waits for the answer.
  std::optional<core::Violation> audit(core::Site site);

  // Between these it looks at nothing, since even a probe of the host needs device memory.
  void sleep();
  void wake();

  EventRing ring;

  // For a front end that was interrupted as it reported this.
  void put_back(core::Violation damage) { damage_.put_back(std::move(damage)); }

 private:
  void taken(const core::Lease& lease, int64_t count, core::Site site) noexcept override;
  void freed(core::UnitPool& pool, core::Units units, core::Parting parting) noexcept override;
  void grown(const core::Lease& lease, core::Site site) noexcept override;
  void committed(const core::Lease& lease, int64_t before, core::Site site) noexcept override;
  void finished_batch() noexcept override;
  void copied(const core::Lease& lease, core::Unit from, core::Site site) noexcept override;
  void checkpointed(const core::Lease& state, bool is_checkpoint,
                    core::Site site) noexcept override;
  void sent(const core::Lease& state, core::Site site) noexcept override;
  void saved(const core::Lease& backup, std::span<core::Lease* const> from) noexcept override;
  void restored(const core::Saved& saved, std::span<const core::Ref<core::Lease>> to,
                core::Site site) noexcept override;
  void discarding(const core::Saved& saved) noexcept override;
  void mirrored(const core::Store& store, core::UnitPool& pool,
                std::span<const core::Extent> extents, core::Ticket ticket,
                const core::Lease& source, core::Site site) noexcept override;
  void reading(const core::Store& store, std::span<const core::Extent> extents,
               bool drops) noexcept override;
  void loaded(const core::Lease& lease, core::Site site) noexcept override;
  void note(const char* what, core::Owner* owner, const core::Pool* pool, int64_t amount,
            core::Site site) noexcept override;
  void note(const char* what, const core::Pin& pin, core::Site site) noexcept override;

  template <class Work>
  void guarded(Work work) noexcept;
  template <class Work>
  void on_pool(const core::Pool& pool, Work work) noexcept;
  void verify_lap(int64_t& credit);
  std::optional<core::Violation> report(bool wait, core::Site site);

  const int64_t budget_;
  const bool wants_writes_;
  DamageLog damage_;
  std::map<const backends::Queue*, Prober> probers_;
  std::map<uint64_t, PoolWatch> pools_;  // by index
  std::map<const core::Saved*, std::shared_ptr<BackupWatch>> backups_;
  HostWatch host_{damage_};
  bool asleep_ = false;
  std::optional<std::string> failure_;  // after one, what the memory should hold is unknown

  // Where the rotation has got to: through the pools, the backups and the host tiers.
  struct Cursor {
    uint64_t pool = 0;
    core::Unit unit = 1;
    const core::Saved* backup = nullptr;
    size_t block = 0;
    std::optional<HostWatch::Key> on_host;
  } cursor_;
  int64_t credit_ = 0;
};

}  // namespace kvpool::strict
