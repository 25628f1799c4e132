// Copy plans, and the native half of the copier that runs them.
#include <cstring>

#include "bindings/classes.h"
#include "bindings/pools.h"
#include "runtime/copier.h"

namespace kvpool::bindings {
namespace {

using core::CopyPlan;

struct CopierHandle {
  CopierHandle(nb::handle memory, int64_t count, int64_t host_blocks, bool strict)
      : storages(memory[4]), copier(to_tensors(memory), count, host_blocks, strict) {}

  nb::object storages;
  runtime::Copier copier;
};

nb::list to_list(const runtime::Copier::Damage& damage) {
  nb::list out;
  for (auto [host_block, block, saved_by, loaded_by] : damage)
    out.append(nb::make_tuple(host_block, block, saved_by, loaded_by));
  return out;
}

void unpickle(CopyPlan* self, uint64_t number, nb::bytes data) {
  std::vector<int32_t> words(data.size() / sizeof(int32_t));
  if (data.size() % sizeof(int32_t))
    core::bad_argument("this is no copy plan, or only part of one");
  std::copy_n(data.c_str(), data.size(), reinterpret_cast<char*>(words.data()));
  new (self) CopyPlan(number, std::move(words));
}

nb::tuple reduce(nb::pointer_and_handle<CopyPlan> self) {
  auto words = self.p->words();
  return nb::make_tuple(
      self.h.type(), nb::make_tuple(self.p->number, nb::bytes(words.data(), words.size_bytes())));
}

nb::str show(const CopyPlan& self) {
  int64_t blocks[int(CopyPlan::Op::wait) + 1] = {};
  self.each_step([&](CopyPlan::Step step) { blocks[int(step.op)] += std::ssize(step.blocks); });
  auto [zeroed, copied, saved, saved_aside, loaded, none] = blocks;
  return nb::str("<CopyPlan {}: {} zeroed, {} copied, {} saved, {} loaded>")
      .format(self.number, zeroed, copied, saved + saved_aside, loaded);
}

nb::bytes loaded_by(const CopyPlan& plan) {
  std::vector<core::Unit> blocks;
  plan.each_step([&](CopyPlan::Step step) {
    if (step.op == CopyPlan::Op::load)
      blocks.insert(blocks.end(), step.blocks.begin(), step.blocks.end());
  });
  return nb::bytes(blocks.data(), blocks.size() * sizeof(core::Unit));
}

}  // namespace

void bind_plans(nb::module_& module) {
  nb::class_<CopyPlan>(module, "CopyPlan",
                       "The device work that a Blocks has booked, for each worker's BlockCopier to "
                       "run. It can be pickled, and is false when empty.",
                       nb::is_final(), nb::pooled())
      .def("__init__", unpickle, "number"_a, "steps"_a,
           "For pickle. A plan comes from `blocks.take_plan()`.")
      .def("__reduce__", reduce, "def __reduce__(self) -> tuple[typing.Any, ...]"_sig)
      .def("__bool__", [](const CopyPlan& self) { return !self.empty(); })
      .def("__repr__", show);
  module.def("loaded_by", loaded_by, "The blocks that a plan loads from the host, as int32 bytes.");

  nb::class_<CopierHandle>(module, "Copier")
      .def(nb::init<nb::handle, int64_t, int64_t, bool>())
      .def(
          "run",
          [](CopierHandle& self, const CopyPlan& plan) { return to_list(self.copier.run(plan)); },
          "def run(self, plan: CopyPlan, /) -> list[tuple[int, int, int, int]]"_sig)
      .def(
          "synchronize", [](CopierHandle& self) { return to_list(self.copier.synchronize()); },
          "def synchronize(self) -> list[tuple[int, int, int, int]]"_sig)
      .def("wait_for_reuse", [](CopierHandle& self) { self.copier.wait_for_reuse(); })
      .def_prop_ro("host_address",
                   [](CopierHandle& self) { return uintptr_t(self.copier.host().host()); });
}

}  // namespace kvpool::bindings
