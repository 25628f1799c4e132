// A second lease for the same committed tokens.
#include "core/ledger/ledger.h"

namespace kvpool::core {

Lease* Ledger::fork(Lease& parent, Owner& owner, std::optional<int64_t> wanted, Site site) {
  report_dropped();
  require_live(parent, "forked", site);
  if (parent.kind == Kind::state) return copy_state(parent, owner, /*is_capture=*/false, site);
  require_kind(parent, Kind::kv);
  UnitPool& pool = units_of(parent);
  const PageList& pages = parent.pages_;
  int64_t tokens = wanted.value_or(parent.committed());
  require_count("tokens", tokens);
  require_open(owner, pool, pool.pages_for(tokens), site);
  if (tokens > parent.committed()) not_committed(parent, tokens, "forked", site);
  if (tokens > 0 && pool.window_start(tokens) < pages.first()) {
    bad_argument("cannot fork ", counted(tokens, "token"), ": their window needs pages that the ",
                 describe(parent), " have given up; the earliest token left is ",
                 pages.first() * pool.page_size);
  }
  // Whole pages are shared. The rest will be written to, so it is copied now and never later.
  int64_t whole = pool.whole_pages(tokens), first = std::min(pages.first(), whole);
  whole = std::max(whole - whole % pool.fork_step, first);
  int64_t copies = pool.pages_for(tokens) - whole;
  if (copies) require_computed(parent, "a fork that ends inside a page");
  if (!admission.admit(pool, copies, whole - first + copies)) return nullptr;

  share(parent, whole);
  if (tokens) share_origin(parent);
  Grant grant(*this, owner, site);
  Lease& child = grant.resume(pool, {tokens, tokens, parent.progress_.origin}, first);
  child.ids = parent.ids.fork(tokens);
  grant.share(child, pages.range(first, whole));
  if (whole > first) note("shared", child, whole - first, site);
  record(parent.serial << 32 ^ tokens);
  child.promised_in_ = parent.promised_in_;
  if (copies) grant.fill_from(child, pages.range(whole, whole + copies));
  grant.keep();
  return &child;
}

Lease* Ledger::capture(Lease& state, Owner& owner, Site site) {
  report_dropped();
  require_live(state, "captured", site);
  require_unfilled(state, "captured", site);
  return copy_state(state, owner, /*is_capture=*/true, site);
}

Lease* Ledger::copy_state(Lease& state, Owner& owner, bool is_capture, Site site) {
  require_open(owner, *state.pool, 1, site);
  require_computed(state, is_capture ? "a capture" : "a fork of a state");
  if (!is_capture) require_at_rest(state, "forked", site);
  if (const Blocks* blocks = units_of(state).blocks;
      blocks && state.tokens() > state.committed() && state.progress_.grown_in == blocks->step) {
    bad_argument("a capture would copy the ", describe(state), " before the pass that it was ",
                 "extended for: take the plan first");
  }
  if (!admission.admit(*state.pool, 1, /*kept=*/1)) return nullptr;
  if (state.tokens()) share_origin(state);
  Grant grant(*this, owner, site);
  Lease& copy = grant.resume(units_of(state), state.progress_);
  copy.progress_.is_capture = is_capture;
  copy.ids = state.ids.fork(state.tokens());
  record(state.serial << 32 ^ is_capture);
  grant.fill_from(copy, state.pages().all());
  grant.keep();
  return &copy;
}

void Ledger::share_origin(Lease& lease) {
  if (Ref<Salt>& salt = lease.progress_.origin.salt; !salt) salt = new Salt{.is_known = false};
}

void Ledger::settle_salt(Lease& lease, const Ref<Salt>& salt) {
  Ref<Salt>& own = lease.progress_.origin.salt;
  if (!own) own = salt;
  if (!own->is_known) own->bytes = salt->bytes, own->is_known = true;
}

void Ledger::inherit(Lease& lease, const std::string* salt, bool outdated) {
  const std::string* own = lease.progress_.origin.known_salt();
  if (salt && own && *salt != *own)
    bad_argument("the ", describe(lease), " came from a match under another salt");
  if (salt) settle_salt(lease, new Salt{.bytes = *salt});
  if (outdated) lease.progress_.origin.epoch = -1;
}

void Ledger::send(const Lease& state, Site site) {
  require_live(state, "sent", site);
  if (state.tokens() > state.committed()) is_ahead(state, "sent", site);
  if (watcher) watcher->sent(state, site);
}

}  // namespace kvpool::core
