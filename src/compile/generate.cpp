#include "compile/generate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "compile/describe.hpp"
#include "compile/environment.hpp"
#include "compile/review.hpp"
#include "emit/emit.hpp"
#include "explicit/loans.hpp"
#include "ir/rewrite.hpp"
#include "ir/text.hpp"
#include "ir/verify.hpp"
#include "lower/fill_gaps.hpp"
#include "lower/lower.hpp"
#include "profile/add_probes.hpp"
#include "schedule/hints.hpp"
#include "schedule/schedule.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

// One way of compiling a kernel: the passes, and what they share.
class Pipeline {
 public:
  Pipeline(Kernel kernel, const Target& target, const Schedule& schedule, Remarks remarks)
      : kernel(std::move(kernel)),
        remarks(std::move(remarks)),
        target_(target),
        schedule_(schedule),
        is_explicit_(this->kernel.level == kTemporal) {}

  // From tile IR to temporal IR.
  void schedule() {
    run("adapt-products");
    if (schedule_.specialize && !is_explicit_) shape_loops();
    run("fuse-multiplies");
    if (is_explicit_) return run("remove-idle-guards");
    if (schedule_.specialize) run("start-loads-early");
    const bool has_producer = !all_ops(*kernel.body, Opcode::LoadAsync).empty();
    if (schedule_.relay && has_producer && schedule_.warps <= 2 * kWarpsPerGroup) run("relay-operands");
    if (schedule_.persistent && has_producer) run("add-block-loop");
    run("start-products-early");  // while the program is still one, so that releases can follow the waits
    if (schedule_.turns && has_producer && schedule_.warps > kWarpsPerGroup) run("add-turns");
    run("partition");
    if (!schedule_.persistent || !has_producer) return;
    if (schedule_.ping_pong) run("add-ping-pong");
    if (schedule_.cluster > 1) run("add-clusters");
  }

  // From temporal IR to machine IR, unless that needs more shared memory than there is.
  bool lower() {
    const std::int64_t spare = deepen_rings_to_fit();
    kernel.attributes.set("blocks_per_sm", blocks_per_sm_);
    scheduled = std::make_shared<const Kernel>(clone(kernel));
    run("lower");
    run("simplify");
    run("plan-shared");
    run("trade-registers");
    run("fill-waits");
    if (schedule_.defer_stores) run("defer-stores");
    schedule_.cluster = static_cast<int>(kernel.attributes.integer("cluster", 1));
    review_hints(*scheduled, schedule_, is_explicit_, remarks);
    return spare >= 0;
  }

  void run(std::string_view name) {
    const std::map<std::string_view, std::function<void()>> passes{
        {"simplify", [&] { simplify(kernel); }},
        {"fold-accesses", [&] { fold_accesses(kernel); }},
        {"expand-pieces", [&] { expand_pieces(kernel); }},
        {"adapt-products", [&] { adapt_products(kernel, schedule_, target_); }},
        {"swap-skinny-operands", [&] { swap_skinny_operands(kernel, target_, remarks); }},
        {"regroup-sums", [&] { regroup_sums(kernel, schedule_, target_); }},
        {"relay-operands", [&] { relay_operands(kernel, schedule_, target_, remarks); }},
        {"defer-sums", [&] { defer_sums(kernel, remarks); }},
        {"guard-masks", [&] { guard_masks(kernel); }},
        {"rotate-loops", [&] { rotate_loops(kernel, schedule_, target_, remarks); }},
        {"split-loops", [&] { split_loops(kernel, remarks); }},
        {"fold-scales", [&] { fold_scales(kernel); }},
        {"add-turns", [&] { add_turns(kernel, remarks); }},
        {"fuse-multiplies", [&] { fuse_multiplies(kernel); }},
        {"start-loads-early", [&] { start_loads_early(kernel, remarks); }},
        {"add-block-loop", [&] { add_block_loop(kernel, target_, remarks); }},
        {"start-products-early", [&] { start_products_early(kernel, schedule_, target_); }},
        {"partition", [&] { partition(kernel, schedule_); }},
        {"add-ping-pong", [&] { add_ping_pong(kernel, remarks); }},
        {"add-clusters", [&] { add_clusters(kernel, schedule_); }},
        {"remove-idle-guards", [&] { remove_idle_guards(kernel); }},
        {"lower", [&] { kernel = hocket::lower(kernel, target_, remarks).machine; }},
        {"plan-shared", [&] { plan_shared(kernel); }},
        {"trade-registers", [&] { trade_registers(kernel, target_); }},
        {"fill-waits", [&] { fill_waits(kernel); }},
        {"defer-stores", [&] { schedule_.defer_stores = defer_stores(kernel, remarks); }},
    };
    const auto found = passes.find(name);
    if (found == passes.end()) {
      std::string known;
      for (const auto& pass : passes) known += fmt::format("{}{}", known.empty() ? "" : ", ", pass.first);
      throw Error(ErrorKind::Value, {}, fmt::format("there is no pass named '{}'", name), "the passes are " + known);
    }
    found->second();
    if (!variable("HOCKET_DUMP_IR").empty()) fmt::print(stderr, "// after {}\n{}\n", name, print(kernel));
    verify(kernel);
  }

