#include "core/base/text.h"

#include <algorithm>
#include <bit>
#include <cstdio>

namespace kvpool::core {
namespace {

// Controls, surrogates, private use, noncharacters, and what is invisible or reorders a line.
constexpr std::pair<char32_t, char32_t> kUnprintable[] = {
    {0x0, 0x1F},        {0x7F, 0xA0},       {0xAD, 0xAD},       {0x600, 0x605},
    {0x61C, 0x61C},     {0x6DD, 0x6DD},     {0x70F, 0x70F},     {0x890, 0x891},
    {0x8E2, 0x8E2},     {0x1680, 0x1680},   {0x180E, 0x180E},   {0x2000, 0x200F},
    {0x2028, 0x202F},   {0x205F, 0x206F},   {0x3000, 0x3000},   {0xD800, 0xF8FF},
    {0xFDD0, 0xFDEF},   {0xFEFF, 0xFEFF},   {0xFFF0, 0xFFFB},   {0xFFFE, 0xFFFF},
    {0x110BD, 0x110BD}, {0x110CD, 0x110CD}, {0x13430, 0x1343F}, {0x1BCA0, 0x1BCA3},
    {0x1D173, 0x1D17A}, {0xE0000, 0xE00FF}, {0xF0000, 0x1FFFFF}};

// The code point at the start, and its bytes. A byte that is not UTF-8 stands for itself, with 0.
std::pair<char32_t, size_t> first_character(std::string_view raw) {
  unsigned char lead = raw[0];
  size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > std::min<size_t>(raw.size(), 4)) return {lead, 0};
  char32_t code = lead & (0x7F >> bytes);
  for (unsigned char byte : raw.substr(1, bytes - 1)) {
    if (byte >> 6 != 2) return {lead, 0};
    code = code << 6 | (byte & 0x3F);
  }
  constexpr char32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  if (code < kLeast[bytes]) return {lead, 0};
  return {code, bytes};
}

}  // namespace

std::string counted(int64_t count, std::string_view noun) {
  return text(count, " ", noun, count == 1 ? "" : "s");
}

std::string printable(std::string_view raw) {
  constexpr size_t kLongest = 200;
  std::string out;
  for (size_t at = 0; at < raw.size();) {
    if (at >= kLongest) return out + "...";
    auto [code, bytes] = first_character(raw.substr(at));
    auto has_it = [c = code](auto range) { return range.first <= c && c <= range.second; };
    if (bytes && std::ranges::none_of(kUnprintable, has_it)) {
      out += raw.substr(at, bytes);
    } else {
      char escape[11];
      std::snprintf(escape, sizeof escape,
                    code < 0x100     ? "\\x%02x"
                    : code < 0x10000 ? "\\u%04x"
                                     : "\\U%08x",
                    unsigned(code));
      out += escape;
    }
    at += std::max<size_t>(bytes, 1);
  }
  return out;
}

std::string quoted(std::string_view raw) { return text("\"", printable(raw), "\""); }

}  // namespace kvpool::core
