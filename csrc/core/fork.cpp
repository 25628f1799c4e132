// A second token for the same committed tokens.
#include "core/ledger.h"

namespace kvpool::core {

Lease* Ledger::fork(Lease& parent, Owner& owner, std::optional<int64_t> wanted, Site site) {
  require_live(parent, "forked", site);
  UnitPool& pool = units_of(parent);
  bool is_state = parent.kind == Kind::state;
  int64_t tokens = wanted.value_or(parent.committed);
  require_count("tokens", tokens);
  require_open(owner, pool, pool.units_for(tokens), site);
  if (is_state && parent.holds) still_in_flight(parent, "forked", site);
  if (tokens > parent.committed) not_committed(parent, tokens, "forked", site);
  if (tokens > 0 && pool.window_start(tokens) < parent.first) {
    bad_argument("cannot fork ", counted(tokens, "token"), ": their window needs pages that the ",
                 describe(parent), " have given up; the earliest token left is ",
                 parent.first * pool.page_size);
  }
  // Whole pages are shared. The rest will be written to, so it is copied now and never later.
  int64_t whole = is_state ? 0 : pool.whole_pages(tokens), first = std::min(parent.first, whole);
  int64_t copies = pool.units_for(tokens) - whole;
  if (copies > pool.available()) {
    refuse(pool, copies, whole - first + copies);
    return nullptr;
  }

  if (whole > first) pool.share(parent, whole);
  Rollback rollback(*this, owner);
  Lease& child = issue(owner, pool, whole + copies, site);
  child.tokens = is_state ? 0 : tokens;
  child.committed = tokens;
  child.epoch = parent.epoch;
  child.first = first;
  child.shared = whole;
  child.units.assign(parent.units.begin(), parent.units.begin() + whole);
  pool.sharing.hold(child.held());
  digest_.mix(parent.serial << 32 ^ child.tokens);
  if (whole > first) note("shared", child, whole - first, site);
  take(child, copies, site);
  if (copies && pool.memory) pool.memory->copy(child.units.back(), parent.units[whole]);
  if (watcher && !is_state) watcher->copied(child, site);
  rollback.dismiss();
  return &child;
}

}  // namespace kvpool::core
