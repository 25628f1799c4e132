#include "core/ledger/violation.h"

#include <algorithm>

#include "core/ledger/holders.h"
#include "core/pools/pool.h"

namespace kvpool::core {
namespace {

constexpr size_t kMostListed = 5;

Moment ending(Owner& owner) {
  if (owner.ending == Ending::retired) return {"ended", owner.ended_at, "", &owner};
  return {"ended", owner.ended_at, "by close()"};
}

std::string describe(const Holder& holder) {
  std::vector<std::pair<const Pool*, int64_t>> totals;
  for (const Holding& holding : holder.holdings) {
    auto total = std::ranges::find(totals, holding.pool, [](auto& entry) { return entry.first; });
    if (total == totals.end()) total = totals.insert(total, {holding.pool, 0});
    total->second += holding.amount;
  }
  std::string out;
  for (auto [pool, amount] : totals) out += text(out.empty() ? "" : ", ", pool->describe(amount));
  return out;
}

std::string describe(const Pin& pin) {
  if (pin.owners.empty()) return text("pin ", quoted(pin.label));
  return text("pin ", quoted(pin.label), " on ", pin.owners[0]->name.shown());
}

std::string loss(const Owner& owner) {
  const char* what = owner.loss == Loss::closed     ? " was closed"
                     : owner.loss == Loss::unlisted ? " is not among the live owners"
                                                    : " was dropped";
  return text(owner.name.shown(), what, " while it holds ", describe(holder(owner)));
}

std::string loss(const Pin& pin) {
  return text(describe(pin), " was dropped unreleased, over ", describe(holder(pin)));
}

void tell(const Owner& owner, std::vector<Moment>& story) {
  size_t told = 0;
  for (const Lease& lease : owner.leases) {
    if (told++ == kMostListed) break;
    story.push_back({"acquired", lease.acquired, describe(lease)});
  }
  const char* role = owner.loss == Loss::closed     ? "closed"
                     : owner.loss == Loss::unlisted ? "missed"
                                                    : "dropped";
  story.push_back({role, owner.lost_at, owner.name.shown()});
}

void tell(const Pin& pin, std::vector<Moment>& story) {
  story.push_back({"pinned", pin.pinned, describe(pin)});
  story.push_back({"dropped", pin.ended_at});
}

}  // namespace

std::string Violation::message(const Narrator& narrator) const {
  size_t width = 0;
  for (const Moment& moment : story) width = std::max(width, moment.role.size());
  std::string out = headline;
  for (const Moment& moment : story) {
    std::string note = moment.note;
    if (moment.retired) note = text("by retire(", narrator.reason(*moment.retired), ")");
    // A site may be a stack: the note belongs on its first line, and the callers go beneath.
    std::string site = narrator.site(moment.site);
    if (!note.empty()) site.insert(std::min(site.find('\n'), site.size()), ", " + note);
    out += text("\n  ", moment.role, std::string(width + 2 - moment.role.size(), ' '));
    for (char c : site) out += c == '\n' ? '\n' + std::string(width + 6, ' ') : std::string(1, c);
  }
  return out;
}

std::string describe(const Lease& lease) {
  return text(lease.pool->describe(lease.amount()), " held by ", lease.owner->name.shown());
}

Moment spending(Fate fate, Site site, const Ref<Owner>& owner, std::string role) {
  switch (fate) {
    case Fate::retired:
      return {role, site, "", owner};
    case Fate::moved:
      return {role, site, "by move_to(), which returned a new lease"};
    case Fate::saved:
      return {role, site, "by save(); restore() returns new tokens"};
    case Fate::restored:
      return {role, site, "by restore()"};
    case Fate::cached:
      return {role, site, "by insert(), as its checkpoint"};
    default:
      return {role, site};
  }
}

void released_twice(const Lease& lease, Site site) {
  throw Violation(*lease.pool->ledger, Fault::double_release,
                  text(describe(lease), lease.amount() == 1 ? " was" : " were", " released twice"),
                  lease.owner.get(),
                  {{"acquired", lease.acquired},
                   spending(lease.fate(), lease.met_fate(), lease.owner, "first released"),
                   {"released again", site}});
}

void released_twice(Ledger& ledger, const Pin& pin, Site site) {
  throw Violation(
      ledger, Fault::double_release, text(describe(pin), " was released twice"),
      pin.owners.empty() ? nullptr : pin.owners[0].get(),
      {{"pinned", pin.pinned}, {"first released", pin.ended_at}, {"released again", site}});
}

void used_after_release(const Lease& lease, const char* use, Site site) {
  if (lease.fate() == Fate::spoiled) {
    throw Violation(*lease.pool->ledger, Fault::corruption,
                    text(describe(lease), " cannot be ", use,
                         ", only released: ", printable(lease.spoiled_by())),
                    lease.owner.get(),
                    {{"acquired", lease.acquired}, {"spoiled", lease.met_fate()}, {"used", site}});
  }
  throw Violation(*lease.pool->ledger, Fault::use_after_release,
                  text(describe(lease), " cannot be ", use, " after release"), lease.owner.get(),
                  {{"acquired", lease.acquired},
                   spending(lease.fate(), lease.met_fate(), lease.owner, "released"),
                   {"used", site}});
}

void used_after_end(Owner& owner, const std::string& use, Site site) {
  throw Violation(*owner.ledger, Fault::use_after_release,
                  text(owner.name.shown(), " has ended and cannot ", use), &owner,
                  {{"opened", owner.created}, ending(owner), {"used", site}});
}

void not_committed(const Lease& seq, int64_t tokens, const char* use, Site site) {
  throw Violation(*seq.pool->ledger, Fault::uncommitted,
                  text(counted(tokens, "token"), " cannot be ", use, ": the ", describe(seq),
                       " have only ", seq.committed(), " committed"),
                  seq.owner.get(), {{"acquired", seq.acquired}, {"used", site}});
}

void is_ahead(const Lease& state, const char* use, Site site) {
  throw Violation(*state.pool->ledger, Fault::uncommitted,
                  text("the state in ", describe(state), " cannot be ", use, ": it has consumed ",
                       counted(state.tokens(), "token"), ", of which only ", state.committed(),
                       " are committed, and a state cannot roll back"),
                  state.owner.get(), {{"acquired", state.acquired}, {"used", site}});
}

Violation still_held(Ledger& ledger, std::span<const Holder> holders, Site site) {
  std::string headline = "the ledger cannot sleep while device memory is in use:";
  std::vector<Moment> story;
  for (const Holder& holder : holders.first(std::min(holders.size(), kMostListed))) {
    std::string who = text(holder.is_pin ? "pin " : "", holder.name.shown());
    headline += text(story.empty() ? " " : "; ", who, " has ", describe(holder));
    story.push_back({holder.is_pin ? "pinned" : "acquired", holder.holdings[0].site, "by " + who});
  }
  if (holders.size() > kMostListed)
    headline += text("; and ", holders.size() - kMostListed, " more");
  story.push_back({"sleep", site});
  return {ledger, Fault::in_flight, headline, nullptr, std::move(story)};
}

void still_in_flight(const Hold& hold, const char* use, Site site) {
  const Lease& lease = *hold.lease;
  const Pin& pin = *hold.pin;
  throw Violation(
      *lease.pool->ledger, Fault::in_flight,
      text(describe(lease), " cannot be ", use, " while pin ", quoted(pin.label), " is in flight"),
      lease.owner.get(), {{"acquired", lease.acquired}, {"pinned", pin.pinned}, {"used", site}});
}

Violation orphaned(Ledger& ledger, Orphans orphans) {
  std::vector<Moment> story;
  size_t count = 0;
  for (auto& owner : orphans.owners) {
    if (count++ < kMostListed) tell(*owner, story);
  }
  for (auto& pin : orphans.pins) {
    if (count++ < kMostListed) tell(*pin, story);
  }
  bool by_owner = !orphans.owners.empty();
  std::string headline = by_owner ? loss(*orphans.owners[0]) : loss(*orphans.pins[0]);
  if (count > 1) headline += text(" (and ", counted(int64_t(count) - 1, "more orphan"), ")");
  Owner* first = by_owner ? orphans.owners[0].get() : orphans.pins[0]->owners[0].get();
  Violation violation(ledger, Fault::orphan, headline, first, std::move(story));
  violation.orphans = std::move(orphans);
  return violation;
}

Violation zombie(Owner& owner, int64_t others, Site site) {
  return {*owner.ledger,
          Fault::zombie,
          text(owner.name.shown(), " has ended and has no work in flight, but was still listed as ",
               "live in ", counted(owner.zombie_checks, "check"),
               others ? text(" (and ", counted(others, "more zombie"), ")") : ""),
          &owner,
          {{"opened", owner.created}, ending(owner), {"listed", site}}};
}

}  // namespace kvpool::core
