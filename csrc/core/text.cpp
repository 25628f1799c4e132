#include "core/text.h"

namespace kvpool::core {

std::string counted(int64_t count, std::string_view noun) {
  return text(count, " ", noun, count == 1 ? "" : "s");
}

std::string printable(std::string_view raw) {
  constexpr size_t kLongest = 200;
  std::string out;
  for (size_t i = 0; i < raw.size(); ++i) {
    unsigned char byte = raw[i];
    bool starts_character = (byte & 0xC0) != 0x80;
    if (i >= kLongest && starts_character) return out + "...";
    // UTF-8 spells the controls U+0080 to U+009F as C2 80 to C2 9F.
    bool high_control = byte == 0xC2 && i + 1 < raw.size() && (raw[i + 1] & 0xE0) == 0x80;
    if (high_control) byte = raw[++i];
    if (high_control || byte < 0x20 || byte == 0x7F) {
      out += {'\\', 'x', "0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    } else {
      out += char(byte);
    }
  }
  return out;
}

std::string quoted(std::string_view raw) { return text("\"", printable(raw), "\""); }

}  // namespace kvpool::core
