#include "backends/pool_memory.h"

#include <map>
#include <tuple>
#include <utility>

namespace kvpool::backends {
namespace {

// From this size on, the copy engine's cost for each piece is lost in the piece's own time.
constexpr int64_t kLargePieceBytes = 1 << 20;

// A copy beside a forward pass gets this many blocks of threads. The bus limits it, and they keep
// 64 KiB in flight; a grid that filled the device would make the pass wait for the whole copy.
constexpr int32_t kBlocksAside = 4;

// Lets the kernel's body walk the pieces on the host, and queues a copy for each.
struct CopyEngine {
  Work& work;
  void copy(void* to, const void* from, int64_t bytes) const { work.copy(to, from, bytes); }
  void fill(void*, uint8_t, int64_t) const {}  // packing and unpacking never fill
  void prefetch(const void*, int64_t) const {}
};

// Works out each plane's share of a unit. Returns a unit's bytes.
int64_t lay_out(std::vector<kernels::Plane>& planes, int64_t page_size) {
  int64_t unit_bytes = 0;
  for (kernels::Plane& plane : planes) {
    plane.unit_bytes = page_size * plane.heads * plane.head_bytes;
    plane.packed = std::exchange(unit_bytes, unit_bytes + plane.unit_bytes);
  }
  // A layer's nth tensor of some width is of a kind with every other layer's.
  std::map<std::tuple<int64_t, int64_t>, int64_t> counts;
  std::map<std::tuple<int64_t, int64_t>, std::vector<int64_t>> kinds;
  for (int64_t i = 0; i < std::ssize(planes); ++i) {
    int64_t width = planes[i].unit_bytes;
    kinds[{width, counts[{planes[i].layer, width}]++}].push_back(i);
  }
  for (const auto& [kind, alike] : kinds) {
    for (size_t i = 0; i < alike.size(); ++i)
      planes[alike[i]].twin = i ? alike[i - 1] : alike.back();
  }
  return unit_bytes;
}

// Keys and values that alternate head by head are one dense block only together.
std::vector<kernels::Plane> dense_blocks(std::span<const kernels::Plane> planes,
                                         int64_t page_size) {
  std::vector<kernels::Plane> blocks;
  for (const kernels::Plane& plane : planes) {
    kernels::Plane* last = blocks.empty() ? nullptr : &blocks.back();
    if (last && page_size * last->heads > 1 && plane.base == last->base + last->head_bytes) {
      last->head_bytes += plane.head_bytes;
    } else {
      blocks.push_back(plane);
    }
  }
  return blocks;
}

}  // namespace

PoolMemory::PoolMemory(std::shared_ptr<Queue> queue, std::vector<kernels::Plane> planes,
                       int64_t units, int64_t page_size, Anchors anchors)
    : queue_(std::move(queue)),
      planes_(dense_blocks(planes, page_size)),
      token_planes_(std::move(planes)),
      anchors_(std::move(anchors)),
      units_(units),
      page_size_(page_size) {
  unit_bytes_ = lay_out(planes_, page_size);
  lay_out(token_planes_, page_size);
  device_planes_ =
      queue_->allocate((first_token_plane() + token_planes_.size()) * sizeof(kernels::Plane));
  upload_planes();
}

// In one copy: if a second failed, the constructor would free memory that the first still writes.
void PoolMemory::upload_planes() {
  std::vector<kernels::Plane> both(planes_.begin(), planes_.begin() + first_token_plane());
  both.insert(both.end(), token_planes_.begin(), token_planes_.end());
  Work(*queue_).upload<kernels::Plane>(device_planes_.get(), both);
}

kernels::CopyUnits PoolMemory::on_units(Op op, int64_t count) const {
  kernels::CopyUnits kernel{};
  kernel.op = op;
  kernel.planes = device_planes();
  kernel.plane_count = plane_count();
  kernel.unit_bytes = unit_bytes_;
  kernel.end = count * unit_bytes_;
  kernel.tile = queue_->tile_bytes();
  return kernel;
}

void PoolMemory::fill(core::Unit first, int64_t count, uint8_t value) const {
  kernels::CopyUnits kernel = on_units(Op::fill, count);
  kernel.unit = first;
  kernel.value = value;
  Work(*queue_).launch(kernel);
}

void PoolMemory::copy(core::Unit to, core::Unit from) {
  kernels::CopyUnits kernel = on_units(Op::clone, 1);
  kernel.unit = to;
  kernel.source = from;
  Work(*queue_).launch(kernel);
}

void PoolMemory::save(core::Units units, HostMemory& host, Extents extents) {
  if (!units.empty()) transfer(Op::pack, units, host, extents);
}

void PoolMemory::load(core::Units units, HostMemory& host, Extents extents) {
  if (!units.empty()) transfer(Op::unpack, units, host, extents);
}

core::Ticket PoolMemory::save_aside(core::Units units, HostMemory& host, Extents extents) {
  Queue& aside = queue_->aside();
  if (&aside == queue_.get()) return save(units, host, extents), 0;
  while (!aside_.empty() && aside_.front()->done()) aside_.pop_front();
  Work{*queue_};  // so that its mark is behind the passes on the current stream
  try {
    kernels::CopyUnits kernel = on_units(Op::pack, 0);
    kernel.most_blocks = kBlocksAside;
    Work work(aside);
    work.after(queue_->mark());
    transfer(work, kernel, units, host, extents);
  } catch (...) {
    wait_quietly(aside.mark());  // no ticket stands for the part that was queued
    throw;
  }
  aside_.push_back(aside.mark());
  return ++ticket_;
}

void PoolMemory::await(core::Ticket ticket, core::Store* store) noexcept {
  Mark copied = mark_of(ticket);
  if (!copied || queue_->asleep) return;
  try {
    if (copied->done()) return;
    {
      Work work(*queue_);
      work.after(copied);
      if (store && store->memory) work.after(memory_of(*store)->last_use);
    }
    if (store && store->memory) memory_of(*store)->last_use = queue_->mark();
  } catch (const std::exception&) {
    wait_quietly(copied);
  }
}

void PoolMemory::synchronize() const noexcept {
  if (!aside_.empty()) wait_quietly(aside_.back());
  wait_quietly(queue_->mark());
}

void PoolMemory::wake() {
  upload_planes();
  zero(0);  // kernels read the padding and mask it, which does not work on a NaN
}

void PoolMemory::transfer(Op op, core::Units units, HostMemory& host, Extents extents) {
  // Also after a failure, since some of the copies may be queued.
  struct Stamp {
    HostMemory& host;
    Queue& queue;
    ~Stamp() { host.last_use = queue.mark(); }
  } stamp{host, *queue_};

  Work work(*queue_);
  transfer(work, on_units(op, 0), units, host, extents);
}

void PoolMemory::transfer(Work& work, kernels::CopyUnits kernel, core::Units units,
                          HostMemory& host, Extents extents) {
  bool on_gpu = bool(queue_->driver());
  bool by_engine = on_gpu && unit_bytes_ / plane_count() >= kLargePieceBytes;
  work.after(host.last_use);
  kernel.units = by_engine ? units.data() : work.stage(units);
  if (by_engine) kernel.planes = planes_.data();
  for (auto [offset, left] : extents) {
    while (left > 0) {
      int64_t bytes = on_gpu ? std::min(left, host.left_in_chunk(offset)) : left;
      kernel.begin = kernel.end;
      kernel.end += bytes;
      kernel.packed = on_gpu && !by_engine ? host.device(offset) : host.host(offset);
      if (by_engine) {
        kernel.tile = bytes;
        kernel.run(0, CopyEngine{work});
      } else {
        work.launch(kernel);
      }
      offset += bytes;
      left -= bytes;
    }
  }
}

kernels::CopyTokens PoolMemory::on_tokens(bool scatter, std::span<const int64_t> locations) const {
  kernels::CopyTokens kernel{};
  kernel.scatter = scatter;
  kernel.planes = device_planes() + first_token_plane();
  kernel.locations = locations.data();
  kernel.tokens = int64_t(locations.size());
  kernel.page_size = page_size_;
  kernel.limit = units_ * page_size_;
  kernel.dropped = queue_->device_dropped_flag();
  if (queue_->driver()) return kernel;  // looking at a GPU's locations would wait for it
  for (int64_t location : locations) {
    if (kernel.in_range(location)) continue;
    core::bad_argument("locations must be from 0 to ", kernel.limit - 1, ", got ", location);
  }
  return kernel;
}

void PoolMemory::copy_layer(bool scatter, int64_t first_plane, std::span<const int64_t> locations,
                            std::span<const kernels::Rows> rows) {
  kernels::CopyTokens kernel = on_tokens(scatter, locations);
  kernel.planes += first_plane;
  kernel.plane_count = int32_t(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    kernel.rows[i] = rows[i];
    kernel.token_bytes += token_planes_.at(first_plane + i).unit_bytes / page_size_;
  }
  Work(*queue_, /*capturable=*/scatter).launch(kernel);
}

void PoolMemory::copy_packed(bool scatter, std::span<const int64_t> locations, std::byte* buffer,
                             const int64_t* origins) {
  kernels::CopyTokens kernel = on_tokens(scatter, locations);
  kernel.plane_count = int32_t(token_planes_.size());
  kernel.packed = true;
  kernel.token_bytes = token_bytes();
  kernel.rows[0] = {buffer, kernel.token_bytes, 0};
  kernel.origins = origins;
  Work(*queue_).launch(kernel);
}

}  // namespace kvpool::backends
