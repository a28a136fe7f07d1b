#include "analysis/memory.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "analysis/dependence.hpp"
#include "analysis/index.hpp"
#include "analysis/lists.hpp"
#include "analysis/offsets.hpp"
#include "ir/access.hpp"
#include "ir/rewrite.hpp"

namespace hocket {

std::set<std::int64_t> alias_classes(const Kernel& kernel, Value* pointer) {
  std::set<std::int64_t> classes;
  std::unordered_set<const Value*> seen;
  for (Values pending{pointer}; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (kernel.is_parameter(value)) {
      classes.insert(kernel.promises[value->index].integer("alias"));
    } else if (const Op* cast = value->made_by(Opcode::ToPointer)) {
      classes.insert(cast->attributes.integer("alias"));
    } else {
      for (Value* source : value->made_by(Opcode::Select) != nullptr ? value->op->operands : incoming(value)) {
        if (source->type.kind == Kind::Pointer) pending.push_back(source);
      }
    }
  }
  return classes;
}

namespace {

// Whether each run of a store gives an element to the same thread: its tiles then coincide or are disjoint.
bool keeps_owners(const Op& op, const Facts& facts, const Op& loop) {
  const Access access(op);
  const auto steady = [&](const Value* part) { return !loop.body().encloses(part->scope()); };
  if (!std::ranges::all_of(access.view.op->operands, steady)) return false;
  for (int k = 0; k < access.rank(); ++k) {
    const std::int64_t extent = access.tile_axis(k) < 0 ? 1 : access.tile().shape[access.tile_axis(k)];
    if (!access.index(k)->type.is_scalar() || facts.divisor(access.index(k)) % extent != 0) return false;
  }
  return true;
}

// Whether the tiles of two accesses to one view lie side by side along some axis.
bool lie_apart(const Access& a, const Access& b, Indices& indices) {
  if (a.view.op->operands != b.view.op->operands) return false;
  const auto side = [](const Access& access, int k) {
    return access.tile_axis(k) < 0 ? 1 : access.tile().shape[access.tile_axis(k)];
  };
  for (int k = 0; k < a.rank(); ++k) {
    if (!a.index(k)->type.is_scalar() || !b.index(k)->type.is_scalar() || a.index(k)->dtype() != DType::I32) continue;
    const std::optional<std::int64_t> gap = (*indices.of(b.index(k)) - *indices.of(a.index(k))).constant();
    if (gap && *gap > -kAnyDivisor && *gap < kAnyDivisor && (*gap >= side(a, k) || -*gap >= side(b, k))) return true;
  }
  return false;
}

// Where the elements lie past the view's base, modulo 2^32.
std::optional<Affine> offsets_of(const Access& access, Indices& indices) {
  Affine offsets;
  for (int k = 0; k < access.rank(); ++k) {
    std::optional<Affine> index = indices.of(access.index(k));
    if (!index) return std::nullopt;
    if (access.tile_axis(k) >= 0) index = *index + Affine::coordinate(access.tile_axis(k));
    offsets = offsets + ((*index + *indices.of(access.view.origin(k))) * *indices.of(access.view.stride(k)));
  }
  return offsets;
}

// Whether both go to one line of neighbouring places, in the same order.
bool go_to_one_line(const Access& a, const Access& b, const Facts& facts) {
  const Shape shape = a.tile().shape;
  if (a.rank() != 1 || a.view.op->operands != b.view.op->operands || a.index(0) != b.index(0) ||
      a.tile_axis(0) != b.tile_axis(0) || shape != b.tile().shape || constant_integer(a.view.stride(0)) != 1)
    return false;
  if (a.tile_axis(0) >= 0) return a.index(0)->type.is_scalar() && shape[a.tile_axis(0)] == product(shape);
  const std::optional<Offsets> offsets = Offsets::of(a.index(0), facts);
  if (!offsets || !offsets->unclamped.empty() || offsets->index.axes().size() != 1) return false;
  const int axis = static_cast<int>(offsets->index.axes()[0]);
  return offsets->index.stride(axis).constant() == 1 && shape[axis] == product(shape);
}

// Whether two accesses keep to different parts of each period of some power of two, as the parts of one record do.
// With a `loop`, the first was made in any earlier step of it.
bool interleave(const Access& a, const Access& b, const Op* loop, const Facts& facts, Indices& indices) {
  const std::optional<Affine> first = a.view.base() == b.view.base() ? offsets_of(a, indices) : std::nullopt;
  const std::optional<Affine> second = first ? offsets_of(b, indices) : std::nullopt;
  if (!second) return false;
  std::int64_t gap = 0;
  Affine unknown;
  const Affine distance = second->start() - first->start();
  for (const Monomial& term : distance.terms) {
    if (term.factors.empty()) gap = term.coefficient;
    if (!term.factors.empty()) unknown.terms.push_back(term);
  }
  const auto changes = [&](const Value* x) { return loop != nullptr && loop->body().encloses(x->scope()); };
  std::ranges::copy_if(first->terms, std::back_inserter(unknown.terms),
                       [&](const Monomial& term) { return std::ranges::any_of(term.factors, changes); });

  // An axis either lengthens a part, or goes from one period to another.
  return std::ranges::any_of(std::array<std::int64_t, 2>{1, kAnyDivisor}, [&](std::int64_t longest_stride) {
    std::int64_t period = unknown.divisor(facts);
    const auto span_of = [&](const Affine& offsets, const Shape& shape) {
      Wide span = 0;
      for (const std::int64_t axis : offsets.axes()) {
        const Affine stride = offsets.stride(static_cast<int>(axis));
        if (const std::int64_t step = stride.constant().value_or(0); step > 0 && step <= longest_stride) {
          span += Wide{step} * (shape[axis] - 1);
        } else {
          period = std::min(period, stride.divisor(facts));
        }
      }
      return span;
    };
    const Wide before = span_of(*first, a.tile().shape);
    const Wide after = span_of(*second, b.tile().shape);
    return (gap & (period - 1)) > before && (gap & (period - 1)) + after < period;
  });
}

}  // namespace

bool acquires(const Op& op) { return op.attributes.text("order").starts_with("acq"); }
bool releases(const Op& op) {
  return op.attributes.text("order") == "release" || op.attributes.text("order") == "acq_rel";
}

Memory::Memory(const Kernel& kernel) : stores_keep_owners_(kernel.attributes.has("stores_keep_owners")) {
  const Uses uses(*kernel.body);
  bool acquired = false;
  for (Op* op : all_ops(*kernel.body)) {
    acquired = acquired || (Loop::matches(*op) && contains(*op, acquires));
    if (acquired) after_acquire_.insert(op);
    acquired = acquired || acquires(*op);
    awaits_previous_grid_ |= op->is(Opcode::AwaitPreviousGrid);
    if (!Access::matches(*op)) continue;

    const Classes& classes = classes_[op] = alias_classes(kernel, Access(*op).view.base());
    if (op->has(kWrites)) written_.insert(classes.begin(), classes.end());
    const bool only_adds_up =
        op->is(Opcode::Atomic) && uses.of(op->result()).empty() && !acquires(*op) && !releases(*op);
    if (only_adds_up && op->attributes.text("op") == "add") sums_.insert(op);
    if (Access(*op).is_weak() || only_adds_up) continue;
    if (communication_ == nullptr) communication_ = op;
    const bool draws = op->is(Opcode::Atomic) && op->attributes.text("op") == "add" && op->result()->type.is_scalar() &&
                       op->attributes.text("order") == "relaxed" && !is_in_loop(*op->parent);
    if (waiting_ == nullptr && !draws) waiting_ = op;
  }
}

bool Memory::may_be_written(const Op& access) const {
  return std::ranges::any_of(classes_.at(&access), [&](std::int64_t id) { return written_.contains(id); });
}

bool Memory::may_meet(const Op& first, const Op& second) const {
  return std::ranges::any_of(classes_.at(&first), [&](std::int64_t id) { return classes_.at(&second).contains(id); });
}

// The accesses that some thread may have made since the threads last met. A loop is walked once, starting with all of
// its own accesses pending, which covers every earlier iteration.
class Memory::Pending {
 public:
  Pending(const Memory& memory, const Facts& facts, Indices& indices, const OwnerTest& share_owners,
          std::unordered_set<const Op*>& points)
      : memory_(&memory), facts_(&facts), indices_(&indices), share_owners_(&share_owners), points_(&points) {}

