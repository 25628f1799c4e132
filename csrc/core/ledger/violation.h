// Ownership errors. Each tells a story in a few places: acquired, released, touched.
#pragma once

#include <exception>
#include <optional>

#include "core/pools/pin.h"

namespace kvpool::core {

enum class Fault : uint8_t {
  double_release,
  use_after_release,
  orphan,
  zombie,
  uncommitted,
  in_flight,
  rank_divergence,
  corruption
};

struct Moment {
  std::string role;
  Site site;
  std::string note = {};
  Ref<Owner> retired = {};  // the owner whose `retire` this was
};

struct Orphans {
  std::vector<Ref<Owner>> owners;
  std::vector<Ref<Pin>> pins;
};

// What only the front end can put into words.
class Narrator {
 public:
  virtual ~Narrator() = default;
  virtual std::string site(Site site) const = 0;
  virtual std::string reason(const Owner& retired) const = 0;
};

class Violation : public std::exception {
 public:
  Violation(Ledger& ledger, Fault fault, std::string headline, Owner* owner,
            std::vector<Moment> story)
      : ledger(&ledger),
        fault(fault),
        headline(std::move(headline)),
        owner(owner),
        story(std::move(story)) {}

  const char* what() const noexcept override { return headline.c_str(); }
  std::string message(const Narrator& narrator) const;
  // Whether the call that found it can safely go on without raising.
  bool survivable() const {
    return fault == Fault::double_release || fault == Fault::orphan || fault == Fault::zombie;
  }

  Ledger* ledger;
  Fault fault;
  std::string headline;
  Ref<Owner> owner;
  std::vector<Moment> story;
  Orphans orphans;
};

// `63 pages of "kv" held by "req-17"`
std::string describe(const Lease& lease);
// How a spent lease was spent.
Moment spending(Fate fate, Site site, const Ref<Owner>& owner, std::string role);

[[noreturn, gnu::cold, gnu::noinline]] void released_twice(const Lease& lease, Site site);
[[noreturn, gnu::cold, gnu::noinline]] void released_twice(Ledger& ledger, const Pin& pin,
                                                           Site site);
[[noreturn, gnu::cold, gnu::noinline]] void used_after_release(const Lease& lease, const char* use,
                                                               Site site);
[[noreturn, gnu::cold, gnu::noinline]] void used_after_end(Owner& owner, const std::string& use,
                                                           Site site);
[[noreturn, gnu::cold, gnu::noinline]] void not_committed(const Lease& seq, int64_t tokens,
                                                          const char* use, Site site);
[[noreturn, gnu::cold, gnu::noinline]] void still_in_flight(const Hold& hold, const char* use,
                                                            Site site);
[[noreturn, gnu::cold, gnu::noinline]] void is_ahead(const Lease& state, const char* use,
                                                     Site site);
[[gnu::cold, gnu::noinline]] Violation orphaned(Ledger& ledger, Orphans orphans);
struct Holder;
[[gnu::cold, gnu::noinline]] Violation still_held(Ledger& ledger, std::span<const Holder> holders,
                                                  Site site);
[[gnu::cold, gnu::noinline]] Violation zombie(Owner& owner, int64_t others, Site site);

// `use` completes "cannot be ...".
inline void require_live(const Lease& lease, const char* use, Site site) {
  if (!lease.live()) [[unlikely]] {
    used_after_release(lease, use, site);
  }
}

// For a front end whose leases have one type.
inline void require_kind(const Lease& lease, Kind kind) {
  if (lease.kind != kind) [[unlikely]] {
    bad_argument("expected a lease of a ", kind == Kind::kv ? "KV" : "slot", " pool, got one of ",
                 quoted(lease.pool->name));
  }
}

// A state or a window that is being filled is right only if that succeeds. No copy or heir of it
// could be told that it failed.
inline void require_unfilled(const Lease& lease, const char* use, Site site) {
  if (const Hold* hold = filling_hold(lease)) still_in_flight(*hold, use, site);
}

// Its bytes are about to be read, so nothing may be changing them, or have changed them unseen.
inline void require_at_rest(const Lease& lease, const char* use, Site site) {
  if (lease.holds()) still_in_flight(*lease.holds(), use, site);
  if (lease.kind == Kind::state && lease.tokens() > lease.committed()) is_ahead(lease, use, site);
}

}  // namespace kvpool::core
