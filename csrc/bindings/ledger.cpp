#include <cmath>

#include "backends/cpu_queue.h"
#include "backends/stream_queue.h"
#include "bindings/classes.h"
#include "bindings/convert.h"
#include "bindings/errors.h"
#include "bindings/reports.h"

namespace kvpool::bindings {
namespace {

template <class Result, class... Arguments>
Result call(nb::handle function, Arguments... arguments) {
  nb::error_scope in_flight;  // strict mode has work to queue in destructors too
  return nb::cast<Result>(function(arguments...));
}

}  // namespace

LedgerHandle::LedgerHandle(nb::handle self, std::optional<int64_t> strict_budget,
                           nb::object on_violation)
    : books(/*reuse_last=*/strict_budget.has_value()),
      strict(strict_budget),
      self(self),
      on_violation(std::move(on_violation)) {
  books.handle = this;
  if (strict) books.watcher = (watcher = std::make_unique<memcheck::Strict>(*strict_budget)).get();
}

std::shared_ptr<backends::Queue> LedgerHandle::queue(int device) {
  if (auto found = queues.find(device); found != queues.end()) return found->second;
  // `ask` is a function of torch's C core. It runs no Python code, so the books may call it.
  nb::object backend = python("kvpool._devices", "backend")(device);
  nb::object driver = backend[0];
  nb::handle ask = nb::object(backend[1]).release();
  std::shared_ptr<backends::Queue> made;
  if (driver.is_none()) {
    made = std::make_shared<backends::CpuQueue>([ask] { return call<int>(ask); });
  } else {
    made = std::make_shared<backends::StreamQueue>(
        *static_cast<std::shared_ptr<backends::Driver>*>(nb::cast<nb::capsule>(driver).data()),
        [ask, device] { return call<backends::Stream>(ask, device); });
  }
  return queues.try_emplace(device, std::move(made)).first->second;
}

namespace {

struct Fence {
  std::vector<backends::Mark> marks;
};

void init(nb::pointer_and_handle<LedgerHandle> self, nb::handle strict, nb::object on_violation,
          nb::handle strict_budget) {
  if (on_violation.is_none()) {
    on_violation.reset();
  } else if (!PyCallable_Check(on_violation.ptr())) {
    wrong_type("on_violation", "a callable or None", on_violation);
  }
  std::optional<int64_t> budget;
  if (nb::object bytes = python("kvpool._settings", "strict_budget")(strict, strict_budget);
      !bytes.is_none()) {
    budget = to_int(bytes, "strict_budget");
    python("kvpool._journal", "list_at_exit")(self.h);
  }
  require_blank(self.h);
  new (self.p) LedgerHandle(self.h, budget, std::move(on_violation));
}

nb::object open(LedgerHandle& self, nb::object id) {
  core::Site site = caller(self);
  core::Name name = to_name(id);
  return make<OwnerHandle>(token_types.owner, [&](OwnerHandle* at, nb::handle object) {
    new (at) OwnerHandle(self, object, self.books.open(std::move(name), site), std::move(id));
  });
}

core::Want to_want(nb::handle want) {
  constexpr const char* expected = "(kv_pool, tokens), a StatePool or a SlotPool";
  UnitPoolHandle* pool = nullptr;
  bool is_pair =
      (nb::isinstance<nb::tuple>(want) || nb::isinstance<nb::list>(want)) && nb::len(want) == 2;
  nb::object first = is_pair ? want[0] : nb::borrow(want);
  if (!nb::try_cast(first, pool) || !pool || is_pair != (pool->pool->kind == core::Kind::kv)) {
    wrong_type("each want", expected, want);
  }
  return {&pool->units(), is_pair ? to_int(nb::object(want[1]), "tokens") : 0};
}

nb::object alloc(LedgerHandle& self, nb::handle owner_object, nb::args arguments) {
  core::Site site = caller(self);
  OwnerHandle& owner = to_owner(owner_object);
  std::vector<core::Want> wants;
  wants.reserve(arguments.size());
  for (nb::handle want : arguments) {
    wants.push_back(to_want(want));
    if (!wants.back().pool->handle) core::bad_argument("a want changed while it was being read");
    owner.keep_pool(*wants.back().pool);
  }
  begin_acquiring(self, wants.empty() ? nullptr : wants[0].pool);
  std::vector<Ref<core::Lease>> leases;
  return self.books.alloc(*owner.record, wants, leases, site) ? wrap(leases) : exhausted(self);
}

std::span<core::Lease* const> to_grow(LedgerHandle& self, const Items& seqs) {
  bool has_first = !(*seqs).empty() && is_lease((*seqs)[0]);
  begin_acquiring(self, has_first ? lease_in((*seqs)[0]).pool : nullptr);
  return to_sequences(self, seqs);
}

nb::object extend(LedgerHandle& self, nb::handle seqs, nb::handle n) {
  core::Site site = caller(self);
  CountsArgument counts(n, "n");
  Items items(seqs, "seqs", "a list of KVLeases");
  auto leases = to_grow(self, items);
  return self.books.extend(leases, counts.of(leases.size()), site) ? nb::none() : exhausted(self);
}

nb::object skip_to_window(LedgerHandle& self, nb::handle seqs, int64_t tokens) {
  core::Site site = caller(self);
  Items items(seqs, "seqs", "a list of KVLeases");
  return self.books.skip_to_window(to_grow(self, items), tokens, site) ? nb::none()
                                                                       : exhausted(self);
}

void commit(LedgerHandle& self, nb::handle leases, nb::handle n) {
  core::Site site = caller(self);
  CountsArgument counts(n, "n");
  Items items(leases, "leases", "a list of KVLeases and StateLeases");
  self.leases.resize((*items).size());
  core::Lease** out = self.leases.data();
  for (PyObject* item : *items) {
    if (!is_lease(item, core::Kind::kv) && !is_lease(item, core::Kind::state)) {
      wrong_type("each of leases", "a KVLease or a StateLease", item);
    }
    *out++ = &lease_in(item);
  }
  self.books.commit(self.leases, counts.of(self.leases.size()), site);
}

nb::object pin(LedgerHandle& self, nb::handle pinned, nb::handle label_object,
               nb::handle timeout_object) {
  core::Site site = caller(self);
  std::string label = to_text(label_object, "label");
  double timeout = INFINITY;
  if (!timeout_object.is_none() && !nb::try_cast(timeout_object, timeout)) {
    wrong_type("timeout", "a number of seconds, or None", timeout_object);
  }
  Items items(pinned, "items", "a list of owners and leases");
  nb::object made =
      make<PinHandle>(token_types.pin, [&](auto* at, auto) { new (at) PinHandle(self); });
  self.items.resize((*items).size());
  core::Pinnable* out = self.items.data();
  for (PyObject* item : *items) {
    if (is_owner(item)) {
      *out++ = {to_owner(item).record.get(), nullptr};
    } else if (is_lease(item)) {
      *out++ = {lease_in(item).owner.get(), &lease_in(item)};
    } else {
      wrong_type("each of items", "an Owner or a lease", item);
    }
  }
  nb::inst_ptr<PinHandle>(made)->record =
      self.books.pin(self.items, std::move(label), timeout, site);
  return made;
}

void report_dropped_writes(LedgerHandle& self) {
  for (auto& [device, queue] : self.queues) {
    if (!queue->take_dropped()) continue;
    core::bad_argument("an earlier write or move on cuda:", device,
                       " had locations outside its pool; those tokens were not written");
  }
}

void check(LedgerHandle& self, nb::handle live, nb::handle grace_object) {
  core::Site site = caller(self);
  int64_t grace = to_int(grace_object, "grace");
  core::Findings findings;
  if (live.is_none()) {
    findings = self.books.check({}, grace, site);
  } else {
    Items items(live, "live", "a list of owners");
    self.owners.resize((*items).size());
    core::Owner** out = self.owners.data();
    for (PyObject* item : *items) *out++ = to_owner(item, "each of live").record.get();
    findings = self.books.check(self.owners, grace, site);
  }
  for (const Ref<core::Pin>& pin : findings.stalled) {
    python("kvpool._errors", "warn_stalled")(to_python(core::holder(*pin), core::now()),
                                             pin->timeout);
  }
  for (const core::Violation& violation : findings.violations) deliver(violation);
  report_dropped_writes(self);
  if (!self.watcher) return;
  if (auto damage = self.watcher->check(site)) deliver(*damage);
}

void audit(LedgerHandle& self) {
  core::Site site = caller(self);
  self.books.audit();
  if (!self.watcher) return;
  if (auto damage = self.watcher->audit(site)) deliver(*damage);
}

Fence fence(LedgerHandle& self) {
  Fence fence;
  for (auto& [device, queue] : self.queues) {
    if (backends::Mark mark = queue->mark()) fence.marks.push_back(mark);
  }
  return fence;
}

void bind_fence(nb::module_& module) {
  exported(nb::class_<Fence>(module, "Fence", "A point in kvpool's device work."))
      .def(
          "wait",
          [](const Fence& self, nb::handle stream) {
            if (self.marks.empty()) return;
            auto handle =
                nb::cast<backends::Stream>(python("kvpool._devices", "stream_handle")(stream));
            for (const backends::Mark& mark : self.marks) mark->hold_back(handle);
          },
          "stream"_a = nb::none(),
          "Makes later work on a torch stream (by default the current one) wait for this point.")
      .def(
          "synchronize",
          [](const Fence& self) {
            nb::gil_scoped_release unlocked;
            for (const backends::Mark& mark : self.marks) mark->synchronize();
          },
          "Blocks until the device has passed this point.");
}

}  // namespace

void bind_ledger(nb::module_& module) {
  bind_fence(module);
  auto cls =
      uncopied(nb::class_<LedgerHandle>(module, "Ledger",
                                        "The books of who holds what, in every pool.",
                                        collected<LedgerHandle>(), nb::is_weak_referenceable()))
          .def("__init__", init, nb::kw_only(), "strict"_a = nb::none(),
               "on_violation"_a = nb::none(), "strict_budget"_a = nb::none())
          .def_ro("strict", &LedgerHandle::strict, "Whether strict mode is on.")
          .def_ro("violations", &LedgerHandle::violations,
                  "How many ownership errors were raised or handed to `on_violation`.")
          .def("owner", open, "id"_any, "A new Owner. No open owner may have the same id.")
          .def("alloc", alloc, "owner"_any, "wants"_a,
               "One lease for each `(kv_pool, tokens)`, state pool or slot pool: all of them or "
               "none.")
          .def("extend", extend, "seqs"_any, "n"_any,
               "Grows each sequence by `n` tokens: all or none.")
          .def("commit", commit, "leases"_any, "n"_any,
               "Marks `n` more tokens of each lease as valid. Released and retired ones are "
               "skipped.")
          .def("pin", pin, "items"_any, "label"_any, nb::kw_only(), "timeout"_any = 60.0,
               "Delays reuse of what these owners or leases hold now, until the Pin is released.")
          .def("check", check, "live"_a = nb::none(), nb::kw_only(), "grace"_any = 1,
               "The step check: raises for orphans and zombies, and warns of stalled pins.")
          .def("audit", audit,
               "Recounts every unit. In strict mode, also verifies all of the memory.")
          .def(
              "digest", [](LedgerHandle& self) { return self.books.digest() >> 1; },
              "A 63-bit hash that is equal on ranks that made the same calls.")
          .def("_skip_to_window", skip_to_window)
          .def("_site", [](LedgerHandle& self) { return uint64_t(caller(self)); })
          .def("_violate", violate, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
          .def("fence", fence, "A Fence behind kvpool's device work so far.");
  bind_reports(cls);
}

}  // namespace kvpool::bindings
