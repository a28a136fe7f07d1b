#include "lower/exchanges.hpp"

#include <algorithm>

#include "analysis/dependence.hpp"

namespace hocket {
namespace {

constexpr std::int64_t kWidestSend = 16;  // bytes

// st.async has no narrow elements.
DType sent_as(DType dtype) { return bit_width(dtype) >= 32 ? dtype : is_float(dtype) ? DType::F32 : DType::I32; }

// Lengthens an axis by as much of `extent` as the lanes that are replicas can hold. Gives the factor that is left.
std::int64_t deal_to_replicas(Layout& layout, int axis, std::int64_t extent) {
  const std::vector<PlacedDigit> digits = layout.digits();
  for (std::int64_t stride = 1; stride < kLanes && extent % 2 == 0; stride *= 2) {
    const auto takes_it = [&](const Digit& digit) { return digit.owner == Owner::Lane && digit.stride == stride; };
    if (std::ranges::any_of(digits, takes_it)) continue;
    layout.append(axis, 2, Owner::Lane, stride);
    extent /= 2;
  }
  return extent;
}

// A vector with an element for each thread that is no replica, in the order of lanes and warps.
Layout holders_of(const Layout& layout) {
  std::vector<Digit> digits;
  for (const Digit& digit : layout.digits()) {
    if (digit.owner != Owner::Register) digits.push_back(digit);
  }
  std::ranges::sort(digits, {}, [](const Digit& digit) { return std::pair(digit.owner, digit.stride); });
  return {{digits}};
}

}  // namespace

// The lanes that hold one element send it to different ranks, and then read different elements.
void Exchanges::all_gather(Values& tiles, Layout& layout, int axis, std::int64_t ranks) {
  const std::int64_t own = layout.shape()[axis];
  Layout senders = layout;
  senders.axes.emplace_back();
  const std::int64_t rounds = deal_to_replicas(senders, layout.rank(), ranks);
  Layout gathered = layout.collapsed(axis);
  const std::int64_t rest = deal_to_replicas(gathered, axis, own * ranks);
  gathered.append(axis, rest, Owner::Register, gathered.registers());

  std::vector<std::pair<std::int64_t, SharedLayout>> places;
  std::int64_t bytes = 0;
  std::int64_t end = 0;
  for (const Value* tile : tiles) {
    const SharedLayout shared = SharedLayout::dense(Type::tile(sent_as(tile->dtype()), gathered.shape()), axis);
    places.emplace_back(end, shared);
    bytes += shared.tile.bytes();
    end += shared.bytes;
  }
  const Inbox inbox = open(end, bytes, ranks);

  thread_.when(thread_.is_first(senders), [&] {
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const auto& [start, shared] = places[i];
      Value* first = thread_.apply(Opcode::Mul, own_rank(ranks), own * shared.strides[axis]);
      Value* offsets = shared_offsets(thread_, {inbox.slot, thread_.apply(Opcode::Add, first, start), shared}, layout);
      for (std::int64_t round = 0; round < rounds; ++round) {
        Value* rank =
            thread_.apply(Opcode::Add, thread_.own_coordinate(senders, layout.rank()), round * ranks / rounds);
        send(inbox, rank, offsets, tiles[i], layout.registers(), 1);
      }
    }
  });
  await_full(inbox);
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const auto& [start, shared] = places[i];
    tiles[i] =
        thread_.cast(read_shared(thread_, {inbox.slot, thread_.i32(start), shared}, gathered), tiles[i]->dtype());
  }
  close(inbox);
  layout = gathered;
}

// A thread sends its places of each part to the same thread of that part's rank, so neither side needs a layout in
// shared memory. An inbox has a section for each other rank, in which the threads' runs lie side by side.
Exchanges::Delivery Exchanges::send_parts(const Op& op) {
  const std::int64_t ranks = op.attributes.integer("cluster");
  const Layout layout = role_.layouts.at(op);
  const DType dtype = sent_as(op.operands[0]->dtype());
  Value* whole = thread_.cast(role_.get_all(op.operands[0], operand_layout(op, layout).value_or(layout)), dtype);
  const std::int64_t count = layout.registers();
  const std::int64_t width = std::min(kWidestSend / byte_width(dtype), power_of_two_in(count));
  const Layout holders = holders_of(layout);
  const std::int64_t run_bytes = width * byte_width(dtype);
  const std::int64_t row_bytes = holders.shape()[0] * run_bytes;
  const std::int64_t section_bytes = count / width * row_bytes;
  const Inbox inbox = open((ranks - 1) * section_bytes, (ranks - 1) * section_bytes, ranks);

  Value* rank = own_rank(ranks);
  Value* first = thread_.apply(Opcode::Mul, thread_.own_coordinate(holders, 0), run_bytes);
  const auto start_of_runs = [=, this](Value* sender, Value* receiver) {
    Value* skips = thread_.cast(thread_.apply(Opcode::Lt, {receiver, sender}), DType::I32);
    return thread_.add(first, thread_.apply(Opcode::Mul, thread_.apply(Opcode::Sub, {sender, skips}), section_bytes));
  };
  const std::int64_t pitch = op.attributes.has("axis") ? count : 0;  // of the ranks' parts, among the registers
  const auto registers = [whole, this](std::int64_t from, std::int64_t length) {
    return thread_.spread(thread_.take(whole, length, [&](std::int64_t i) { return from + i; }), length);
  };
  for (std::int64_t run = 0; run < count / width; ++run) {  // a run for each rank in turn, so that all are kept busy
    for (std::int64_t other = 0; other < ranks; ++other) {
      Value* offset = thread_.apply(Opcode::Add, start_of_runs(rank, thread_.i32(other)), run * row_bytes);
      thread_.when(thread_.both(thread_.is_first(layout), thread_.apply(Opcode::Ne, rank, other)), [&] {
        send(inbox, thread_.i32(other), offset, registers((other * pitch) + (run * width), width), width, width);
      });
    }
  }

  const auto receive = [=, this](std::int64_t other) {
    const auto received = [&] {
      Value* rows = thread_.list(DType::I32, count / width, [&](std::int64_t run) { return run * row_bytes; });
      Value* offsets = thread_.add(start_of_runs(thread_.i32(other), rank), rows);
      return Values{thread_.value(Opcode::LoadShared, {inbox.slot, offsets}, Thread::registers(dtype, count),
                                  {{"count", count}, {"width", width}})};
    };
    const auto kept = [&] { return Values{registers(other * pitch, count)}; };
    return thread_.branch(thread_.apply(Opcode::Eq, rank, other), kept, received).result();
  };
  return {inbox, receive};
}

