// Real ledgers, pools and tables on either back end.
#pragma once

#include <doctest/doctest.h>

#include "backends/page_tables.h"
#include "backends/pool_memory.h"
#include "backends/stream_queue.h"
#include "core/ledger/ledger.h"
#include "core/pools/store.h"
#include "emulator.h"

namespace kvpool::tests {

using Bytes = std::vector<std::byte>;
using Lease = core::Ref<core::Lease>;
using Owner = core::Ref<core::Owner>;
inline constexpr core::Site kHere = core::Site::unknown;

Bytes noise(size_t size);

enum class Backend { cpu, gpu };
// Runs the test case once on each.
Backend each_backend();

struct Device {
  explicit Device(Backend backend, int64_t staging_bytes = 4096);
  void finish() const {
    if (gpu) gpu->finish();
  }

  Stream stream = 0;
  std::shared_ptr<Emulator> gpu;
  std::shared_ptr<backends::Queue> queue;
};

struct Shape {
  int64_t pages = 12, page_size = 4, heads = 2;
  std::vector<int64_t> head_bytes = {16, 16};  // one for each plane
  bool hnd = false;
  int64_t skew = 0;  // bytes before each plane and between its pages
  core::Kind kind = core::Kind::kv;
};

// Starts full of noise. Each plane is an allocation of its own, so that ASan sees an overrun.
struct Pool {
  Pool(core::Ledger& ledger, Device& device, Shape shape = {});

  // Where one head of one token starts in `data[plane]`.
  int64_t offset(size_t plane, int64_t location, int64_t head) const;
  // The units' bytes, plane after plane within each.
  Bytes read(core::Units units) const;
  void scribble();
  Lease alloc(core::Owner& owner, int64_t tokens = 0, bool zero = true) const {
    return books->ledger->alloc(owner, {books, tokens, zero}, kHere);
  }

  Shape shape;
  std::vector<Bytes> data;
  std::unique_ptr<backends::PoolMemory> memory;
  core::UnitPool* books;
};

struct Store {
  Store(core::Ledger& ledger, const Device& device, int64_t bytes, int64_t chunk_bytes = 4096);

  Lease save(core::Owner& owner) { return books.ledger->save(books, owner, kHere); }
  // What a backup's first part has in the store.
  Bytes read(const core::Lease& backup) const;

  backends::HostMemory memory;
  core::Store& books;
};

struct Tables {
  Tables(Pool& pool, core::TableLimits limits);

  int64_t width;
  std::vector<int32_t> homes, lengths, query_offsets, block_table, rows, indptr, indices,
      last_page_len, indptr_host, last_page_len_host, query_offsets_host;
  std::vector<int64_t> locations;
  backends::PageTables tables;
};

Owner open(core::Ledger& ledger);
std::vector<Lease> restore(const Lease& backup);

}  // namespace kvpool::tests
