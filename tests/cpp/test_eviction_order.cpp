#include <doctest/doctest.h>

#include <string>

#include "core/pools/eviction_order.h"

namespace kvpool::tests {
namespace {

struct Item {
  char name;
  Item *prev = nullptr, *next = nullptr;
};

TEST_CASE("the least recently used goes first, of those that may") {
  Item a{'a'}, b{'b'}, c{'c'}, head{'h'}, tail{'t'};
  core::EvictionOrder<Item> order;
  for (Item* item : {&a, &b, &c}) order.enter(*item);
  order.use(a);
  order.enter_before(c, tail);
  order.enter_after(c, head);
  order.leave(b);
  std::string names;
  for (const Item& item : order) names += item.name;
  CHECK(names == "tcha");
  CHECK(order.first([](const Item&) { return true; }).name == 't');
  CHECK(order.first([](const Item& item) { return item.name == 'h'; }).name == 'h');
}

}  // namespace
}  // namespace kvpool::tests
