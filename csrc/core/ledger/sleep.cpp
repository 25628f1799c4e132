// While the device memory is somebody else's, the books hold none of it.
#include "core/ledger/holders.h"
#include "core/ledger/ledger.h"

namespace kvpool::core {
namespace {

bool is_on_device(const Pool& pool) { return pool.kind == Kind::kv || pool.kind == Kind::state; }

}  // namespace

void Ledger::sleep(bool keep_host_cache, Site site) {
  for (auto& pool : pools_) {
    if (!is_on_device(*pool) || pool->stock.available() == pool->stock.capacity) continue;
    std::vector<Holder> awake = holders(*this);
    for (Holder& holder : awake) {
      std::erase_if(holder.holdings,
                    [](Holding held) { return !is_on_device(*held.pool) || !held.amount; });
    }
    std::erase_if(awake, [](const Holder& holder) { return holder.holdings.empty(); });
    throw still_held(*this, awake, site);
  }
  // It usually means new weights, so what is in a backup must not be cached either.
  if (!keep_host_cache) begin_epoch();
  std::vector<Evictor*> tiers;
  for (auto& pool : pools_) {
    if (is_on_device(*pool) && !keep_host_cache) static_cast<UnitPool&>(*pool).epochs = {epoch_};
    Evictor* tier = is_on_device(*pool) || !keep_host_cache ? pool->stock.evictor : nullptr;
    if (tier && !std::ranges::count(tiers, tier)) tiers.push_back(tier);
  }
  for (Evictor* tier : tiers) tier->evict_all();
  record(asleep_ = true);
}

void Ledger::wake() {
  if (asleep_) require_plans_taken();
  wakes_ += std::exchange(asleep_, false);
}

void used_asleep() {
  throw std::runtime_error(
      "the ledger is asleep, and its device memory is somebody else's: wake() it first");
}

}  // namespace kvpool::core
