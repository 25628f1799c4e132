#include "runtime/runtime.h"

namespace kvpool::runtime {

Runtime::Runtime(std::optional<Strictness> wanted)
    : books(/*reuse_last=*/wanted.has_value()),
      strict(wanted ? new strict::Strict(wanted->budget, wanted->wants_writes) : nullptr) {
  books.watcher = strict.get();
}

core::UnitPool& Runtime::add_pool(core::PoolShape shape, std::optional<Tensors> tensors) {
  if (!tensors) return books.add_pool(shape);
  books.require_awake();
  auto queue = queue_for(*tensors);
  for (auto& [store, host] : stores_) {
    back(host, store->stock.capacity);
    store->memory = host.get();
  }
  auto made =
      std::make_unique<backends::PoolMemory>(queue, std::move(tensors->planes), shape.capacity + 1,
                                             shape.page_size, std::move(tensors->anchors));
  shape.memory = made.get();
  pools_.reserve(pools_.size() + 1);
  core::UnitPool& pool = books.add_pool(shape, [&](core::UnitPool& added) {
    if (strict) strict->watch(added, *made);
  });
  return *pools_.emplace_back(&pool, std::move(made)).first;
}

core::Store& Runtime::add_store(std::string name, int64_t bytes) {
  core::require_count("capacity_bytes", bytes);
  std::unique_ptr<backends::HostMemory> host;
  back(host, bytes);
  stores_.reserve(stores_.size() + 1);
  auto& store = books.add<core::Store>(std::move(name), bytes);
  store.memory = host.get();
  return *stores_.emplace_back(&store, std::move(host)).first;
}

void Runtime::drop(core::Pool& pool) {
  if (strict) strict->forget(pool);
  auto let_go = [&](auto& entry) {
    if (entry.first == &pool) entry.first->memory = nullptr;
    return entry.first == &pool;
  };
  std::erase_if(pools_, let_go);
  std::erase_if(stores_, let_go);
}

std::optional<core::Violation> Runtime::check_memory(core::Site site) {
  for (auto& [device, queue] : queues_) {
    if (!queue->take_dropped()) continue;
    core::bad_argument("an earlier write or move on cuda:", device,
                       " had locations outside its pool; those tokens were not written");
  }
  return strict ? strict->check(site) : std::nullopt;
}

std::optional<core::Violation> Runtime::audit(core::Site site) {
  books.audit();
  return strict ? strict->audit(site) : std::nullopt;
}

void Runtime::sleep(bool keep_host_cache, core::Site site) {
  bool was_asleep = books.asleep();
  books.sleep(keep_host_cache, site);
  if (was_asleep) return;
  if (strict) strict->sleep();
  for (auto& [pool, memory] : pools_) memory->synchronize();
  for (auto& [device, queue] : queues_) queue->asleep = true;
}

void Runtime::wake() {
  if (!books.asleep()) return;
  books.require_plans_taken();
  for (auto& [device, queue] : queues_) queue->asleep = false;
  for (auto& [pool, memory] : pools_) memory->wake();
  if (strict) strict->wake();
  books.wake();
}

std::vector<backends::Mark> Runtime::marks() const {
  std::vector<backends::Mark> marks;
  for (auto& [device, queue] : queues_) {
    if (backends::Mark mark = queue->mark()) marks.push_back(mark);
  }
  return marks;
}

std::shared_ptr<backends::Queue> Runtime::queue_for(const Tensors& tensors) {
  if (auto found = queues_.find(tensors.device); found != queues_.end()) return found->second;
  return queues_[tensors.device] = tensors.make_queue();
}

// A store needs no memory until there is a pool with some, and no locking until one is on a GPU.
void Runtime::back(std::unique_ptr<backends::HostMemory>& memory, int64_t bytes) {
  for (auto& [device, queue] : queues_) {
    if (!memory) memory = std::make_unique<backends::HostMemory>(bytes);
    if (queue->driver()) memory->lock(queue->driver());
  }
}

}  // namespace kvpool::runtime
