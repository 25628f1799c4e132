#include "strict/damage.h"

#include "core/inspect/unit_map.h"

namespace kvpool::strict {
namespace {

using core::text;

core::Violation after_release(const core::Pool& pool, const std::string& unit, const Trail& trail) {
  std::string headline = "write after release: " + unit + " was written to while it was free";
  std::vector<core::Moment> story;
  if (trail.owner) {
    headline += text(trail.evicted ? "; it was evicted from the prefix cache, and written by "
                                   : "; its last holder was ",
                     trail.owner->name.shown());
    story.push_back({"acquired", trail.acquired});
  } else {
    headline += "; nobody has held it yet";
  }
  if (trail.owner && !trail.evicted)
    story.push_back(spending(trail.fate, trail.then, trail.owner, "released"));
  return {*pool.ledger, core::Fault::corruption, headline, trail.owner.get(), std::move(story)};
}

core::Violation stray(Damage damage, const core::Pool& pool, const std::string& unit,
                      const Trail& trail, const core::Lease* holder) {
  core::Owner* victim = holder ? holder->owner.get() : trail.owner.get();
  std::string whose = victim->name.shown(), headline;
  const char* role = "committed";
  if (damage == Damage::committed) {
    headline = text("stray write: committed tokens of ", whose, " changed, in ", unit);
  } else if (damage == Damage::past_the_end) {
    headline =
        text("stray write: ", unit, " was written to past the end of the sequence of ", whose);
    role = nullptr;
  } else if (damage == Damage::checkpoint) {
    headline = text("stray write: the checkpoint that ", whose, " cached in ", unit, " changed");
    role = "cached";
  } else if (damage == Damage::on_host) {
    headline = text("stray write: a prefix that ", whose, " cached changed on the host, in ",
                    core::quoted(pool.name));
    role = "cached";
  } else {
    headline =
        text("stray write: the backup of ", whose, " in ", core::quoted(pool.name), " changed");
    role = nullptr;
  }
  std::vector<core::Moment> story{{damage == Damage::backup ? "saved" : "acquired",
                                   holder ? holder->acquired : trail.acquired}};
  if (role) story.push_back({role, trail.then, "by " + trail.owner->name.shown()});
  return {*pool.ledger, core::Fault::corruption, headline, victim, std::move(story)};
}

}  // namespace

void DamageLog::add(Damage damage, const core::Pool& pool, core::Unit unit, const Trail& trail,
                    bool current) {
  if (first_) return void(++others_);
  std::string which = text(pool.noun, " ", unit, " of ", core::quoted(pool.name));
  if (damage == Damage::after_release) return void(first_ = after_release(pool, which, trail));
  // A shared page's victim is whoever reads it now, rather than whoever wrote it.
  const core::Lease* holder = nullptr;
  if (current) {
    auto keepers = core::keepers(static_cast<const core::UnitPool&>(pool), unit);
    if (!keepers.empty()) holder = keepers[0].lease;
  }
  first_ = stray(damage, pool, which, trail, holder);
}

void DamageLog::add_moved_state(const core::Pool& pool, core::Unit slot, const Stamp& stamp,
                                const char* use, const Trail& user) {
  if (first_) return void(++others_);
  first_.emplace(*pool.ledger, core::Fault::corruption,
                 text("the state of ", user.owner->name.shown(), " in slot ", slot, " of ",
                      core::quoted(pool.name), " was ", use,
                      ", but its bytes had changed since its last commit"),
                 user.owner.get(),
                 std::vector<core::Moment>{
                     {"acquired", user.acquired},
                     {"committed", stamp.trail.then, "by " + stamp.trail.owner->name.shown()},
                     {use, user.then}});
}

void DamageLog::add_unwritten(const core::Pool& pool, core::Unit page, int64_t token, int64_t layer,
                              const Trail& trail) {
  if (first_) return void(++others_);
  first_.emplace(
      *pool.ledger, core::Fault::corruption,
      text("missing write: token ", token, " of ", trail.owner->name.shown(),
           " was committed, but layer ", layer, " never wrote it, in page ", page, " of ",
           core::quoted(pool.name)),
      trail.owner.get(),
      std::vector<core::Moment>{{"acquired", trail.acquired}, {"committed", trail.then}});
}

std::optional<core::Violation> DamageLog::take(core::Site site) {
  if (!first_) return {};
  first_->story.push_back({"found", site});
  if (others_)
    first_->headline += text(" (and damage in ", core::counted(others_, "more place"), ")");
  others_ = 0;
  return std::exchange(first_, std::nullopt);
}

}  // namespace kvpool::strict
