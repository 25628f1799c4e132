#pragma once

#include <string>
#include <vector>

#include "core/pools/lease.h"

namespace kvpool::core {

class Ledger;
class Watcher;

// What a pool knows of its ledger.
struct PoolContext {
  Ledger& ledger;
  Watcher* const& watcher;
  const uint64_t& leases;  // how many it has issued
  bool reuse_last;
};

// Frees cached units.
class Evictor {
 public:
  virtual ~Evictor() = default;
  virtual void evict(Pool& pool, int64_t count) = 0;
  virtual void evict_all() = 0;
};

// How many of a pool's units are in each state. The rest are held.
struct Stock {
  Pool* const pool;  // whose own it is
  const int64_t capacity;
  int64_t free = capacity, cached = 0, draining = 0;
  int64_t evicted = 0;  // ever
  Evictor* evictor = nullptr;

  int64_t available() const { return free + cached; }
  Usage usage() const {
    return {capacity, capacity - draining - available(), draining, cached, free};
  }
};

// In the order in which a unit counts under them.
enum class Standing : uint8_t { held, draining, cached, free };

// What every pool has. No fast path makes a virtual call.
class Pool {
 public:
  // With `shared`, it has no units of its own and draws on those.
  Pool(const PoolContext& context, std::string name, Kind kind, std::string noun, int64_t capacity,
       Stock* shared = nullptr)
      : ledger(&context.ledger),
        kind(kind),
        stock(shared ? *shared : own_stock_),
        noun(std::move(noun)),
        name(std::move(name)),
        watcher_(context.watcher),
        own_stock_{this, capacity} {}
  Pool(const Pool&) = delete;
  virtual ~Pool() = default;

  // Whether it decides when its units are reused, and so can make them wait for a pin.
  virtual bool drains() const { return true; }
  // A lease's contents were given up, and no pin waits for them.
  virtual void take_back(Contents&, Parting) {}

  bool has_own_stock() const { return stock.pool == this; }

  // For reports. `standings` scans the pool, and is empty if its units have no numbers.
  struct Facts {
    int64_t page_size = 1, unit_bytes = 0, saves = 0, bytes_in = 0, bytes_out = 0;
  };
  virtual Facts facts() const { return {}; }
  virtual std::vector<Standing> standings() const { return {}; }

  // `63 pages of "kv"`
  std::string describe(int64_t amount) const {
    return text(counted(amount, noun), " of ", quoted(name));
  }

  Ledger* const ledger;
  const Kind kind;
  Stock& stock;
  const std::string noun;  // of one unit
  const std::string name;
  uint64_t index = 0;      // in order of creation
  void* handle = nullptr;  // the front end's object for this pool, while there is one

 protected:
  Watcher* const& watcher_;  // the ledger's

 private:
  Stock own_stock_;
};

}  // namespace kvpool::core
