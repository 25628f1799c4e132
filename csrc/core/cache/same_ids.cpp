// A lease is cached only under the ids that it, and its forks, were cached under before.
#include <cstring>

#include "core/cache/prefix_cache.h"

namespace kvpool::core {
namespace {

const TokenNode* node_with(const KnownIds& known, int64_t token) {
  auto* node = static_cast<const TokenNode*>(known.place.get());
  while (node->first_token() > token) node = node->parent;
  return node;
}

// So many first ids of both are the very same ones in a tree, and need no comparing.
int64_t in_common(const KnownIds& a, const KnownIds& b) {
  int64_t tokens = std::min(a.in_tree, b.in_tree);
  return tokens && node_with(a, tokens - 1) == node_with(b, tokens - 1) ? tokens : 0;
}

}  // namespace

// The first sequence stands for the ids that were left out.
void PrefixCache::require_same_ids(const Insertion& insertion) const {
  const TokenIds& ids = insertion.ids;
  if (ids.skipped && insertion.seqs.empty()) bad_argument("start needs a sequence, got none");
  for (const Lease* seq : insertion.seqs) {
    if (seq->ids.size() >= ids.skipped) continue;
    bad_argument("start must be at most ", seq->ids.size(), ", which is as far as the ",
                 describe(*seq), " were matched or inserted, got ", ids.skipped);
  }
  const Lease* first = insertion.seqs.empty() ? nullptr : insertion.seqs[0];
  for (const Lease* lease : leases_) {
    if (!lease) continue;
    auto compare = [&](int64_t from, std::span<const int64_t> own) {
      insertion.each_stretch(from, from + std::ssize(own), [&](int64_t at, auto given) {
        const int64_t* same = own.data() + (at - from);
        if (std::memcmp(given.data(), same, given.size_bytes()) == 0) return;
        at += std::mismatch(given.begin(), given.end(), same).first - given.begin();
        bad_argument("the ", describe(*lease),
                     " were matched or inserted under other token ids: token ", at, " differs");
      });
    };
    const KnownIds& known = lease->ids;
    int64_t from = lease == first ? ids.skipped : first ? in_common(known, first->ids) : 0;
    each_stretch(known, from, ids.size(), compare);
    known.each_forked([&](const ForkedIds& forked, int64_t to) {
      int64_t end = std::min(to, forked.from + std::ssize(forked.ids));
      if (forked.from < end) compare(forked.from, std::span(forked.ids).first(end - forked.from));
    });
  }
}

void PrefixCache::tell_forks(Lease& lease, const Insertion& insertion) const {
  KnownIds& known = lease.ids;
  known.each_forked([&](ForkedIds& forked, int64_t to) {
    int64_t from = forked.from + std::ssize(forked.ids);
    if ((to = std::min(to, insertion.ids.size())) <= from) return;
    forked.ids.resize(to - forked.from);
    insertion.each_stretch(from, to, [&](int64_t at, auto part) {
      std::ranges::copy(part, forked.ids.begin() + (at - forked.from));
    });
  });
  if (lease.kind == Kind::kv && insertion.ids.size() >= known.forked_to)
    known.forked = nullptr, known.forked_to = 0;
}

// At most this many of its whole pages, or none if they have left the tree.
Prefix PrefixCache::resume(const KnownIds& known, int64_t pages) const {
  auto* node = static_cast<TokenNode*>(known.place.get());
  if (!node || node->is_removed) return {};
  return Prefix{node}.first(std::min(known.in_tree / device_.page_size, pages));
}

void PrefixCache::remember(Lease& lease, const TokenIds& ids, Prefix prefix) const {
  KnownIds& known = lease.ids;
  if (ids.size() < known.size()) return;
  if (int64_t whole = prefix.pages * device_.page_size; whole && whole >= known.in_tree) {
    known.rest.assign(ids.from(whole), ids.from(ids.size()));
    known.place = prefix.node, known.in_tree = whole;
  } else {
    known.rest.insert(known.rest.end(), ids.from(known.size()), ids.from(ids.size()));
  }
}

}  // namespace kvpool::core