  void walk(Region& region) {
    for (Op& op : region.ops) {
      if (Access::matches(op)) {
        if (conflicts(op)) meet(op);
        add(op, nullptr, true);
      } else if (op.is(Opcode::Blocks)) {
        Pending(*this).walk(op.body());  // blocks are not ordered with each other
        add_all(op.body(), nullptr);
      } else if (Loop::matches(op)) {
        add_all(op.body(), &op);
        Pending(*this).walk(op.body());
      } else if (op.is(Opcode::If)) {
        Pending other(*this);
        other.walk(*op.regions[1]);
        walk(*op.regions[0]);
        merge(other);
      }
    }
  }

 private:
  static constexpr std::size_t kMostWrites = 64;  // that are told apart

  // With a loop around it, if it was made in an earlier step of that, when its indices had other values.
  using Write = std::pair<const Op*, const Op*>;

  [[nodiscard]] bool may_meet(const Write& write, const Op& op) const {
    const auto& [earlier, loop] = write;
    const bool is_by_same_thread = loop != nullptr && earlier == &op && op.is(Opcode::Store) &&
                                   (memory_->stores_keep_owners_ || keeps_owners(op, *facts_, *loop));
    return !is_by_same_thread && (loop != nullptr || !lie_apart(Access(*earlier), Access(op), *indices_)) &&
           !interleave(Access(*earlier), Access(op), loop, *facts_, *indices_);
  }

