// What kvpool's own subpackages may do beyond the public calls. `kvpool._internal` is their way in.
#include "bindings/classes.h"
#include "bindings/convert.h"
#include "bindings/errors.h"

namespace kvpool::bindings {
namespace {

using KVLease = LeaseOf<core::Kind::kv>;

void violate(LedgerHandle& ledger, nb::handle error, nb::handle headline, nb::handle owner,
             nb::handle story) {
  auto fault = core::Fault(nb::cast<int>(hook("ERRORS").attr("index")(error)));
  std::vector<core::Moment> moments;
  for (nb::handle moment : story) {
    moments.push_back({to_text(nb::object(moment[0]), "role"),
                       core::Site{nb::cast<uint64_t>(moment[1])},
                       nb::len(moment) > 2 ? to_text(nb::object(moment[2]), "note") : ""});
  }
  deliver({ledger.books, fault, to_text(headline, "headline"),
           owner.is_none() ? nullptr : to_owner(owner).record.get(), std::move(moments)});
}

nb::object skip_to_window(LedgerHandle& ledger, nb::handle seqs, int64_t tokens) {
  core::Site site = caller(ledger);
  Items items(seqs, "seqs", "a list of KVLeases");
  return acquiring(ledger, first_kv_pool(items), [&] {
    return none_if(ledger.books.skip_to_window(to_sequences(ledger, items), tokens, site));
  });
}

}  // namespace

void bind_internal(nb::module_& module) {
  module
      .def(
          "here", [](LedgerHandle& ledger) { return uint64_t(caller(ledger)); },
          "The caller's line, for the story of a later `violate`.")
      .def(
          "backdate",
          [](LedgerHandle& ledger, uint64_t site) { ledger.backdated = core::Site{site}; },
          "kvpool's own calls count as made at a line from `here`, until this is given 0.")
      .def(
          "violate", violate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
          "def violate(ledger: Ledger, kind: type[OwnershipError], headline: str, "
          "owner: Owner | None, story: Sequence[tuple[str, int] | tuple[str, int, str]], /) -> None"_sig,
          "Raises, counts and records an error as the books would. `story` has roles, sites and "
          "notes.")
      .def(
          "journal", [](LedgerHandle& ledger) { return ledger.journal; },
          "def journal(ledger: Ledger, /) -> Journal"_sig)
      .def(
          "on_acquire",
          [](LedgerHandle& ledger, nb::object hook) {
            ledger.on_acquire = hook.is_none() ? nb::object() : hook;
          },
          nb::arg(), nb::arg().none(),
          "def on_acquire(ledger: Ledger, hook: Callable[[Pool], object] | None, /) -> None"_sig,
          "Calls `hook` before each call that could run short.")
      .def(
          "ledger_of", [](PoolHandle& pool) { return pool.keep; },
          "def ledger_of(pool: Pool, /) -> Ledger"_sig)
      .def("unit_of", [](PoolHandle& pool) { return from_text(pool.pool->noun); })
      .def(
          "first_needed",
          [](UnitPoolHandle& pool, int64_t tokens) { return pool.units().window_start(tokens); },
          "The first page that a sequence needs once it has this many tokens.")
      .def("require_live",
           [](LeaseHandle& lease) { core::require_live(*lease.record, "read", kHere); })
      .def("is_pinned", [](LeaseHandle& lease) { return lease.record->holds() != nullptr; })
      .def(
          "cuts", [](KVLease& seq) { return seq.record->pages().cuts(); },
          "How often truncation has taken pages off its end.")
      .def(
          "spoil",
          [](LeaseHandle& lease, nb::str reason) {
            core::Site site = caller(lease.ledger());
            lease.ledger().books.spoil(*lease.record, to_text(reason, "reason"), site);
          },
          "From now on it refuses every use but release.")
      .def(
          "require_sendable",
          [](LeaseOf<core::Kind::state>& state) {
            state.ledger().books.send(*state.record, caller(state.ledger()));
          },
          "Refuses a state that is ahead. Strict mode also verifies its bytes.")
      .def(
          "skip_to_window", skip_to_window,
          "def skip_to_window(ledger: Ledger, seqs: Sequence[KVLease], tokens: int, /) -> None"_sig,
          "Gives each room for the last window of `tokens` alone. Earlier ones count as "
          "committed.");
}

}  // namespace kvpool::bindings
