// What the calls throw, beside std::invalid_argument.
#pragma once

#include <kvpool/site.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace kvpool {

// A bug in the caller. `what()` tells where the memory was acquired, released and touched.
class OwnershipError : public std::logic_error {
 public:
  enum class Kind {
    double_release,
    use_after_release,
    orphan,
    zombie,
    uncommitted,
    corruption,
    in_flight
  };

  Kind kind;          // each has a class below
  std::string owner;  // its id; empty if there is none

  // Retires the orphaned owners, if any. With `pins`, also ends dropped pins: for a caller who
  // knows that their work has stopped.
  void reclaim(bool pins = false, Site site = Site::current()) const;

 protected:
  explicit OwnershipError(const std::string& story) : std::logic_error(story) {}

 private:
  friend detail::Access;
  std::shared_ptr<detail::OrphansState> state_;
};

// A lease or pin that was already spent was released.
class DoubleReleaseError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// A spent lease was used, or an ended owner acquired or was pinned.
class UseAfterReleaseError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// Memory that nobody is going to release. It stays out of use until it is reclaimed.
class OrphanError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// An owner that has ended, with no work in flight, is still listed as live.
class ZombieError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// Tokens that are not committed, or a state that consumed some, were to be shared or saved.
class UncommittedError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// Memory that is pinned was to be copied, or memory that is held was to be lent out.
class InFlightError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// The books do not add up.
class CorruptionError final : public OwnershipError {
  friend detail::Access;
  using OwnershipError::OwnershipError;
};

// Ordinary: the pool is short. Amounts are in its own units.
class PoolExhausted : public std::runtime_error {
 public:
  std::string pool;  // its name
  int64_t wanted, available, draining;
  bool never_fits;  // waiting cannot help

 private:
  friend detail::Access;
  explicit PoolExhausted(const std::string& message) : std::runtime_error(message) {}
};

}  // namespace kvpool
