#include "core/unit_pool.h"

namespace kvpool::core {
namespace {

int64_t within(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    bad_argument(name, " must be from ", least, " to ", most, ", got ", value);
  }
  return value;
}

}  // namespace

UnitPool::UnitPool(Ledger& ledger, const PoolShape& shape, bool reuse_last)
    : Pool(ledger, shape.name, shape.kind, shape.kind == Kind::kv ? "page" : "slot"),
      capacity(within(kind == Kind::kv ? "pages" : "slots", shape.capacity, 1, kMaxUnits)),
      page_size(within("page_size", shape.page_size, 1, kMaxPageSize)),
      window(within("window", shape.window, 0, kMaxCount)),
      unit_bytes(within("the bytes of one unit", shape.unit_bytes, 0, kMaxCount / capacity)),
      memory(shape.memory),
      free_(capacity, reuse_last),
      shift_(std::has_single_bit(uint64_t(page_size)) ? std::countr_zero(uint64_t(page_size))
                                                      : -1) {}

}  // namespace kvpool::core
