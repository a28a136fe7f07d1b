#include "emit/emit.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "emit/calls.hpp"
#include "emit/file_names.hpp"
#include "emit/foreign.hpp"
#include "emit/prelude.hpp"
#include "emit/tensor_cores.hpp"
#include "emit/tensor_memory.hpp"
#include "emit/tile_ptx.hpp"
#include "emit/webs.hpp"
#include "ir/access.hpp"
#include "ir/inserter.hpp"
#include "target/target.hpp"

namespace hocket {
namespace {

constexpr std::size_t kLongestEntry = 512;

class Emitter {
 public:
  explicit Emitter(const Kernel& kernel)
      : kernel_(kernel), expressions_(*kernel.body), named_(*kernel.body, expressions_), tiles_(named_, expressions_) {}

  std::string run(bool bounded_waits) {
    const std::string head = signature();
    if (!named_.declarations().empty()) line(fmt::format("asm volatile(\"{}\");", named_.declarations()));
    statements(*kernel_.body);
    return fmt::format("{}{}{}{}{}{} {{\n{}}}\n", bounded_waits ? "#define HK_BOUNDED_WAITS\n" : "", prelude(),
                       tensor_memory_definitions(kernel_), foreign_declarations(kernel_), tensor_cores_.definitions(),
                       head, text_);
  }

 private:
  std::string signature() {
    std::vector<std::string> parameters;
    for (const Value* parameter : kernel_.body->arguments.all()) {
      parameters.push_back(fmt::format("{} {}", cpp_type(parameter->type), expressions_.declare(parameter)));
    }
    grid_ = expressions_.temporary("grid");
    parameters.push_back("hk::Grid " + grid_);
    for (const Op* map : all_ops(*kernel_.body, Opcode::TensorMap)) {
      const char* type =
          map->attributes.has("list") ? "const hk::TensorMap* " : "const __grid_constant__ hk::TensorMap ";
      parameters.push_back(type + expressions_.declare(map->result()));
    }
    const std::int64_t cluster = kernel_.attributes.integer("cluster", 1);
    return fmt::format("extern \"C\" __global__ void {}__launch_bounds__({}, {}) {}(\n    {})",
                       cluster > 1 ? fmt::format("__cluster_dims__({}, 1, 1) ", cluster) : "",
                       kLanes * kernel_.attributes.integer("warps"), kernel_.attributes.integer("blocks_per_sm", 1),
                       entry_name(kernel_), fmt::join(parameters, ",\n    "));
  }

  void line(const std::string& text, const Location& location = {}) {
    if (location.known()) {
      text_ += fmt::format("#line {}{}\n", location.line,
                           location.file == file_ ? "" : " " + string_literal(file_for_nvrtc(location.file)));
      file_ = location.file;
    }
    text_ += std::string(2 * depth_, ' ') + text + "\n";
  }

  void block(const std::string& head, const Location& location, const std::function<void()>& body) {
    line(head + " {", location);
    ++depth_;
    body();
    --depth_;
    line("}");
  }

  // Continues the block that was just closed.
  void otherwise(const std::string& head, const std::function<void()>& body) {
    text_.resize(text_.size() - (2 * depth_) - 2);
    block("} else" + head, {}, body);
  }

  void statements(const Region& region) {
    for (const Op& op : region.ops) {
      if (op.is(Opcode::Yield) || (op.results.size() == 1 && expressions_.is_written_out(op.result()))) continue;
      switch (op.opcode) {
        case Opcode::TensorMap:
          if (!op.attributes.has("list")) line(fmt::format("hk::prefetch({});", expressions_.element(op.result())));
          break;
        case Opcode::Role: role(op); break;
        case Opcode::If: branch(op); break;
        case Opcode::For:
        case Opcode::While: loop(op); break;
        case Opcode::Wall: line(fmt::format("hk::wall<{}>();", walls_++), op.location); break;
        case Opcode::Join: join(op); break;
        case Opcode::Pin: pin(op); break;
        case Opcode::MmaFence:
          if (fenced_by(op) == nullptr) call(op);
          break;
        case Opcode::MmaCommit:
          if (op.position == region.ops.begin() || !commits_itself(*std::prev(op.position))) call(op);
          break;
        case Opcode::MmaSync:
        case Opcode::Wgmma: product(op); break;
        default: call(op);
      }
      for (const Value* result : op.results.all()) copy_for_cpp(result, op.location);
    }
  }

  // In the kernel's own text, since a call with a lambda would take longer to compile.
  void fill(const Op& op) {
    const Type& type = op.result()->type;
    const std::string element = expressions_.computed(op, "i");
    line(fmt::format("{0} {1}; HK_FOR(i, {2}) {1}.set(i, {3});", cpp_type(type), expressions_.declare(op.result()),
                     type.size(), element),
         op.location);
  }

