#include "core/tables/table_planner.h"

#include "core/ledger/ledger.h"

namespace kvpool::core {
namespace {

[[noreturn, gnu::cold, gnu::noinline]] void bad_row(size_t row, const Lease& seq, int64_t start,
                                                    int64_t count) {
  std::string which = text("row ", row, " (", describe(seq), ")");
  if (count < 1) bad_argument(which, " is empty: new must be at least 1, got ", count);
  if (count > seq.tokens() || start > seq.tokens() - count) {
    bad_argument(which, " has room for ", counted(seq.tokens(), "token"), ", but the step writes ",
                 count, " from ", std::max<int64_t>(start, 0), ": extend it first");
  }
  bad_argument(which, " would write from token ", start, ", but its first ", seq.committed(),
               " are committed and never change");
}

// Says which row keeps them from being a plain batch of this pool.
[[gnu::cold, gnu::noinline]] void refuse(std::span<Lease* const> seqs, const Pool& pool,
                                         Site site) {
  uint64_t batch = pool.ledger->begin_batch();
  for (size_t row = 0; row < seqs.size(); ++row) {
    Lease& seq = *seqs[row];
    pool.ledger->require_mine(seq.pool->ledger, "lease");
    require_live(seq, "put in a page table", site);
    if (seq.pool != &pool) {
      bad_argument("row ", row, " is from another pool, ", quoted(seq.pool->name),
                   ", but these tables are for ", quoted(pool.name));
    }
    pool.ledger->require_once(seq, batch);
  }
}

}  // namespace

TablePlanner::TablePlanner(UnitPool& pool, TableLimits limits)
    : pool(pool),
      limits(limits),
      width(int32_t(pool.pages_for(limits.max_len))),
      homes_(limits.max_seqs + 1),
      rows_(limits.max_seqs + 1) {}

const StepPlan& TablePlanner::plan(const StepRequest& step, Site site) {
  if (step.rows < int64_t(step.seqs.size())) {
    bad_argument("pad_to must be at least the ", step.seqs.size(), " sequences, got ", step.rows);
  }
  if (step.rows > limits.max_seqs) {
    bad_argument("the step has ", step.rows, " rows, but max_seqs is ", limits.max_seqs);
  }
  if (pool.ledger->plain_pool(step.seqs) != &pool) refuse(step.seqs, pool, site);
  plan_.rows.resize(step.rows);
  plan_.details.clear();
  plan_.pages.clear();
  plan_.tokens = plan_.indices = 0;
  plan_.max_length = plan_.max_new = step.rows > 0;
  const bool may_be_brief = !step.starts && !step.device_starts && !limits.is_csr();
  auto add_brief_from = [&](size_t row) {
    return step.tokens.visit([&](auto tokens) {
      return limits.format == TableFormat::rows ? add_brief_rows<true>(step.seqs, tokens, row)
                                                : add_brief_rows<false>(step.seqs, tokens, row);
    });
  };
  for (size_t row = 0; row < step.seqs.size();) {
    if (may_be_brief && (row = add_brief_from(row)) == step.seqs.size()) break;
    // With its home from other tables put right, it may be brief after all.
    if (!find_home(*step.seqs[row])) add_detail(step, row++);
  }
  for (size_t i = step.seqs.size(); i < plan_.rows.size(); ++i) add_padding(i);
  if (plan_.max_length > limits.max_len) {
    bad_argument("a row has ", plan_.max_length, " tokens, but max_len is ", limits.max_len);
  }
  if (plan_.tokens > limits.max_new_tokens) {
    bad_argument("the step has ", plan_.tokens, " new tokens, but max_new_tokens is ",
                 limits.max_new_tokens);
  }

  house_newcomers(step.seqs);
  for (RowDetail& detail : plan_.details) {
    int32_t home = plan_.rows[detail.row].home;
    send_changes(home ? step.seqs[detail.row] : nullptr, home, detail);
  }
  return plan_;
}

void TablePlanner::forget() {
  for (Home& home : homes_) home = {std::move(home.seq)};
  std::ranges::fill(rows_, Row{.pages = width});
}

// A row is brief if it decodes its last token, and the table lacks at most that token's page.
// Returns the first that is not. The loop calls nothing, so that its state stays in registers.
template <bool by_home>
size_t TablePlanner::add_brief_rows(std::span<Lease* const> seqs, auto tokens, size_t from) {
  const std::span table = rows_;
  RowPlan* plan = plan_.rows.data() + from;
  const int64_t ahead = plan_.tokens - from;  // of a row's number, its token's
  int64_t longest = plan_.max_length;
  size_t i = from;
  for (; i < seqs.size() && tokens[i] == 1; ++i, ++plan) {
    const Lease& seq = *seqs[i];
    if (by_home && seq.home >= table.size()) break;
    Row& row = table[by_home ? seq.home : i];
    const PageList& pages = seq.pages();
    const int32_t size = int32_t(pages.size());
    const int64_t length = seq.tokens();
    if (row.seq != &seq || row.cuts != pages.cuts() || row.first != pages.first() ||
        length <= seq.committed())
      break;
    int32_t what = RowPlan::kSamePage;
    if (size != row.pages) {
      if (size != row.pages + 1) break;
      what = RowPlan::kNewPage;
      row.last = pages[row.pages++];
      if (by_home) homes_[row.home].pages = size, homes_[row.home].committed = seq.committed();
    }
    plan->home = row.home, plan->query_offset = int32_t(ahead + i), plan->length = int32_t(length);
    plan->column = size - 1, plan->page = row.last, plan->detail = what;
    longest = std::max(longest, length);
  }
  plan_.tokens = ahead + i;
  plan_.max_length = longest;
  return i;
}

bool TablePlanner::is_at_home(const Lease& seq) const {
  return seq.home < homes_.size() && homes_[seq.home].seq.get() == &seq;
}

// Returns whether that changed its note.
bool TablePlanner::find_home(Lease& seq) {
  if (is_at_home(seq)) return false;
  auto found = home_of_.find(&seq);
  if (found == home_of_.end()) return false;
  seq.home = found->second;
  return true;
}

void TablePlanner::add_detail(const StepRequest& step, size_t row) {
  const Lease& seq = *step.seqs[row];
  int64_t count = step.tokens[row];
  if (count < 1) bad_row(row, seq, 0, count);
  int64_t start = step.starts ? step.starts[row] : seq.tokens() - count;
  if (!step.device_starts && (start < seq.committed() || start > seq.tokens() - count)) {
    bad_row(row, seq, start, count);
  }
  if (count > limits.max_new_tokens) {
    bad_argument("row ", row, " has ", count, " new tokens, but max_new_tokens is ",
                 limits.max_new_tokens);
  }
  plan_.rows[row] = {is_at_home(seq) ? int32_t(seq.home) : 0,
                     int32_t(plan_.tokens),
                     0,
                     0,
                     0,
                     int32_t(plan_.details.size())};
  plan_.tokens += count;
  plan_.details.push_back({int32_t(row), int32_t(start), int32_t(count), int32_t(seq.committed()),
                           int32_t(std::min(seq.tokens(), limits.max_len)), int32_t(plan_.indices),
                           0, 0, 0, 0, 0, 0, 0});
  if (limits.format == TableFormat::csr) plan_.indices += pool.pages_for(start + count);
  if (limits.format == TableFormat::tokens) plan_.indices += start + count;
  plan_.max_length = std::max(plan_.max_length, start + count);
  plan_.max_new = std::max(plan_.max_new, count);
}

void TablePlanner::add_padding(size_t row) {
  RowPlan& plan = plan_.rows[row] = {0, int32_t(plan_.tokens++), 1, 0, 0, RowPlan::kSamePage};
  if (limits.is_csr() || (limits.format == TableFormat::block_table && rows_[row].pages)) {
    plan.detail = int32_t(plan_.details.size());
    plan_.details.push_back(
        {int32_t(row), 0, 1, 0, 0, int32_t(plan_.indices), 0, 0, 0, 0, 0, 0, 0});
    plan_.indices += limits.is_csr();
  }
}

// They get the homes of spent leases. Unless the caller sees the homes, those of sequences that
// sit this step out will do too.
void TablePlanner::house_newcomers(std::span<Lease* const> seqs) {
  std::vector<int32_t> newcomers, vacant;
  for (const RowDetail& detail : plan_.details) {
    if (!plan_.rows[detail.row].home && size_t(detail.row) < seqs.size())
      newcomers.push_back(detail.row);
  }
  auto collect = [&](auto will_do) {
    for (int64_t left = limits.max_seqs; left-- && vacant.size() < newcomers.size();) {
      hand_ = hand_ == limits.max_seqs ? 1 : hand_ + 1;
      if (will_do(homes_[hand_].seq.get())) vacant.push_back(hand_);
    }
  };
  collect([](Lease* seq) { return !seq || seq->spent(); });
  if (vacant.size() < newcomers.size() && limits.format == TableFormat::rows) {
    bad_argument("a sequence keeps its row until it is released, and this step would make ",
                 limits.max_seqs + newcomers.size() - vacant.size(), " of them, but max_seqs is ",
                 limits.max_seqs);
  }
  if (vacant.size() < newcomers.size()) {
    uint64_t batch = pool.ledger->begin_batch();
    for (Lease* seq : seqs) pool.ledger->require_once(*seq, batch);
    collect([&](Lease* seq) { return seq && !seq->spent() && !Ledger::is_in(*seq, batch); });
  }
  for (size_t i = 0; i < newcomers.size(); ++i) {
    Lease* seq = seqs[newcomers[i]];
    plan_.rows[newcomers[i]].home = seq->home = home_of_[seq] = vacant[i];
    home_of_.erase(homes_[vacant[i]].seq.get());
    leave_row(homes_[vacant[i]]);
    homes_[vacant[i]] = {seq, seq->pages().cuts()};
  }
}

void TablePlanner::leave_row(Home& home) {
  if (home.row >= 0) rows_[std::exchange(home.row, -1)].seq = nullptr;
}

// `seq` is null for padding.
void TablePlanner::send_changes(const Lease* seq, int32_t at, RowDetail& detail) {
  int32_t place = limits.format == TableFormat::rows ? at : detail.row;
  const Row was = rows_[place];
  if (was.seq) leave_row(homes_[was.home]);
  rows_[place] = {};
  detail.write_to = was.pages;
  if (!seq) return;

  Home& home = homes_[at];
  leave_row(home);
  const PageList& list = seq->pages();
  int32_t pages = int32_t(std::min<int64_t>(list.size(), width)), first = int32_t(list.first());
  int32_t known = home.pages;
  if (home.cuts != list.cuts()) known = std::min<int64_t>(known, pool.pages_for(home.committed));
  bool stayed = was.seq == seq;
  detail.first = first;
  detail.pages = pages;
  detail.sent = std::max(known, first);
  detail.sent_offset = int32_t(plan_.pages.size());
  detail.clear_from = stayed ? was.first : first;
  detail.write_from = stayed ? detail.sent : 0;
  detail.write_to = std::max(pages, was.pages);
  if (detail.sent < pages) {
    Units sent = list.range(detail.sent, pages);
    plan_.pages.insert(plan_.pages.end(), sent.begin(), sent.end());
  }
  home = {std::move(home.seq), list.cuts(), seq->committed(), pages, place};
  rows_[place] = {seq, list.cuts(), at, first, pages, pages ? list.back() : 0};
}

}  // namespace kvpool::core
