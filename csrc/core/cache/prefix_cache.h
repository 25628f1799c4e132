#pragma once

#include "core/cache/host_tier.h"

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
};

// Shares committed pages, and checkpoints of state, by their tokens. Its calls follow the ledger's
// rules. A salt is any bytes; equal tokens under different salts share nothing.
class PrefixCache {
 public:
  // KV pools of one page size, unless they share their numbers, and any state pools. Hits are
  // multiples of `page_size`, which is by default the least that every KV pool's divides.
  explicit PrefixCache(const std::vector<UnitPool*>& pools, Store* host = nullptr,
                       bool events = false, int64_t page_size = 0);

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
  struct Found {
    Prefix hit;
    int64_t known;
  };
  // A hit that is longer than the device's has its first `shared` pages of full attention there.
  struct HostFound {
    Prefix hit, shared;
    int64_t known;
  };
  Found find(TokenIds ids, const std::string& salt, int64_t limit) const;
  int64_t most_pages(TokenIds ids, int64_t limit) const;
  int64_t longest_served(size_t column, Prefix prefix) const;
  std::span<Run*> runs_of(size_t column, Prefix hit);
  bool copies_state(size_t column, Prefix hit) const;
  void share(Ledger::Grant& grant, Lease& lease, size_t column, Prefix hit, Site site);
  void fill_states(Ledger::Grant& grant, std::span<Ref<Lease>> leases, Prefix hit, Site site);

  int64_t idle_in(size_t column, Prefix hit);

  // load.cpp
  HostFound find_on_host(TokenIds ids, const std::string& salt, int64_t limit);
  int64_t needs_to_load(size_t column, const HostFound& found);
  void load(Ledger::Grant& grant, std::span<Ref<Lease>> leases, const HostFound& found, Site site);
  void recache(std::span<Ref<Lease>> leases, TokenIds ids, const std::string& salt);
  void mirror(const Insertion& insertion, Prefix prefix, Site site);

  void sort_by_pool(const Insertion& insertion, Site site);
  void require_checkpoint(const Lease& state, int64_t tokens, Site site) const;
  void require_same_ids(const TokenIds& ids) const;
  Prefix resume(const KnownIds& known, int64_t pages) const;
  void remember(Lease& lease, const TokenIds& ids, Prefix prefix) const;
  void require_uncached(const Lease& seq, size_t column, int64_t from, Prefix known,
                        int64_t pages) const;
  void adopt(Lease& seq, size_t column, int64_t from, Prefix prefix);
  void adopt_range(Lease& seq, CacheEntry& entry, Run* before, int64_t from, int64_t to);
  void adopt_checkpoint(Lease& state, size_t column, Prefix prefix, Site site);

  const std::string& salt_of(std::span<Lease* const> leases, const std::string& given) const;
  const Ref<Salt>& shared_salt(const std::string& salt);
  void prune_forgotten();

  std::unique_ptr<CacheEvents> events_;
  DeviceTier device_;
  std::unique_ptr<HostTier> host_;
  Ledger& ledger_;
  std::vector<Run*> runs_;            // scratch
  std::vector<Lease*> leases_;        // scratch: for each pool, or null
  Ref<Salt> latest_salt_ = new Salt;  // to share between the leases of a tenant
  size_t prune_at_ = 0;
};

}  // namespace kvpool::core
