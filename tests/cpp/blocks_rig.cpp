#include "blocks_rig.h"

#include <numeric>

namespace api {
namespace {

kvpool::CacheOptions with_host(kvpool::CacheOptions options, const kvpool::HostStore& host) {
  options.host = host;
  return options;
}

}  // namespace

Gpu::Gpu(int64_t blocks, int64_t host_blocks, Options options)
    : emulator(options.emulator), piece_words(options.piece_bytes / 8) {
  kvpool::runtime::Tensors memory{0, emulator, [] { return 0; }, {}, {}};
  for (int64_t bytes = options.piece_bytes; auto& tensor : tensors) {
    tensor.resize((blocks + 1) * piece_words);
    std::iota(tensor.begin(), tensor.end(), uint64_t(memory.planes.size() + 1) << 40);
    memory.planes.push_back({reinterpret_cast<std::byte*>(tensor.data()), bytes, bytes, bytes, 1,
                             bytes, std::ssize(memory.planes), 0, 0});
  }
  copier.emplace(std::move(memory), blocks, host_blocks, options.is_strict);
}

void Gpu::run(const CopyPlan& plan) {
  kvpool::core::CopyPlan flat;
  flat.number = plan.number;
  for (auto& [op, other, blocks] : plan.steps)
    flat.add({kvpool::core::CopyPlan::Op(op), other, blocks});
  for (auto found : copier->run(flat)) damage.push_back(found);
}

Engine::Engine(Machine& machine, const Model& model)
    : machine(machine), model(model), cache({full, local, states}, with_host(model.cache, host)) {}

Request Engine::admit(Ids ids, int64_t limit) {
  Request request{ledger.owner(std::to_string(++names_)), std::move(ids)};
  request.leases = cache.match_up_to(request.owner, request.ids, limit);
  return request;
}

void Engine::schedule(Request& request, int64_t tokens) {
  std::vector<Lease>& leases = request.leases;
  int64_t from = request.done();
  int32_t old_state = leases[2].slot();
  if (model.cache.lend_checkpoints) {
    Lease next = ledger.alloc(request.owner, {{states, 0, /*zero=*/false}})[0];
    try {
      ledger.extend({leases[0], leases[1], next}, {tokens, tokens, from + tokens});
    } catch (const kvpool::PoolExhausted&) {
      next.release();
      throw;
    }
    ledger.commit({next}, from);
    read_states_.push_back(std::exchange(leases[2], next));
  } else {
    ledger.extend(leases, tokens);
  }
  scheduled_.push_back({Ids(request.ids.begin(), request.ids.begin() + from + tokens), from,
                        leases[0].pages(), leases[1].pages(), old_state, leases[2].slot()});
  ledger.commit(leases, tokens);
}

CopyPlan Engine::step() {
  CopyPlan plan = blocks.take_plan();
  machine.run(plan);
  for (Pass& pass : std::exchange(scheduled_, {})) machine.launch([this, pass] { run(pass); });
  for (Lease& state : std::exchange(read_states_, {})) state.release();
  return plan;
}

void Engine::run(const Pass& pass) {
  auto expect = [this](uint64_t word, uint64_t right) { ++read_, wrong_ += word != right; };
  auto [window, chunk] = model.local;
  int64_t first_local = chunk ? pass.from / chunk * chunk : pass.from - window;
  uint64_t hash = 0;
  for (int64_t at = 0; at < std::ssize(pass.ids); ++at) {
    for (int i = 0; i < 8 && at == pass.from; ++i)
      expect(machine.word(pass.old_state, i), hash * (i + 1));
    hash = (hash + pass.ids[at] + 1) * 0x9E3779B97F4A7C15;
    uint64_t &in_full = machine.word(pass.full[at / 4], at % 4),
             &in_local = machine.word(pass.local[at / 2], 6 + at % 2);
    if (at >= pass.from) in_full = hash, in_local = ~hash;
    if (at < pass.from) expect(in_full, hash);
    if (at < pass.from && at >= first_local) expect(in_local, ~hash);
  }
  for (int i = 0; i < 8; ++i) machine.word(pass.new_state, i) = hash * (i + 1);
}

void Engine::cache_so_far(const Request& request, bool before_pass) {
  const Lease& state = request.leases[2];
  cache.insert({.seqs = {request.leases[0], request.leases[1]},
                .token_ids = std::span(request.ids).first(request.done()),
                .checkpoint = {model.cache.lend_checkpoints ? state : state.fork(request.owner)},
                .before_pass = before_pass});
}

Request Engine::fork(const Request& parent) {
  Request child{ledger.owner(std::to_string(++names_)), parent.ids};
  try {
    for (const Lease& lease : parent.leases) child.leases.push_back(lease.fork(child.owner));
  } catch (const kvpool::PoolExhausted&) {
    child.owner.retire("no room");
    throw;
  }
  return child;
}

void Engine::retract(Request& request, bool keep_shared) {
  request.backup = host.save(request.owner, keep_shared);
  request.leases.clear();
}

void Engine::trample() {
  Owner owner = ledger.owner("trampler");
  std::vector<int32_t> pages = ledger.alloc(owner, {{full, 4 * blocks.available()}})[0].pages();
  step();
  machine.launch([this, pages] {
    for (int32_t page : pages) {
      for (int i = 0; i < 8; ++i) machine.word(page, i) = 0xBAD;
    }
  });
  owner.retire("done");
}

Ids prompt(int64_t topic, int64_t tokens) {
  Ids ids(tokens);
  std::iota(ids.begin(), ids.end(), 1000 * topic);
  return ids;
}

int64_t blocks_in(const CopyPlan& plan, Op op) {
  int64_t count = 0;
  for (const CopyPlan::Step& step : plan.steps) count += step.op == op ? step.blocks.size() : 0;
  return count;
}

void use_every_op(Engine& engine) {
  Request first = engine.admit(prompt(1, 20));
  engine.compute(first, 8);
  engine.cache_so_far(first);
  engine.compute(first, 3);
  Request child = engine.fork(first);
  engine.retract(first);
  engine.compute(child, 2);
  child.owner.retire("done");
  engine.trample();

  engine.restore(first);
  engine.compute(first, 1);
  Request hit = engine.admit(prompt(1, 10));
  CHECK(hit.done() == 8);
  engine.compute(hit, 2);
  first.owner.retire("done");
  hit.owner.retire("done");
}

}  // namespace api
