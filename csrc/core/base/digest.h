#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace kvpool::core {

// A running hash that is the same in every process: no seed, no addresses.
class Digest {
 public:
  void mix(uint64_t value) { state_ = (std::rotl(state_, 29) ^ value) * 0x9E3779B97F4A7C15; }
  void mix(std::string_view bytes) {
    for (unsigned char byte : bytes) mix(byte);
  }
  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 0x243F6A8885A308D3;
};

}  // namespace kvpool::core
