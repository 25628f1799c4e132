#include <algorithm>
#include <cstring>
#include <numeric>

#include "rig.h"

namespace kvpool::tests {
namespace {

std::vector<Shape> shapes() {
  std::vector<Shape> all;
  for (bool hnd : {false, true}) {
    all.push_back({.head_bytes = {64, 32, 64, 32}, .hnd = hnd});
    all.push_back({.page_size = 3, .heads = 3, .head_bytes = {7, 5, 7, 5}, .hnd = hnd, .skew = 1});
    all.push_back({.page_size = 1, .head_bytes = {592, 20, 592, 20}, .hnd = hnd, .skew = 4});
  }
  return all;
}

std::vector<int64_t> most_locations(const Shape& shape) {
  std::vector<int64_t> locations((shape.pages + 1) * shape.page_size);
  std::iota(locations.begin(), locations.end(), 0);
  std::shuffle(locations.begin(), locations.end(), std::mt19937(3));
  locations.resize(locations.size() - 3);
  return locations;
}

// Writes the last two planes from rows with `gap` bytes after each head, then reads them back.
void write_and_read(Device& device, const Shape& shape, int64_t gap) {
  core::Ledger ledger;
  Pool pool(ledger, device, shape);
  std::vector<int64_t> locations = most_locations(shape);
  std::vector<Bytes> expected = pool.data;
  size_t first = expected.size() - 2;
  Bytes given[2], got[2];
  kernels::Rows in[2], out[2];
  for (size_t i = 0; i < 2; ++i) {
    int64_t bytes = shape.head_bytes[first + i], stride = bytes + gap;
    got[i] = given[i] = noise(locations.size() * shape.heads * stride);
    in[i] = {given[i].data(), shape.heads * stride, stride};
    out[i] = {got[i].data(), shape.heads * stride, stride};
    for (size_t row = 0; row < locations.size() * shape.heads; ++row) {
      int64_t at = pool.offset(first + i, locations[row / shape.heads], row % shape.heads);
      std::memcpy(&expected[first + i][at], &given[i][row * stride], bytes);
      std::memset(&got[i][row * stride], 0, bytes);
    }
  }
  pool.memory->copy_layer(true, first, locations, in);
  pool.memory->copy_layer(false, first, locations, out);
  device.finish();
  CHECK(pool.data == expected);
  CHECK(got[0] == given[0]);
  CHECK(got[1] == given[1]);
  CHECK_FALSE(device.queue->take_dropped());
}

TEST_CASE("tokens land at their locations and nowhere else, at any layout and alignment") {
  Device device(each_backend());
  for (const Shape& shape : shapes()) {
    for (int64_t gap : {0, 3, 16}) write_and_read(device, shape, gap);
  }
}

TEST_CASE("a write large enough for threads, or for streaming stores, is the same write") {
  Device device(Backend::cpu);
  for (int64_t pages : {160, 320}) {
    write_and_read(device, {.pages = pages, .head_bytes = {4001, 300}, .skew = 5}, 1);
  }
}

TEST_CASE("a packed row holds a token's planes end to end") {
  Device device(each_backend());
  for (const Shape& shape : shapes()) {
    core::Ledger ledger;
    Pool pool(ledger, device, shape);
    std::vector<int64_t> locations = most_locations(shape);
    auto reference = [&] {
      Bytes bytes;
      for (int64_t location : locations) {
        for (size_t p = 0; p < pool.data.size(); ++p) {
          for (int64_t head = 0; head < shape.heads; ++head) {
            const std::byte* start = &pool.data[p][pool.offset(p, location, head)];
            bytes.insert(bytes.end(), start, start + shape.head_bytes[p]);
          }
        }
      }
      return bytes;
    };
    Bytes before = reference(), got(before.size()), given = noise(before.size());
    pool.memory->copy_packed(false, locations, got.data());
    pool.memory->copy_packed(true, locations, given.data());
    device.finish();
    CHECK(got == before);
    CHECK(reference() == given);
  }
}

TEST_CASE("a gpu drops tokens out of range, writes the rest, and says so once") {
  Device device(Backend::gpu);
  core::Ledger ledger;
  Pool pool(ledger, device, {.heads = 1, .head_bytes = {16}});
  std::vector<int64_t> locations = {-1, 52, 51, INT64_MAX, INT64_MIN}, origins(5, 0);
  SUBCASE("by where they go") {}
  SUBCASE("by where they came from") { origins = std::exchange(locations, {1, 2, 51, 3, 4}); }
  Bytes given = noise(5 * 16), expected = pool.data[0];
  std::memcpy(&expected[51 * 16], &given[2 * 16], 16);
  pool.memory->copy_packed(true, locations, given.data(), origins.data());
  CHECK_FALSE(device.queue->take_dropped());
  device.finish();
  CHECK(pool.data[0] == expected);
  CHECK(device.queue->take_dropped());
  CHECK_FALSE(device.queue->take_dropped());
}

TEST_CASE("the cpu refuses a location out of range before it writes any") {
  Device device(Backend::cpu);
  core::Ledger ledger;
  Pool pool(ledger, device);
  std::vector<Bytes> before = pool.data;
  Bytes given = noise(2 * 64);
  for (int64_t bad : {-1, 52}) {
    int64_t locations[] = {5, bad};
    CHECK_THROWS_AS(pool.memory->copy_packed(true, locations, given.data()), std::invalid_argument);
  }
  CHECK(pool.data == before);
}

TEST_CASE("only a layer's write can be captured, and each replay reads its locations anew") {
  Device device(Backend::gpu);
  core::Ledger ledger;
  Pool pool(ledger, device, {.heads = 1, .head_bytes = {16}});
  Bytes given = noise(16), expected = pool.data[0];
  int64_t locations[] = {0};
  kernels::Rows rows[] = {{given.data(), 16, 16}};
  device.gpu->captured = device.stream = 5;
  pool.memory->copy_layer(true, 0, locations, rows);
  CHECK_THROWS_AS(pool.memory->copy_layer(false, 0, locations, rows), std::runtime_error);
  CHECK_THROWS_AS(pool.memory->zero(1), std::runtime_error);
  device.finish();
  REQUIRE(device.gpu->graph.size() == 1);
  for (int64_t location : {9, 30}) {
    locations[0] = location;
    device.gpu->graph[0]();
    std::memcpy(&expected[location * 16], given.data(), 16);
  }
  CHECK(pool.data[0] == expected);
}

}  // namespace
}  // namespace kvpool::tests
