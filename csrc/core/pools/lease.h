#pragma once

#include <memory>

#include "core/pools/known_ids.h"
#include "core/pools/origin.h"
#include "core/pools/owner.h"
#include "core/pools/page_list.h"

namespace kvpool::core {

class Pool;
struct Hold;

// What became of a lease. A spoiled one still has its units, and can only be released.
enum class Fate : uint8_t { live, spoiled, released, retired, moved, saved, restored, cached };

// How far a sequence or a state has got.
struct Progress {
  int64_t tokens = 0;     // that have room, or that a state has consumed
  int64_t committed = 0;  // the first of those, which are valid
  Origin origin = {};
  bool is_capture = false;  // a state that no pass writes
  StepNumber grown_in = 0;  // of a Blocks' pool: when it last got room for a pass
};

// What a lease has in a pool that does not hand out numbered units. Only that pool knows more.
struct Contents {
  virtual ~Contents() = default;
  int64_t amount = 0;
};

// A lease, and the pages, slot or contents behind it. Only its ledger changes it.
class alignas(64) Lease {
 public:
  Fate fate() const { return fate_; }
  bool live() const { return fate_ == Fate::live; }
  bool spent() const { return fate_ != Fate::live && fate_ != Fate::spoiled; }
  Site met_fate() const { return met_fate_; }
  const std::string& spoiled_by() const { return *spoiled_by_; }

  const Progress& progress() const { return progress_; }
  int64_t tokens() const { return progress_.tokens; }
  int64_t committed() const { return progress_.committed; }
  const PageList& pages() const { return pages_; }
  Unit slot() const { return pages_[0]; }
  Contents* contents() const { return contents_.get(); }
  const Hold* holds() const { return holds_; }  // the newest
  // In the pool's units; for a spent lease, what it had.
  int64_t amount() const { return spent() ? had_ : contents_ ? contents_->amount : pages_.count(); }

  // What a decode step touches fills two cache lines, and growing or listing it only the first.
  uint32_t home = 0;  // the page tables' own note
  // This, `pool`, `kind`, `owner`, `since` and `acquired` are fixed as it is issued.
  uint64_t serial = 0;  // its place among all of the ledger's leases

 private:
  friend class Ledger;

  PageList pages_;
  Progress progress_;
  Hold* holds_ = nullptr;
  uint64_t batch_ = 0;  // the last that named it, to find repeats
  Fate fate_ = Fate::live;

 public:
  Kind kind = Kind::kv;
  uint32_t refs = 0;
  Pool* pool = nullptr;
  Lease *next = nullptr, *prev = nullptr;
  Ref<Owner> owner;
  int64_t since = 0;
  Site acquired{};
  KnownIds ids;            // the prefix cache's own note
  void* handle = nullptr;  // the front end's object for this record, while there is one

 private:
  std::unique_ptr<Contents> contents_;
  std::unique_ptr<std::string> spoiled_by_;
  Site met_fate_{};
  int64_t had_ = 0;
  StepNumber promised_in_ = 0;  // the step whose pass an insert said was yet to write it
};

void dispose(Lease* lease);

// Who gave some units up, how and where. `lease` is null for the prefix cache.
struct Parting {
  const Lease* lease = nullptr;
  Fate fate = Fate::live;
  Site site = Site::unknown;
};

}  // namespace kvpool::core
