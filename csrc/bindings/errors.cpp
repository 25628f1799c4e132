#include "bindings/errors.h"

#include "bindings/classes.h"
#include "bindings/convert.h"
#include "bindings/reports.h"

namespace kvpool::bindings {
namespace {

constexpr size_t kLongestHistory = 64;

class PythonNarrator final : public core::Narrator {
  std::string site(core::Site site) const override {
    return to_text(resolve(site).attr("_with_callers")(), "site");
  }
  std::string reason(const core::Owner& retired) const override {
    OwnerHandle* owner = handle_of(retired);
    if (!owner || !owner->reason) return "...";
    nb::object reason = owner->reason;
    std::string text = to_text(hook("describe_reason")(reason), "reason");
    return nb::isinstance<nb::str>(reason) ? core::quoted(text) : core::printable(text);
  }
};

nb::object to_error(core::Violation violation) {
  LedgerHandle& ledger = handle_of(*violation.ledger);
  nb::list sites;
  for (core::Moment& moment : violation.story) {
    if (moment.site == kHere) moment.site = caller_carefully(ledger.strict.get());
    sites.append(resolve(moment.site, moment.role));
  }
  nb::object error = hook("ERRORS")[int(violation.fault)](
      from_text(violation.message(PythonNarrator())),
      violation.owner ? from_name(violation.owner->name) : nb::none(), nb::tuple(sites));
  if (violation.fault == core::Fault::orphan) {
    error.attr("_orphans") = make<OrphansHandle>(nb::type<OrphansHandle>(), [&](auto* at, auto) {
      (new (at) OrphansHandle(ledger))->orphans = std::move(violation.orphans);
    });
  }
  return error;
}

nb::object record(const core::Violation& violation) {
  LedgerHandle& ledger = handle_of(*violation.ledger);
  std::vector<strict::Entry> history;
  if (ledger.strict && violation.owner) history = ledger.strict->ring.events(violation.owner.get());
  if (history.size() > kLongestHistory)
    history.erase(history.begin(), history.end() - kLongestHistory);
  nb::object error = to_error(violation);
  ++ledger.violations;
  hook("record")(ledger.self, error, to_python(history, core::now()));
  return error;
}

void set_error(nb::handle error) { PyErr_SetObject(error.type().ptr(), error.ptr()); }

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const core::Violation& violation) {
    try {
      set_error(record(violation));
    } catch (nb::python_error& interruption) {
      interruption.restore();
    }
  } catch (const std::invalid_argument& error) {
    // Not nanobind's own translation, which needs strict UTF-8: an owner's id need not be.
    std::string_view what = error.what();
    nb::object text = nb::steal(PyUnicode_DecodeUTF8(what.data(), what.size(), "backslashreplace"));
    if (text) PyErr_SetObject(PyExc_ValueError, text.ptr());
  }
}

void reclaim(OrphansHandle& self, bool pins, nb::object reason) {
  core::Site site = caller(self.ledger);
  for (const Ref<core::Owner>& owner : self.ledger.books.reclaim(self.orphans, pins, site)) {
    if (OwnerHandle* handle = handle_of(*owner)) handle->reason = reason;
  }
}

}  // namespace

void deliver(const core::Violation& violation, const std::function<void()>& if_interrupted) {
  LedgerHandle& ledger = handle_of(*violation.ledger);
  nb::object error;
  try {
    error = record(violation);
  } catch (...) {
    if (if_interrupted) if_interrupted();
    throw;
  }
  if (nb::object callback = ledger.on_violation; callback && violation.survivable()) {
    callback(error);
    return;
  }
  set_error(error);
  throw nb::python_error();
}

void log_violation(const core::Violation& violation) {
  nb::object error = record(violation), callback = handle_of(*violation.ledger).on_violation;
  (callback ? callback : hook("log_orphan"))(error);
}

void log_drop(LedgerHandle& ledger,
              const std::function<std::optional<core::Violation>(core::Site)>& drop) noexcept {
  if (finalizing()) return;  // the process is giving everything back
  nb::error_scope in_flight;
  try {
    auto orphan = drop(caller_carefully(ledger.strict.get()));
    if (orphan) hook("log_orphan")(to_error(*orphan));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("logging a kvpool orphan");
  } catch (const std::bad_alloc&) {
    // There is no memory to log with; `check` still reports it.
  }
}

nb::object exhausted(const LedgerHandle& ledger) {
  auto [pool, wanted, available, draining, never_fits] = ledger.books.admission.shortage();
  static nb::handle exhausted_type = hook("PoolExhaustedError").release();
  set_error(exhausted_type(nb::handle(static_cast<PyObject*>(pool->handle)), wanted, available,
                           draining, never_fits));
  return {};
}

void bind_errors(nb::module_& module) {
  nb::register_exception_translator(translate);
  nb::class_<OrphansHandle>(module, "Orphans", collected<OrphansHandle, false>())
      .def("reclaim", reclaim);
}

}  // namespace kvpool::bindings
