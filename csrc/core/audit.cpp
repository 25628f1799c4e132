// The invariants of the books, recounted from nothing.
#include <map>

#include "core/ledger.h"

namespace kvpool::core {

class Auditor {
 public:
  explicit Auditor(Ledger& ledger) : ledger_(ledger), records_(ledger.pools_.size()) {}

  void run() {
    count_owners();
    count_pins();
    for (auto& pool : ledger_.pools_) {
      if (auto* units = dynamic_cast<const UnitPool*>(pool.get())) count(*units);
      if (auto* store = dynamic_cast<const Store*>(pool.get())) count(*store);
    }
    expect(orphans_ == ledger_.orphans_, "the count of orphans is right");
  }

 private:
  void expect(bool holds, const char* invariant) const {
    if (holds) return;
    throw Violation(ledger_, Fault::corruption,
                    text("kvpool's own books", pool_ ? " for " + quoted(pool_->name) : "",
                         " are broken. This should hold: ", invariant),
                    nullptr, {});
  }

  void count_owners() {
    int64_t holding = 0;
    for (const Owner& owner : ledger_.open_) {
      uint32_t leases = 0;
      for (const Lease& lease : owner.leases) {
        ++leases;
        expect(lease.live() && lease.owner.get() == &owner, "an owner lists its own live leases");
        for (Hold* hold = lease.holds; hold; hold = hold->next) {
          expect(hold->lease == &lease && !hold->pin->released, "a lease's pins are in flight");
          expect(hold->end <= lease.size(), "a pin covers no more than its lease has");
        }
        records_[lease.pool->index].push_back(&lease);
      }
      expect(leases == owner.lease_count && !owner.ended(), "an open owner counts its leases");
      holding += leases != 0;
      orphans_ += owner.orphaned();
    }
    expect(holding == ledger_.holding_, "the count of owners that hold something is right");
  }

  void count_pins() {
    std::map<const Lease*, int64_t> waits;
    std::map<const Owner*, uint32_t> pins;
    for (const Pin& pin : ledger_.pins_) {
      for (const Ref<Lease>& drain : pin.drains) ++waits[drain.get()];
      for (const Ref<Owner>& owner : pin.owners) ++pins[owner.get()];
      orphans_ += pin.dropped;
    }
    for (auto [drain, count] : waits) {
      expect(drain->waits == count && !drain->live(), "draining units wait for their pins");
      records_[drain->pool->index].push_back(drain);
    }
    for (const Owner& owner : ledger_.open_) pins.try_emplace(&owner, 0);
    for (auto [owner, count] : pins) expect(owner->pins == count, "an owner counts its pins");
  }

  void count(const UnitPool& pool) {
    pool_ = &pool;
    std::vector<bool> seen(pool.capacity + 1);
    auto see = [&](Unit unit) {
      expect(unit >= 1 && unit <= pool.capacity, "units are numbered from 1 to the capacity");
      expect(!seen[unit], "a unit is in one place only");
      seen[unit] = true;
    };
    Usage counted{pool.capacity, 0, 0, 0, pool.free_.size()};
    for (int64_t i = 0; i < pool.free_.size(); ++i) see(pool.free_[i]);
    for (const Lease* lease : records_[pool.index]) {
      for (Unit unit : lease->held()) see(unit);
      (lease->live() ? counted.held : counted.draining) += lease->amount();
      if (!lease->live()) continue;
      expect(lease->size() == pool.units_for(lease->tokens),
             "a lease has the pages for its length");
      expect(pool.kind != Kind::kv || lease->committed <= lease->tokens, "commits have room");
    }
    compare(pool, counted);
  }

  void count(const Store& store) {
    pool_ = &store;
    Usage counted{store.capacity, 0, 0, 0, 0};
    std::vector<Extent> extents;
    for (auto [offset, bytes] : store.free_) {
      extents.push_back({offset, bytes});
      counted.free += bytes;
    }
    for (const Lease* backup : records_[store.index]) {
      for (const Saved::Part& part : backup->saved->parts) {
        extents.insert(extents.end(), part.extents.begin(), part.extents.end());
      }
      (backup->live() ? counted.held : counted.draining) += backup->saved->bytes;
    }
    std::ranges::sort(extents, {}, &Extent::offset);
    int64_t end = 0;
    for (Extent extent : extents) {
      expect(extent.offset == end, "backups and gaps tile the store");
      end += extent.bytes;
    }
    expect(end == store.capacity, "backups and gaps fill the store");
    compare(store, counted);
  }

  void compare(const Pool& pool, Usage counted) const {
    expect(counted.held + counted.draining + counted.cached + counted.free == counted.capacity,
           "every unit is held, draining, cached or free");
    expect(counted == pool.usage(), "usage() agrees with a recount");
  }

  Ledger& ledger_;
  std::vector<std::vector<const Lease*>> records_;  // each pool's leases and drains
  const Pool* pool_ = nullptr;
  int64_t orphans_ = 0;
};

void Ledger::audit() { Auditor(*this).run(); }

}  // namespace kvpool::core