  void call(const Op& op) {
    if (op.has(kElementwise) && !expressions_.is_used(op.result())) return;
    if (op.results.size() == 1 && is_named(op.result())) return line(tiles_.computing(op), op.location);
    if (op.is(Opcode::StoreMatrices) && named_.takes_names(op, 2)) return line(tiles_.storing(op), op.location);
    if (Expressions::is_by_element(op) && expressions_.is_a_loop(op)) return fill(op);
    const std::string text = call_for(op, expressions_, grid_);
    if (op.results.size() == 0 || !expressions_.is_used(op.result())) return line(text + ";", op.location);
    const Type& type = op.result()->type;
    const std::string declared = type.is_scalar() ? cpp_type(type) : "auto";
    line(fmt::format("{} {} = {};", declared, expressions_.declare(op.result()), text), op.location);
  }

  // A variable for the result that starts out as the first operand.
  std::string in_place(const Op& op) {
    if (const std::string* variable = expressions_.reusable(op.operands[0], op)) {
      expressions_.alias(op.result(), *variable);
      return *variable;
    }
    const std::string initial = expressions_.whole(op.operands[0]);
    const std::string& variable = expressions_.declare(op.result());
    line(fmt::format("auto {} = {};", variable, initial), op.location);
    return variable;
  }

  void product(const Op& op) {
    if (is_named(op.result()) && !overwrites_all(op)) move_in(op.result(), op.operands[0], op.location);
    const std::string text =
        tensor_cores_.statement(op, is_named(op.result()) ? "" : in_place(op), expressions_, named_);
    if (limit_of(op) == nullptr) return line(text, op.location);
    block(fmt::format("if ({})", expressions_.element(limit_of(op))), op.location,
          [&] { line(commits_itself(op) ? text + " hk::mma_commit();" : text, op.location); });
    if (commits_itself(op)) otherwise("", [&] { line("hk::mma_fence(); hk::mma_commit();", op.location); });
  }

  // On both sides of its branch. For a commit after the branch, ptxas would add an instruction to the product.
  static bool commits_itself(const Op& op) {
    return limit_of(op) != nullptr && std::next(op.position)->is(Opcode::MmaCommit);
  }

  [[nodiscard]] bool is_named(const Value* value) const { return named_.stem_of(value) != nullptr; }

  // A named tile takes the place of `value`.
  void move_in(const Value* tile, const Value* value, const Location& location) {
    const std::string& stem = *named_.stem_of(tile);
    if (!is_named(value) || *named_.stem_of(value) != stem) line(tiles_.moving_in(stem, value), location);
  }

  void copy_for_cpp(const Value* value, const Location& location) {
    if (is_named(value) && named_.is_read_by_cpp(value))
      line(tiles_.moving_out(expressions_.declare(value), value), location);
  }

  // A product that comes in one statement with its fence needs no help to keep its operands before that. But
  // without it, a sum that a loop starts from a constant may be set twice.
  void pin(const Op& op) {
    if (is_named(op.result())) return move_in(op.result(), op.operands[0], op.location);
    const std::string variable = in_place(op);
    const auto next = std::find_if(op.position, op.parent->ops.end(), [](const Op& each) {
      return !each.is(Opcode::Pin) && (each.has(kReads | kWrites | kEffect) || !each.regions.empty());
    });
    const Op* product = next != op.parent->ops.end() ? fenced_by(*next) : nullptr;
    const Values sources = incoming(op.operands[0]);
    if (product == nullptr || expressions_.only_user(op.result()) != product ||
        std::ranges::any_of(sources, splat_constant))
      line(fmt::format("hk::pin({});", variable), op.location);
  }

  void join(const Op& op) {
    const std::string& variable = expressions_.declare(op.result());
    line(fmt::format("{} {};", cpp_type(op.result()->type), variable));
    std::int64_t first = 0;
    for (const Value* part : op.operands) {
      const std::int64_t together = per_cell(part->dtype());
      const std::optional<std::string> cell = first % together == 0 ? expressions_.cell(part) : std::nullopt;
      line(cell ? fmt::format("HK_FOR(i, {}) {}.cells[{} + i] = {};", part->type.size() / together, variable,
                              first / together, *cell)
                : fmt::format("hk::fill<{}>({}, {}, {});", part->type.size(), variable, first, expressions_.each(part)),
           op.location);
      first += part->type.size();
    }
  }

  // Assigns all at once: a later value may be computed from an earlier variable. A named tile has no variable.
  void assign(const std::vector<std::string>& variables, const Op& yield) {
    std::vector<std::pair<std::string, std::string>> changes;
    for (std::size_t i = 0; i < variables.size(); ++i) {
      if (variables[i].empty()) {
        move_in(successor(yield, static_cast<int>(i)), yield.operands[i], yield.location);
        continue;
      }
      std::string value = expressions_.whole(yield.operands[i]);
      if (value != variables[i]) changes.emplace_back(variables[i], std::move(value));
    }
    for (std::size_t i = 1; i < changes.size() && Loop::matches(*yield.parent->parent); ++i) {
      const std::string next = expressions_.temporary("next_" + changes[i].first);
      line(fmt::format("auto {} = {};", next, std::exchange(changes[i].second, next)), yield.location);
    }
    for (const auto& [variable, value] : changes) line(fmt::format("{} = {};", variable, value), yield.location);
  }

