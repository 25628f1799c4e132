#include "bindings/reports.h"

#include "bindings/classes.h"
#include "bindings/convert.h"
#include "bindings/errors.h"
#include "core/inspect/unit_map.h"

// Each function copies what it needs before it makes a Python object, so that it shows one moment.
namespace kvpool::bindings {
namespace {

constexpr int64_t kMostCells = 4096;
constexpr const char* kKindNames[] = {"kv", "state", "slot", "backup", "shadow", "blocks"};

double age(int64_t since, int64_t now) { return double(now - since) / 1e9; }

template <class T, class... Arguments>
nb::list to_list(const std::vector<T>& all, Arguments... arguments) {
  nb::list out;
  for (const T& each : all) out.append(to_python(each, arguments...));
  return out;
}

struct ShownPool {
  const core::Pool* pool;
  core::Stock stock;
  core::Pool::Facts facts;
  int64_t units_per_cell = std::max<int64_t>(1, (stock.capacity + kMostCells - 1) / kMostCells);
  std::vector<core::Usage> map = {};
};

nb::dict to_dict(const ShownPool& state) {
  nb::dict out;
  out["name"] = from_text(state.pool->name);
  out["kind"] = kKindNames[int(state.pool->kind)];
  out["unit"] = from_text(state.pool->noun);
  out["usage"] = to_python(state.stock.usage());
  out["page_size"] = state.facts.page_size;
  out["unit_bytes"] = state.facts.unit_bytes;
  out["evictions"] = state.stock.evicted;
  out["saves"] = state.facts.saves;
  out["bytes_in"] = state.facts.bytes_in;
  out["bytes_out"] = state.facts.bytes_out;
  out["units_per_cell"] = state.units_per_cell;
  out["map"] = to_list(state.map);
  return out;
}

// Blocks stand for their pools. One that was dropped is of interest only for as long
// as an orphan or a pin keeps part of it.
bool is_shown(const core::Pool& pool) {
  return pool.has_own_stock() && (pool.handle || pool.stock.available() < pool.stock.capacity);
}

// Without `whole`, only the counters, which cost nothing that grows with a pool or its owners.
nb::dict state(LedgerHandle& self, bool whole) {
  const core::Ledger& books = self.books;
  std::vector<ShownPool> pools;
  for (auto& pool : books.pools()) {
    if (!is_shown(*pool)) continue;
    pools.push_back({pool.get(), pool->stock, pool->facts()});
    if (whole) pools.back().map = core::unit_map(*pool, pools.back().units_per_cell);
  }
  auto holders = whole ? core::holders(books) : std::vector<core::Holder>();
  auto samples = whole ? books.timeline.samples() : std::vector<core::Timeline::Sample>();
  auto events = whole && self.strict ? self.strict->ring.events() : std::vector<strict::Entry>();
  int64_t now = core::now();
  double oldest_pin = books.pins().empty() ? 0 : age(books.pins().front()->since, now);
  int64_t steps = books.timeline.steps(), asked = books.hits.asked, hit = books.hits.found,
          host_hit = books.hits.on_host;

  nb::list pool_list, timeline;
  for (const ShownPool& pool : pools) pool_list.append(to_dict(pool));
  for (auto& sample : samples) {
    std::vector<core::Usage> usages;
    for (const ShownPool& shown : pools) {
      if (shown.pool->index < sample.pools.size())
        usages.push_back(sample.pools[shown.pool->index]);
    }
    timeline.append(nb::make_tuple(sample.step, age(sample.time, now), to_list(usages)));
  }
  nb::dict out;
  out["pools"] = pool_list;
  out["holders"] = to_list(holders, now);
  out["timeline"] = timeline;
  out["events"] = to_python(events, now);
  out["oldest_pin"] = oldest_pin;
  out["steps"] = steps;
  out["prefix_tokens"] = asked;
  out["prefix_hit_tokens"] = hit;
  out["host_hit_tokens"] = host_hit;
  return out;
}

// Who has a unit: the owner's id, whether it only drains, and where it was acquired.
nb::list keepers(UnitPoolHandle& pool, core::Unit unit) {
  std::vector<std::tuple<core::Name, bool, core::Site>> found;
  for (auto [lease, draining] : core::keepers(pool.units(), unit))
    found.emplace_back(lease->owner->name, draining, lease->acquired);
  nb::list out;
  for (auto& [name, draining, site] : found)
    out.append(nb::make_tuple(from_name(name), draining, uint64_t(site)));
  return out;
}

}  // namespace

nb::object to_python(const core::Holder& holder, int64_t now) {
  nb::list owners, holdings;
  for (const core::Name& name : holder.owners) owners.append(from_name(name));
  for (auto [pool, amount, site] : holder.holdings) {
    holdings.append(
        hook("Holding")(from_text(pool->name), amount, from_text(pool->noun), resolve(site)));
  }
  return hook("Holder")(holder.is_pin ? "pin" : "owner", from_name(holder.name), nb::tuple(owners),
                        age(holder.since, now), resolve(holder.site), holder.orphaned,
                        nb::tuple(holdings));
}

nb::object to_python(core::Usage usage) {
  return hook("Usage")(usage.capacity, usage.held, usage.draining, usage.cached, usage.free);
}

nb::list to_python(const std::vector<strict::Entry>& events, int64_t now) {
  nb::object make = hook("Event");
  nb::list out;
  for (const strict::Entry& event : events) {
    out.append(make(event.what, event.owner ? from_name(event.owner->name) : nb::none(),
                    event.pool ? nb::object(from_text(event.pool->name)) : nb::none(), event.amount,
                    from_text(event.label), age(event.time, now), resolve(event.site)));
  }
  return out;
}

void bind_reports(nb::module_& module, nb::class_<LedgerHandle> ledger) {
  ledger
      .def(
          "holders",
          [](LedgerHandle& self) { return to_list(core::holders(self.books), core::now()); },
          "def holders(self) -> list[Holder]"_sig,
          "Every owner that holds something and every pin, oldest first.")
      .def(
          "snapshot", [](LedgerHandle& self) { return hook("snapshot")(self.self); },
          "def snapshot(self) -> dict[str, Any]"_sig,
          "The books as versioned JSON data, for `kvpool report`.");
  module
      .def(
          "holders_of",
          [](PoolHandle& self) {
            return to_list(core::holders(self.ledger.books, self.pool), core::now());
          },
          "def holders_of(pool: Pool, /) -> list[Holder]"_sig)
      .def("state", state, "def state(ledger: Ledger, whole: bool, /) -> dict[str, Any]"_sig)
      .def("keepers", keepers,
           "def keepers(pool: UnitPool, unit: int, /) -> list[tuple[str | int, bool, int]]"_sig);
}

}  // namespace kvpool::bindings