Value* Exchanges::reduce_scatter(const Op& op) {
  const auto [inbox, receive] = send_parts(op);
  await_full(inbox);
  Value* sum = receive(0);
  for (std::int64_t other = 1; other < inbox.ranks; ++other) sum = thread_.add(sum, receive(other));
  close(inbox);
  return thread_.cast(sum, op.result()->dtype());
}

Values Exchanges::all_to_all(const Op& op) {
  for (auto next = op.position; next->is(Opcode::AllToAll) && !sent_.contains(&*next); ++next)
    sent_.emplace(&*next, send_parts(*next));
  const auto& [inbox, receive] = sent_.at(&op);
  await_full(inbox);
  Values parts;
  for (const Value* part : op.results.all()) parts.push_back(thread_.cast(receive(part->index), part->dtype()));
  close(inbox);
  return parts;
}

// The last arrivals need a block to arrive at.
void Exchanges::drain() {
  for (const Inbox& inbox : inboxes_) await_empty(inbox);
}

Exchanges::Inbox Exchanges::open(std::int64_t size, std::int64_t bytes, std::int64_t ranks) {
  KernelContext& kernel = role_.kernel;
  Op& start = *thread_.lane()->op;
  if (inboxes_.empty() && !kernel.has_channels) {
    Op* outermost = ancestor_in(*start.parent, thread_.region().parent);
    (outermost != nullptr ? Inserter::before(*outermost) : Inserter(thread_)).op(Opcode::AwaitCluster);
  }
  kernel.declarations.location = thread_.location;
  const bool repeats = is_in_loop(thread_.region());
  const Inbox inbox{ranks, thread_.slot({kernel.declare_buffer("inbox", 1, size, 128)}),
                    kernel.declare_barriers("inbox_full", 1, 1),
                    repeats ? kernel.declare_barriers("inbox_empty", 1, ranks * thread_.warps()) : nullptr,
                    Inserter::after(start).value(Opcode::Cursor, {}, Type::of(Kind::Cursor), {{"slots", 1}})};
  inbox.cursor->name = "inbox_at";
  inboxes_.push_back(inbox);
  await_empty(inbox);
  thread_.when(thread_.is_first(Layout{}),
               [&] { thread_.op(Opcode::Arrive, {thread_.slot({inbox.full})}, {}, {{"bytes", bytes}}); });
  return inbox;
}

void Exchanges::send(const Inbox& inbox, Value* rank, Value* offsets, Value* registers, std::int64_t count,
                     std::int64_t width) {
  Value* sent = thread_.cast(registers, sent_as(registers->dtype()));
  thread_.op(Opcode::StoreAsync, {inbox.slot, offsets, sent, thread_.slot({inbox.full}), rank}, {},
             {{"count", count}, {"width", width}});
}

void Exchanges::await_full(const Inbox& inbox) { thread_.op(Opcode::AwaitBarrier, {inbox.full, inbox.cursor}); }

void Exchanges::await_empty(const Inbox& inbox) {
  if (inbox.empty != nullptr) thread_.op(Opcode::AwaitBarrier, {inbox.empty, inbox.cursor}, {}, {{"previous_lap", 1}});
}

void Exchanges::close(const Inbox& inbox) {
  if (inbox.empty == nullptr) return;
  thread_.op(Opcode::SyncWarp);
  thread_.arrive_for_warp(thread_.slot({inbox.empty}), inbox.ranks);
  thread_.op(Opcode::Advance, {inbox.cursor});
}

Value* Exchanges::own_rank(std::int64_t ranks) {
  return thread_.value(Opcode::ClusterRank, {}, Type::scalar(DType::I32), {{"cluster", ranks}});
}

}  // namespace hocket
