#include <doctest/doctest.h>

#include <deque>
#include <string>

#include "core/base/keyed_sum.h"
#include "core/pools/eviction_order.h"

namespace kvpool::tests {
namespace {

struct Item {
  char name;
  core::Stamp stamp = {};
  Item *prev = nullptr, *next = nullptr;
};

constexpr auto kAny = [](const Item&) { return true; };

TEST_CASE("the least recently used goes first, of those that may") {
  Item a{'a'}, b{'b'}, c{'c'}, head{'h'}, tail{'t'};
  core::EvictionOrder<Item> order;
  for (Item* item : {&a, &b, &c}) order.enter(*item, 1, 1);
  order.leave(a), order.enter(a, 1, 1);
  order.enter_beside(c, tail, 0, /*before=*/true);
  order.enter_beside(c, head, 0, /*before=*/false);
  order.leave(b);
  std::string names;
  order.each([&](const Item& item) { return names += item.name, true; });
  CHECK(names == "tcha");
  CHECK(order.first(kAny).name == 't');
  CHECK(order.first([](const Item& item) { return item.name == 'h'; }).name == 'h');
  order.reconsider(c);
  CHECK(order.first(kAny).name == 'c');
}

TEST_CASE("with evidence, a kind that never comes back goes before an older one that does") {
  core::Returns returns(/*capacity_in_tokens=*/800, /*stocks=*/1);
  core::EvictionOrder<Item> order;
  order.learn_with(&returns);
  std::deque<Item> items;
  auto add = [&](char name, uint8_t kind) -> Item& {
    Item& item = items.emplace_back(Item{name, {.visit = {.turn = 1, .kind = kind}}});
    order.enter(item, 10, 10);
    returns.advance(10);
    return item;
  };
  for (int i = 0; i < 200; ++i) {
    Item &loyal = add('l', 20), &passing = add('p', 5);
    CHECK(order.first(kAny).name == (i >= 128 ? 'p' : 'l'));
    CHECK(order.has_learned() == (i >= 128));
    returns.advance(100);
    order.came_back(loyal), returns.count_request();
    order.leave(loyal), order.leave(passing);
  }
  uint64_t spared = add('l', 20).stamp.serial;
  add('p', 5);
  CHECK(order.first(kAny, spared).name == 'l');
}

TEST_CASE("a keyed sum is that of its parts, by wide instructions or narrow ones") {
  std::vector<int64_t> ids(1300);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = int64_t(core::scramble(i)) >> i % 64;
  uint64_t one_by_one = 0;
  for (size_t i = 0; i < ids.size(); ++i) one_by_one += core::keyed_sum({&ids[i], 1}, 7 + i);
  CHECK(core::keyed_sum(ids, 7) == one_by_one);
  std::swap(ids[40], ids[41]);
  CHECK(core::keyed_sum(ids, 7) != one_by_one);
}

}  // namespace
}  // namespace kvpool::tests