  [[nodiscard]] bool overwrites_own(const Op* load, const Op& op) const {
    return load != nullptr && load->is(Opcode::Load) && op.is(Opcode::Store) && load->parent == op.parent &&
           *share_owners_ && go_to_one_line(Access(*load), Access(op), *facts_) && (*share_owners_)(*load, op);
  }

  void meet(const Op& op) {
    points_->insert(&op);
    *this = Pending(*memory_, *facts_, *indices_, *share_owners_, *points_);
  }

  // `loop`, if given, is one around the op, and the op is pending from its earlier iterations.
  void add(const Op& op, const Op* loop, bool is_this_run = false) {
    acquired_ |= acquires(op);
    for (const std::int64_t id : memory_->classes_.at(&op)) {
      if (!op.has(kWrites)) {
        const auto [entry, is_first] = read_.try_emplace(id, is_this_run ? &op : nullptr);
        if (!is_first) entry->second = nullptr;
      } else if (memory_->sums_.contains(&op)) {
        summed_.insert(id);
      } else {
        written_[id].insert({&op, loop});
      }
    }
  }

  void add_all(Region& region, const Op* loop) {
    for (const Op* op : all_ops(region)) {
      if (Access::matches(*op)) add(*op, loop);
    }
  }

  void merge(const Pending& other) {
    acquired_ |= other.acquired_;
    for (const auto& [id, load] : other.read_) {
      if (const Op*& own = read_.try_emplace(id, load).first->second; own != load) own = nullptr;
    }
    summed_.insert(other.summed_.begin(), other.summed_.end());
    for (const auto& [id, writes] : other.written_) written_[id].insert(writes.begin(), writes.end());
  }

  [[nodiscard]] bool conflicts(const Op& op) const {
    if (acquired_ || (releases(op) && !(read_.empty() && written_.empty() && summed_.empty()))) return true;
    return std::ranges::any_of(memory_->classes_.at(&op), [&](std::int64_t id) {
      if (summed_.contains(id) && !memory_->sums_.contains(&op)) return true;
      const auto meets = [&](const Write& write) { return may_meet(write, op); };
      return (written_.contains(id) &&
              (written_.at(id).size() > kMostWrites || std::ranges::any_of(written_.at(id), meets))) ||
             (op.has(kWrites) && read_.contains(id) && !overwrites_own(read_.at(id), op));
    });
  }

  const Memory* memory_;
  const Facts* facts_;
  Indices* indices_;
  const OwnerTest* share_owners_;
  std::unordered_set<const Op*>* points_;
  std::map<std::int64_t, const Op*> read_;  // with the only load of each class, if that has run just once
  Classes summed_;
  std::map<std::int64_t, std::set<Write>> written_;  // for each class
  bool acquired_ = false;
};

std::unordered_set<const Op*> Memory::meeting_points(Region& region, const Facts& facts,
                                                     const OwnerTest& share_owners) const {
  std::unordered_set<const Op*> points;
  Indices indices([](const Value*) { return false; });
  Pending(*this, facts, indices, share_owners, points).walk(region);
  return points;
}

std::string array_name(const Kernel& kernel, const Op& access) {
  const Value* base = Access(access).view.base();
  const auto quoted = [&](const Value* x) {
    return "`" + std::string(kernel.promises[x->index].text("array", x->name)) + "`";
  };
  if (const std::optional<RecordWord> address = record_word(kernel, base))
    return "an array of " + quoted(address->list);
  return kernel.is_parameter(base) ? quoted(base) : "an array";
}

}  // namespace hocket
