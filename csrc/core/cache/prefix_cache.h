#pragma once

#include "core/cache/host_copies.h"

namespace kvpool::core {

// What `match` would do.
struct Probe {
  int64_t tokens, on_host, known;
  std::vector<int64_t> needs;  // for each pool
};

// Which of a windowed sequence's pages an insert caches.
enum class Windows : uint8_t { all, last, none };

struct Insertion {
  std::span<Lease* const> seqs;  // one for each KV pool
  TokenIds ids;
  std::span<Lease* const> checkpoints = {};  // none, or one for each state pool
  const std::string& salt;                   // if empty, the one that the leases were matched under
  Windows windows = Windows::all;
  bool before_pass = false;  // the pass that follows the next plan is to compute some of them

  // Calls `visit(first token, ids)` for a range of its ids, also for those that were left out.
  void each_stretch(int64_t from, int64_t to, auto visit) const {
    to = std::min(to, ids.size());
    if (int64_t first = std::max(from, ids.skipped); first < to)
      visit(first, std::span(ids.from(first), to - first));
    if (from < ids.skipped)
      core::each_stretch(seqs[0]->ids, from, std::min(to, ids.skipped), visit);
  }
};

enum class Eviction : uint8_t { adaptive, lru };

struct CacheOptions {
  Store* host = nullptr;
  bool events = false;

  // The rest are for pools of Blocks.
  int64_t page_size = 0;  // of hits; by default the least that every KV pool's divides
  // A hit gets the checkpoint itself, to read, and `insert` does not spend one: for an engine whose
  // pass reads a state from one block and writes it to another.
  bool lend_checkpoints = false;
  // What is cached and idle gives way to an inserted copy. Or else a request that has computed a
  // prefix again loses its checkpoint, and all its later pages, when the old copy is evicted.
  bool replace_idle = false;

  Eviction eviction = Eviction::adaptive;  // for any pools
};

// Shares committed pages, and checkpoints of state, by their tokens. Its calls follow the ledger's
// rules. A salt is any bytes; equal tokens under different salts share nothing.
class PrefixCache {
 public:
  // KV pools of one page size, unless they are of the same Blocks, and any state pools.
  explicit PrefixCache(const std::vector<UnitPool*>& pools, const CacheOptions& options = {});

  // match.cpp. A hit is the longest prefix that all pools can serve, short of the last token
  // and within `limit`. `match` gives a lease of it for each pool.
  bool match(Owner& owner, TokenIds ids, const std::string& salt, int64_t limit,
             std::vector<Ref<Lease>>& out, Site site);
  Probe probe(TokenIds ids, const std::string& salt, int64_t limit);

  // insert.cpp. The ids may leave out those that the sequences already know.
  void insert(const Insertion& insertion, Site site);

  // prefix_cache.cpp
  void clear();
  void forget(const std::string& salt);
  std::vector<CacheEvent> take_events();
  // For a front end that could not hand them on.
  void put_back(std::vector<CacheEvent> events) { events_->put_back(std::move(events)); }

  std::span<const DeviceTier::Column> columns() const { return device_.columns; }

 private:
  // Of one tier: how far its tree has the ids, and how much of that it can serve.
  struct Found {
    Prefix known, hit;
  };
  // Each tree is walked once. A hit from the host has its first `shared` pages of full attention
  // on the device.
  struct Lookup {
    Found device, host;
    Prefix shared;

    int64_t loaded() const { return std::max<int64_t>(host.hit.pages - device.hit.pages, 0); }
  };
  Lookup look_up(TokenIds ids, const std::string& salt, int64_t limit);
  std::span<Run*> runs_of(size_t column, Prefix hit);
  bool copies_state(size_t column, Prefix hit) const;
  void share(Ledger::Grant& grant, Lease& lease, size_t column, Prefix hit, Site site);
  void fill_states(Ledger::Grant& grant, std::span<Ref<Lease>> leases, Prefix hit, Site site);

  int64_t idle_in(size_t column, Prefix hit);

  // load.cpp
  void find_on_host(Lookup& found, TokenIds ids, const std::string& salt, int64_t most_pages);
  int64_t pages_that_may_fit(const Lookup& found);
  int64_t needs_to_load(size_t column, const Lookup& found);
  void load(Ledger::Grant& grant, std::span<Ref<Lease>> leases, const Lookup& found, Site site);
  void recache(std::span<Ref<Lease>> leases, int64_t shared, TokenIds ids, const std::string& salt,
               Site site);
  void mirror(const Insertion& insertion, Prefix prefix, Site site);

  // same_ids.cpp
  void require_same_ids(const Insertion& insertion) const;
  void tell_forks(Lease& lease, const Insertion& insertion) const;
  Prefix resume(const KnownIds& known, int64_t pages) const;
  void remember(Lease& lease, const TokenIds& ids, Prefix prefix) const;

  // insert.cpp
  struct Adoption {
    Arrival arrival = {};
    Visit visit = {};
    bool was_loaded = false;
  };
  void visit_late(TokenIds ids, Prefix known, const std::string& salt);
  void require_early_inserts() const;
  void sort_by_pool(const Insertion& insertion, Site site);
  void require_checkpoint(const Lease& state, int64_t tokens, Site site) const;
  void require_uncached(const Lease& seq, size_t column, int64_t from, Prefix known,
                        int64_t pages) const;
  void adopt(Lease& seq, size_t column, int64_t from, Prefix prefix, Adoption how);
  void adopt_range(Lease& seq, CacheEntry& entry, Run* before, int64_t from, int64_t to,
                   Adoption how);
  void adopt_checkpoint(Lease& state, size_t column, Prefix prefix, Adoption how, Site site);

  const std::string& salt_of(std::span<Lease* const> leases, const std::string& given) const;
  const Ref<Salt>& shared_salt(const std::string& salt);
  void prune_forgotten();

  const bool lends_checkpoints_, replaces_idle_;
  std::unique_ptr<CacheEvents> events_;
  DeviceTier device_;
  std::unique_ptr<HostTier> host_;
  std::unique_ptr<HostCopies> copies_;
  Ledger& ledger_;
  std::vector<Run*> runs_;            // scratch
  std::vector<Lease*> leases_;        // scratch: for each pool, or null
  Ref<Salt> latest_salt_ = new Salt;  // to share between the leases of a tenant
  size_t prune_at_ = 0;
};

}  // namespace kvpool::core
