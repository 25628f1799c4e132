#include "core/pools/unit_pool.h"

#include "core/pools/store.h"

namespace kvpool::core {

UnitPool::UnitPool(const PoolContext& context, const PoolShape& shape)
    : Pool(context, shape.name, shape.kind, shape.kind == Kind::kv ? "page" : "slot",
           shape.blocks
               ? 0
               : within(shape.kind == Kind::kv ? "pages" : "slots", shape.capacity, 1, kMaxUnits),
           shape.blocks ? &shape.blocks->stock : nullptr),
      page_size(within("page_size", shape.page_size, 1, kMaxPageSize)),
      window(within("window", shape.window, 0, kMaxCount)),
      unit_bytes(shape.blocks ? 1
                              : within("the bytes of one unit", shape.unit_bytes, 0,
                                       kMaxCount / shape.capacity)),
      chunked(shape.chunked),
      zeroes(shape.zeroes),
      blocks(shape.blocks),
      own_numbers(blocks ? nullptr : new Numbers(stock, context.reuse_last)),
      free(numbers().free),
      sharing(numbers().sharing),
      idle(numbers().idle),
      memory(blocks ? &blocks->planner : shape.memory),
      shift_(std::has_single_bit(uint64_t(page_size)) ? std::countr_zero(uint64_t(page_size))
                                                      : -1) {}

void UnitPool::require_fits(const Store& store) const {
  if (blocks == store.blocks) return;
  if (blocks) {
    bad_argument(quoted(name), " is a pool of ", quoted(blocks->name), ", and can be copied only ",
                 "to the store from their host_store(), got ", quoted(store.name));
  }
  bad_argument(quoted(store.name), " is the host store of ", quoted(store.blocks->name), ", and ",
               quoted(name), " is none of their pools");
}

void UnitPool::drop_shared(const PageList& pages, int64_t from, int64_t to, Parting parting) {
  int64_t own = std::min(pages.shared(), to);
  give(pages.range(own, to), parting);
  give(sharing.drop(pages.range(from, own)), parting);
}

void UnitPool::put_back(PageList& pages, Parting parting) {
  free.put_back(pages.own());
  if (watcher_) watcher_->freed(*this, pages.own(), parting);
  pages.cut(pages.shared());
}

void UnitPool::begin_draining(const Drain& drain) {
  stock.draining += std::ssize(drain.pages.own());
  sharing.begin_draining(drain.pages.range(0, drain.pages.shared()));
}

void UnitPool::end_draining(const Drain& drain) {
  stock.draining -= std::ssize(drain.pages.own());
  give(drain.pages.own(), drain.parting());
  give(sharing.end_draining(drain.pages.range(0, drain.pages.shared())), drain.parting());
}

void UnitPool::share(PageList& pages, int64_t count, Run* onto) {
  if (pages.shared() >= count) return;
  sharing.begin(pages.range(pages.shared(), count), pages.shared(), onto);
  pages.share_to(count);
}

}  // namespace kvpool::core
