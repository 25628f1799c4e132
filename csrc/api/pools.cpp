// Making pools, Blocks and host stores, and reading how full they are.
#include "api/state.h"

namespace kvpool {
using namespace detail;

namespace {

Pool add_pool(LedgerState& ledger, const core::PoolShape& shape) {
  Pool pool = blank<Pool>(ledger.shared_from_this());
  ledger.locked([&] { Access::state(pool)->record = &ledger.books.add_pool(shape); });
  return pool;
}

int64_t available_in(const auto& self) {
  return self.ledger->locked([&] { return self.record->stock.available(); });
}

Usage usage_of(const auto& self) {
  core::Usage usage = self.ledger->locked([&] { return self.record->stock.usage(); });
  return {usage.capacity, usage.held, usage.draining, usage.cached, usage.free};
}

}  // namespace

std::string Pool::name() const { return state_of(*this, "pool").record->name; }
int64_t Pool::available() const { return available_in(state_of(*this, "pool")); }
Usage Pool::usage() const { return usage_of(state_of(*this, "pool")); }

std::string Blocks::name() const { return state_of(*this, "blocks").record->name; }
int64_t Blocks::available() const { return available_in(state_of(*this, "blocks")); }
Usage Blocks::usage() const { return usage_of(state_of(*this, "blocks")); }

std::string HostStore::name() const { return state_of(*this, "store").record->name; }
int64_t HostStore::available() const { return available_in(state_of(*this, "store")); }
Usage HostStore::usage() const { return usage_of(state_of(*this, "store")); }

Pool Ledger::kv_pool(std::string name, int64_t pages, int64_t page_size, int64_t window) const {
  return add_pool(state_of(*this, "ledger"),
                  {std::move(name), core::Kind::kv, pages, page_size, window});
}

Pool Ledger::slot_pool(std::string name, int64_t slots) const {
  return add_pool(state_of(*this, "ledger"), {std::move(name), core::Kind::slot, slots});
}

Blocks::Blocks(const Ledger& ledger, int64_t count, std::string name) {
  LedgerState& owner = state_of(ledger, "ledger");
  state_ = std::make_shared<BlocksState>(owner.shared_from_this());
  owner.locked([&] { state_->record = &owner.books.add<core::Blocks>(std::move(name), count); });
}

Pool Blocks::kv_pool(std::string name, int64_t page_size, Attention attention) const {
  BlocksState& self = state_of(*this, "blocks");
  auto [window, chunk] = attention;
  if (window && chunk) core::bad_argument("give window or chunk, not both");
  core::require_count("chunk", chunk);
  return add_pool(*self.ledger, {.name = std::move(name),
                                 .page_size = page_size,
                                 .window = chunk ? chunk : window,
                                 .blocks = self.record,
                                 .chunked = chunk != 0});
}

Pool Blocks::state_pool(std::string name, bool zero) const {
  BlocksState& self = state_of(*this, "blocks");
  return add_pool(
      *self.ledger,
      {.name = std::move(name), .kind = core::Kind::state, .blocks = self.record, .zeroes = zero});
}

HostStore Blocks::host_store(int64_t count, std::string name) const {
  BlocksState& self = state_of(*this, "blocks");
  HostStore store = blank<HostStore>(self.ledger);
  self.ledger->locked([&] {
    Access::state(store)->record =
        &self.ledger->books.add_host_store(*self.record, std::move(name), count);
  });
  return store;
}

}  // namespace kvpool
