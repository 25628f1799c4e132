// Owners, what they hold, and the work in flight on it.
#pragma once

#include <kvpool/site.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace kvpool {

// One scope, usually a request. Dropping its last handle, and the last of its leases', while it
// holds something makes an orphan: no destructor releases memory.
class Owner {
 public:
  std::string id() const;
  bool ended() const;
  std::string reason() const;  // what the first `retire` was given

  // Releases all that it holds and ends it. Only the first call returns true.
  bool retire(std::string reason, Site site = Site::current()) const;
  // Ends an owner that holds nothing. If it holds something, it is an orphan.
  void close(Site site = Site::current()) const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::OwnerState> state_;
};

// An owner's hold on a sequence's pages, a state, a slot or a backup, spent once.
class Lease {
 public:
  Owner owner() const;
  bool released() const;  // whether it is spent, in any way
  void release(Site site = Site::current()) const;
  // Spends the lease and returns a new one for the same units.
  Lease move_to(const Owner& owner, Site site = Site::current()) const;

  // Of a slot or a state:
  int32_t slot(Site site = Site::current()) const;

  // Of a sequence or a state: `tokens` have room, or are being consumed, and the first `committed`
  // of them are valid.
  int64_t tokens(Site site = Site::current()) const;
  int64_t committed(Site site = Site::current()) const;
  // All of a sequence's committed tokens, or a copy of a state that is at rest.
  Lease fork(const Owner& owner, Site site = Site::current()) const;

  // Of a sequence:
  std::vector<int32_t> pages(Site site = Site::current()) const;  // 0 behind the window
  // The pages of tokens `start` to `stop`, for a transfer. They must be committed.
  std::vector<int32_t> committed_pages(int64_t start, int64_t stop,
                                       Site site = Site::current()) const;
  void truncate(int64_t tokens, Site site = Site::current()) const;  // not below `committed`
  // Its first `tokens`, which must be committed. Whole pages are shared. The plan copies a last
  // partial page, so only a pool of Blocks can fork inside one.
  Lease fork(const Owner& owner, int64_t tokens, Site site = Site::current()) const;

  // Of a state: a read-only copy, pinned or not, as the passes launched before the next plan leave
  // it. Commit it along with those passes.
  Lease capture(const Owner& owner, Site site = Site::current()) const;

  // Of a backup:
  int64_t kept(Site site = Site::current()) const;  // the pages that it holds on the device
  // Spends it and returns new leases, in the order in which the saved ones were acquired.
  std::vector<Lease> restore(Site site = Site::current()) const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::LeaseState> state_;
};

// One operation in flight. What it covers is not reused until it is released. Dropping its last
// handle before that makes an orphan.
class Pin {
 public:
  bool released() const;
  void release(Site site = Site::current()) const;  // once, after the work has finished

 private:
  friend detail::Access;
  std::shared_ptr<detail::PinState> state_;
};

}  // namespace kvpool
