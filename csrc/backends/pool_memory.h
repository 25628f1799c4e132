#pragma once

#include <deque>

#include "backends/anchors.h"
#include "backends/queue.h"
#include "core/pools/memory.h"

namespace kvpool::backends {

// A pool's tensors, and the kernels that act on them.
class PoolMemory final : public core::Memory {
 public:
  using Extents = std::span<const core::Extent>;

  // Works out each plane's `unit_bytes` and `packed`. `units` counts the padding unit too.
  PoolMemory(std::shared_ptr<Queue> queue, std::vector<kernels::Plane> planes, int64_t units,
             int64_t page_size, Anchors anchors = {});
  ~PoolMemory() override { synchronize(); }

  void zero(core::Unit unit) override { fill(unit, 1, 0); }
  void fill(core::Unit first, int64_t count, uint8_t value) const;
  void copy(core::Unit to, core::Unit from) override;
  void save(core::Units units, core::Store& store, Extents extents) override {
    save(units, *memory_of(store), extents);
  }
  void load(core::Units units, core::Store& store, Extents extents) override {
    load(units, *memory_of(store), extents);
  }
  core::Ticket save_aside(core::Units units, core::Store& store, Extents extents) override {
    return save_aside(units, *memory_of(store), extents);
  }
  void save(core::Units units, HostMemory& host, Extents extents);
  void load(core::Units units, HostMemory& host, Extents extents);
  core::Ticket save_aside(core::Units units, HostMemory& host, Extents extents);
  void await(core::Ticket ticket, core::Store* store) noexcept override;
  // Behind a copy aside, or null if that is known to be done.
  Mark mark_of(core::Ticket ticket) const {
    return ticket_ - ticket < aside_.size() ? aside_.end()[-1 - int64_t(ticket_ - ticket)]
                                            : nullptr;
  }
  // Blocks until none of its work is left.
  void synchronize() const noexcept;
  // Writes what it keeps on the device again, after that was somebody else's.
  void wake();

  // `locations` is on the device, as are the rows: one tensor for each plane from `first_plane` on.
  void copy_layer(bool scatter, int64_t first_plane, std::span<const int64_t> locations,
                  std::span<const kernels::Rows> rows);
  // The same in every plane, with a buffer of `[tokens, bytes per token]`.
  void copy_packed(bool scatter, std::span<const int64_t> locations, std::byte* buffer,
                   const int64_t* origins = nullptr);

  Queue& queue() const { return *queue_; }
  // Every kernel reaches the tensors through this.
  const kernels::Plane* device_planes() const {
    anchors_.require_unmoved();
    return reinterpret_cast<const kernels::Plane*>(device_planes_.get());
  }
  int32_t plane_count() const { return int32_t(planes_.size()); }
  int64_t token_bytes() const { return unit_bytes_ / page_size_; }

 private:
  using Op = kernels::CopyUnits::Op;

  size_t first_token_plane() const {
    return planes_.size() == token_planes_.size() ? 0 : planes_.size();
  }
  void upload_planes();
  kernels::CopyUnits on_units(Op op, int64_t count) const;
  kernels::CopyTokens on_tokens(bool scatter, std::span<const int64_t> locations) const;
  void transfer(Op op, core::Units units, HostMemory& host, Extents extents);
  void transfer(Work& work, kernels::CopyUnits kernel, core::Units units, HostMemory& host,
                Extents extents);

  std::shared_ptr<Queue> queue_;
  // For work on whole units, and on tokens. If they differ, the device has both in turn.
  std::vector<kernels::Plane> planes_, token_planes_;
  std::shared_ptr<std::byte> device_planes_;
  Anchors anchors_;
  std::deque<Mark> aside_;  // the copies aside that may still run, of which the last is `ticket_`
  core::Ticket ticket_ = 0;
  int64_t units_, page_size_, unit_bytes_ = 0;
};

}  // namespace kvpool::backends
