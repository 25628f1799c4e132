// When what an insert has cached goes to the host tier.
#pragma once

#include "core/cache/host_tier.h"

namespace kvpool::core {

// At once, unless a pass that is not yet launched may still have to write it. Then the host tier
// hears nothing of it until the plan before that pass has been taken, or nobody holds it any more.
class HostCopies {
 public:
  HostCopies(DeviceTier& device, HostTier& host);
  HostCopies(const HostCopies&) = delete;
  ~HostCopies();

  // `wanted` is the first unit of each pool that is of use. `source` is named if a copy is damaged.
  void add(Prefix prefix, std::vector<int64_t> wanted, Lease& source, Site site);

 private:
  struct Copy {
    KnownIds ids;
    std::string salt;
    std::vector<int64_t> wanted;
    Ref<Lease> source;
    Site site;
  };

  bool try_copy(Prefix prefix, std::span<const int64_t> wanted, Visit visit, const Lease& source,
                Site site);
  void resume();

  DeviceTier& device_;
  HostTier& host_;
  Blocks* const blocks_;  // or null, for pools with memory
  std::vector<Copy> waiting_;
};

}  // namespace kvpool::core
