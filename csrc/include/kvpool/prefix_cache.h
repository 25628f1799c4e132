// Sharing what has been computed between requests.
#pragma once

#include <kvpool/blocks.h>

#include <optional>
#include <span>

namespace kvpool {

// `adaptive` learns from the traffic which prefixes come back, and is `lru` until it has evidence.
enum class Eviction { adaptive, lru };

struct CacheOptions {
  std::optional<HostStore> host = {};  // keeps what the device evicts
  bool events = false;                 // for `take_events`
  Eviction eviction = Eviction::adaptive;

  // The rest are for pools of Blocks.
  // Hits are multiples of it. By default it is the least that every pool's divides.
  int64_t page_size = 0;
  // A hit gets the checkpoint itself, which cannot be extended, and `insert` does not spend one:
  // for an engine whose pass reads a state from one block and writes it to another.
  bool lend_checkpoints = false;
  bool replace_idle = false;  // an insert replaces cached pages that nobody holds with its own
};

// What `match` would do.
struct Probe {
  int64_t tokens;              // that it would serve
  int64_t on_host;             // how many of those it would first have to load
  std::vector<int64_t> needs;  // the units that each pool would take, in the cache's order
  int64_t known;  // the longest prefix that full attention has, with a checkpoint or window or not
};

// Which of a windowed sequence's pages an insert caches.
enum class Windows { all, last, none };

struct Insertion {
  std::vector<Lease> seqs = {};  // one for each KV pool
  std::span<const int64_t> token_ids = {};
  // None, or for each state pool a state that has consumed exactly these tokens. They are spent.
  std::vector<Lease> checkpoint = {};
  std::string salt = {};
  int64_t start = 0;  // the ids begin at this token, which a match or an insert must have reached
  Windows windows = Windows::all;
  bool before_pass = false;  // the pass that follows the next plan has yet to compute some of them
};

// A change in the pages that one tier has.
struct CacheEvent {
  enum class Kind { stored, removed, cleared };
  enum class Tier { device, host };

  Kind kind;
  Tier tier;
  std::vector<uint64_t> hashes;  // one for each page
  // Of a stored event alone:
  std::optional<uint64_t> parent;  // the hash of the page before these, if there is one
  std::vector<int64_t> token_ids;
  std::string salt;
};

// Shares committed pages, and checkpoints of state, by their tokens. Equal tokens under different
// salts share nothing.
class PrefixCache {
 public:
  // KV pools of one page size, unless they are of the same Blocks, and any state pools.
  explicit PrefixCache(const std::vector<Pool>& pools, const CacheOptions& options = {});

  // One lease for each pool, with the longest prefix short of the last token that all can serve.
  // A miss gives empty sequences and a new state.
  std::vector<Lease> match(const Owner& owner, std::span<const int64_t> token_ids,
                           const std::string& salt = {}, Site site = Site::current()) const;
  // The same, with at most `limit` tokens.
  std::vector<Lease> match_up_to(const Owner& owner, std::span<const int64_t> token_ids,
                                 int64_t limit, const std::string& salt = {},
                                 Site site = Site::current()) const;
  // These two change nothing, not even the order of eviction. `peek` is `probe(...).tokens`.
  Probe probe(std::span<const int64_t> token_ids, const std::string& salt = {},
              std::optional<int64_t> limit = {}) const;
  int64_t peek(std::span<const int64_t> token_ids, const std::string& salt = {}) const;

  // Shares the whole pages of these committed tokens, given one sequence for each KV pool. Those
  // from `match` remember its salt: none need be given, and another is refused.
  void insert(const std::vector<Lease>& seqs, std::span<const int64_t> token_ids,
              const std::string& salt = {}, Site site = Site::current()) const;
  void insert(const Insertion& insertion, Site site = Site::current()) const;

  void clear() const;  // forgets everything, and older sequences insert nothing
  void forget(const std::string& salt) const;   // the same for one salt
  std::vector<CacheEvent> take_events() const;  // since the last call, in order

 private:
  friend detail::Access;
  std::shared_ptr<detail::CacheState> state_;
};

}  // namespace kvpool