  Kernel kernel;
  Remarks remarks;
  std::shared_ptr<const Kernel> scheduled;

 private:
  void shape_loops() {
    run("regroup-sums");
    run("defer-sums");
    run("guard-masks");  // before rotating, so that the first step, which is peeled off, can skip its mask too
    if (schedule_.rotate && schedule_.overlap_products && target_.hopper) run("rotate-loops");
    run("split-loops");
    run("fold-scales");  // once no mask stands between a scale and its reduction
    run("simplify");
  }

  // Only the lowering knows what else needs shared memory, so it runs once on trial. Returns the bytes that were spare.
  std::int64_t deepen_rings_to_fit() {
    Remarks unheard;
    Lowered trial = hocket::lower(kernel, target_, unheard);
    remove_dead_code(trial.machine);
    plan_shared(trial.machine);
    const std::int64_t fixed = trial.machine.attributes.integer("shared_bytes");
    const auto spare = [&](int blocks) { return target_.shared_bytes_each(blocks) - fixed; };
    std::int64_t one_more_each = 0;
    for (const std::int64_t bytes : trial.slot_bytes) one_more_each += is_explicit_ ? 0 : bytes;
    const bool has_relay = !is_explicit_ && all_ops(*kernel.body, Opcode::Role).size() > 2;
    if (spare(schedule_.blocks_per_sm) >= one_more_each && !has_relay) blocks_per_sm_ = schedule_.blocks_per_sm;
    if (!is_explicit_) deepen_rings(kernel, schedule_, trial.slot_bytes, spare(blocks_per_sm_));
    return spare(1);
  }

  const Target& target_;
  Schedule schedule_;
  bool is_explicit_;  // the user has written the roles
  int blocks_per_sm_ = 1;
};

// The next simpler schedule, which needs less shared memory. False if there is none.
bool retreat(Schedule& schedule, const Kernel& kernel, Remarks& remarks) {
  if (!schedule.specialize) return false;
  if (schedule.relay && all_ops(*kernel.body, Opcode::Role).size() > 2) {
    schedule.relay = false;
    remarks.fell_back(kernel.location, "no relay: its slots do not fit in shared memory; use smaller tiles");
  } else if (schedule.overlap_products) {
    schedule.overlap_products = false;
    remarks.fell_back(kernel.location,
                      "steps do not overlap: two slots of each ring do not fit in shared memory; use smaller tiles");
  } else {
    schedule.specialize = false;
    remarks.fell_back(kernel.location,
                      "no roles: the loaded tiles do not fit in shared memory together; use smaller tiles");
  }
  return true;
}

Generated finish(Kernel machine, Remarks remarks, const Review& review, const CompileOptions& options) {
  Generated generated = describe(machine, std::move(remarks));
  generated.report.verdict = review.verdict.name();
  generated.report.warnings = review.warnings;
  if (options.probe_events > 0) generated.probes = add_probes(machine, options.probe_events);
  generated.cuda = emit_cuda(machine, options.bounded_waits || !review.is_proved());
  generated.machine = std::make_shared<Kernel>(std::move(machine));
  return generated;
}

}  // namespace

Generated generate(const Kernel& kernel, const CompileOptions& options) {
  Review review(kernel);
  if (kernel.level == kMachine) return finish(clone(kernel), {}, review, options);
  const Target& target = target_named(options.target);
  Pipeline tidy(clone(kernel), target, {}, {});
  note_decoded_products(tidy.kernel, tidy.remarks);
  if (kernel.level == kTile) tidy.run("swap-skinny-operands");
  for (const char* pass : {"simplify", "expand-pieces", "simplify", "fold-accesses"}) tidy.run(pass);

  Schedule schedule = kernel.level == kTile ? choose_schedule(tidy.kernel, target, tidy.remarks) : Schedule{};
  schedule = apply_hints(tidy.kernel, target, schedule);
  while (true) {
    Pipeline attempt(clone(tidy.kernel), target, schedule, tidy.remarks);
    attempt.schedule();
    if (!attempt.lower()) {
      if (!retreat(schedule, attempt.kernel, tidy.remarks)) refuse_for_shared_memory(attempt.kernel, target);
    } else if (review.accepts(attempt.kernel, schedule.specialize)) {
      Generated generated = finish(std::move(attempt.kernel), std::move(attempt.remarks), review, options);
      generated.scheduled = attempt.scheduled;
      return generated;
    } else {
      tidy.remarks.fell_back(review.verdict.location, "no roles: the checker did not prove their protocol");
      schedule.specialize = false;
    }
  }
}

void run_pass(Kernel& kernel, std::string_view name, const CompileOptions& options) {
  const Target& target = target_named(options.target);
  Remarks remarks;
  const Schedule schedule = choose_schedule(kernel, target, remarks);
  Pipeline pipeline(std::move(kernel), target, schedule, {});
  pipeline.run(name);
  kernel = std::move(pipeline.kernel);
}

}  // namespace hocket
