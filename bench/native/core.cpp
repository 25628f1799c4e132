// Times the C++ core with no Python in the loop.
#include <nanobind/nanobind.h>

#include "backends/cpu_queue.h"
#include "backends/page_tables.h"
#include "core/ledger/ledger.h"

namespace {

using namespace kvpool::core;
constexpr Site kSite{2};

class Core {
 public:
  Core(int64_t pages, int64_t page_size)
      : pool_(ledger_.add_pool({"kv", Kind::kv, pages, page_size})),
        owner_(ledger_.open({"bench"}, kSite)) {}

  size_t take(int64_t tokens) {
    taken_.push_back(ledger_.alloc(*owner_, {&pool_, tokens}, kSite));
    return taken_.size() - 1;
  }
  void give(size_t which) { ledger_.release(*taken_.at(which), kSite); }

  int64_t alloc_release(int64_t tokens, int64_t count) {
    int64_t began = now();
    while (count--) ledger_.release(*ledger_.alloc(*owner_, {&pool_, tokens}, kSite), kSite);
    return now() - began;
  }

  int64_t decode(int32_t batch, int64_t context, int64_t count) {
    constexpr int64_t kSteps = 512;
    if (!batch_) batch_ = std::make_unique<Batch>(*this, batch, context + pool_.page_size + kSteps);
    Batch& b = *batch_;
    int64_t took = 0;
    while (count--) {
      if (b.steps++ % kSteps == 0) b.start(context);
      int64_t began = now();
      ledger_.extend(b.seqs, {1}, kSite);
      b.fill();
      Ref<Pin> pin = ledger_.pin(b.owners, "decode", 60, kSite);
      ledger_.commit(b.seqs, {1}, kSite);
      ledger_.release(*pin, kSite);
      ledger_.check(b.owners, 1, kSite);
      took += now() - began;
    }
    return took;
  }

 private:
  struct Batch {
    Batch(Core& core, int32_t rows, int64_t longest)
        : core(core),
          homes((rows + 1) * core.pool_.pages_for(longest)),
          block_table(homes.size()),
          lengths(rows),
          offsets(rows + 1),
          locations(rows),
          tables(core.pool_, {rows, longest, rows, TableFormat::block_table}, &queue,
                 {homes.data(), locations.data(), lengths.data(), offsets.data(),
                  block_table.data(), nullptr, nullptr, nullptr, nullptr},
                 {}) {
      for (int32_t i = 0; i < rows; ++i)
        owners.push_back(core.ledger_.open({std::to_string(i)}, kSite).get());
    }

    void start(int64_t context) {
      for (Lease* seq : seqs) core.ledger_.release(*seq, kSite);
      seqs.clear();
      for (Owner* owner : owners) {
        int64_t tokens = context + std::ssize(seqs) % core.pool_.page_size;
        seqs.push_back(core.ledger_.alloc(*owner, {&core.pool_, tokens}, kSite));
      }
      fill();
      for (Lease* seq : seqs) core.ledger_.commit({&seq, 1}, {seq->tokens()}, kSite);
    }
    void fill() { tables.fill({seqs, {1}, nullptr, false, std::ssize(seqs)}, nullptr, kSite); }

    Core& core;
    kvpool::backends::CpuQueue queue{[] { return 1; }};
    std::vector<int32_t> homes, block_table, lengths, offsets;
    std::vector<int64_t> locations;
    kvpool::backends::PageTables tables;
    std::vector<Owner*> owners;
    std::vector<Lease*> seqs;
    int64_t steps = 0;
  };

  Ledger ledger_;
  UnitPool& pool_;
  Ref<Owner> owner_;
  std::vector<Lease*> taken_;
  std::unique_ptr<Batch> batch_;
};

}  // namespace

void bind_core(nanobind::module_& module) {
  nanobind::class_<Core>(module, "Core")
      .def(nanobind::init<int64_t, int64_t>())
      .def("take", &Core::take)
      .def("give", &Core::give)
      .def("alloc_release", &Core::alloc_release)
      .def("decode", &Core::decode);
}
