// The probes of `hocket profile`. profile/probe_plan.hpp describes the words that they write.
//
// Every thread runs them and one thread records. They have no branch, so that warps stay converged for wgmma, and no
// load, so that they never wait for memory.

namespace hk {

struct Probes {
  u64* track;
  bool records;
  u32 next_event;
  u32 since;
};

HK_FN u32 cycles() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now)::"memory");
  return now;
}

HK_FN u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

#define HK_RECORD(instruction, condition, word, value)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction ".u64 [%1], %2; }" ::"r"(u32(condition)), \
               "l"(word), "l"(u64(value)))

HK_FN Probes start_probes(u64* pointer, u32 track, bool records, u32 block, u32 first_event) {
  const Probes probes{reinterpret_cast<u64*>(__cvta_generic_to_global(pointer + track)), records, first_event,
                      cycles()};
  HK_RECORD("st.global", records, probes.track, u64(probes.since) << 32 | block);
  HK_RECORD("st.global", records, probes.track + 1, nanoseconds());
  return probes;
}

// Probes slow the products beside them, so one add writes either the event or, with no room for that, the total.
HK_FN void probe(Probes& probes, u32 total, u32 end_of_events) {
  const u32 now = cycles();
  const bool has_room = probes.next_event < end_of_events;
  HK_RECORD("red.global.add", probes.records, probes.track + (has_room ? probes.next_event : total),
            has_room ? u64(now) << 32 | total : 1ull << 38 | (now - probes.since));
  ++probes.next_event;
  probes.since = now;
}

HK_FN void stop_probes(const Probes& probes) {
  HK_RECORD("st.global", probes.records, probes.track + 2, nanoseconds());
}

}  // namespace hk