  void branch(const Op& op) {
    std::vector<std::string> variables;
    for (const Value* result : op.results.all()) {
      variables.push_back(is_named(result) ? "" : expressions_.declare(result));
      if (!is_named(result)) line(fmt::format("{} {};", cpp_type(result->type), variables.back()));
    }
    const auto side = [&](const Region& region) {
      statements(region);
      assign(variables, region.yield());
    };
    block(fmt::format("if ({})", expressions_.element(op.operands[0])), op.location, [&] { side(*op.regions[0]); });
    if (op.regions[1]->ops.size() > 1 || !variables.empty()) otherwise("", [&] { side(*op.regions[1]); });
  }

  // ptxas 13.0 takes registers that only one wgmma reads for free once it has ended, even if the loop's next step will
  // read them again. It keeps them if anything else reads them too.
  void mention_left_operands(const Op& loop) {
    std::set<const Value*> seen;
    for (const Op* product : all_ops(loop.body(), Opcode::Wgmma)) {
      const Value* left = product->operands[1];
      while (left->made_by(Opcode::Pin) != nullptr) left = left->op->operands[0];
      if (left->type.rank() == 0 || loop.body().encloses(left->scope()) || !seen.insert(left).second) continue;
      const std::string tile = named_.is_in_ptx(left) ? expressions_.temporary("left") : expressions_.whole(left);
      if (named_.is_in_ptx(left)) line(tiles_.moving_out(tile, left), loop.location);
      line(fmt::format("hk::mention<{}>({});", walls_++, tile), loop.location);
    }
  }

  void loop(const Op& op) {
    mention_left_operands(op);
    const Loop parts(*op.position);
    std::vector<std::string> variables;
    const auto start = [&](const std::string& variable, const Value* initial) {
      line(fmt::format("{} {} = {};", cpp_type(initial->type), variables.emplace_back(variable),
                       expressions_.whole(initial)),
           op.location);
    };
    if (op.is(Opcode::While)) start(expressions_.temporary("again"), op.operands[0]);
    for (int i = 0; i < parts.carried(); ++i) {
      if (is_named(parts.argument(i))) {
        move_in(parts.argument(i), parts.initial(i), op.location);
        variables.emplace_back();
      } else {
        start(expressions_.declare(parts.argument(i)), parts.initial(i));
        expressions_.alias(op.results[i], variables.back());
      }
    }
    // Unrolling a loop of products costs registers, and can make ptxas serialize them.
    const auto waits = [](const Op& inner) { return inner.is(Opcode::AwaitBarrier) || inner.is(Opcode::Sync); };
    if (op.attributes.has("unroll") || contains(op, waits))
      line(fmt::format("#pragma unroll {}", op.attributes.integer("unroll", 1)));
    block(op.is(Opcode::While) ? fmt::format("while ({})", variables[0]) : for_head(op), op.location, [&] {
      for (const Value* argument : op.body().arguments.all()) copy_for_cpp(argument, op.location);
      statements(op.body());
      assign(variables, op.body().yield());
    });
  }

  std::string for_head(const Op& op) {
    const std::string& counter = expressions_.declare(op.body().arguments[0]);
    const std::string stop = expressions_.element(op.operands[1]);
    const std::string next =
        constant_integer(op.operands[2]) == 1
            ? "++" + counter
            : fmt::format("{0} = hk::step_toward({1}, {0}, {2})", counter, stop, expressions_.element(op.operands[2]));
    return fmt::format("for ({0} {1} = {2}; {1} < {3}; {4})", cpp_type(op.operands[0]->type), counter,
                       expressions_.element(op.operands[0]), stop, next);
  }

  // setmaxnreg takes effect only if the roles are the branches of one if-else chain.
  void role(const Op& op) {
    const std::int64_t first = op.attributes.integer("first_warp");
    const std::int64_t end = first + op.attributes.integer("warps");
    const bool is_last = end == kernel_.attributes.integer("warps");
    const auto named_body = [&] {
      line("// role " + string_literal(op.attributes.text("name")));
      statements(op.body());
    };
    const std::string test = fmt::format("if (hk::warp(0) < {})", end);
    if (first == 0 && is_last) return statements(op.body());
    if (first == 0) return block(test, op.location, named_body);
    otherwise(is_last ? "" : " " + test, named_body);
  }

  const Kernel& kernel_;
  Expressions expressions_;
  NamedTiles named_;
  TilePtx tiles_;
  TensorCores tensor_cores_;
  std::string grid_;
  std::string file_;
  std::string text_;
  std::size_t depth_ = 1;
  int walls_ = 0;
};

}  // namespace

std::string emit_cuda(const Kernel& machine, bool bounded_waits) { return Emitter(machine).run(bounded_waits); }

// Profilers show it, and generated kernels may differ only at the end of a long name.
std::string entry_name(const Kernel& kernel) { return "hocket_" + identifier_from(kernel.name, kLongestEntry); }

}  // namespace hocket
