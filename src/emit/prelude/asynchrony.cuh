// Roles, barriers, and the units that work while threads do not: the copy engines and wgmma.
// HK_BOUNDED_WAITS makes a wait trap after some seconds.

namespace hk {

struct Grid {
  i32 extent[3];
  i32 first[3];  // of this part of the grid. Along x it is always 0
};

struct alignas(128) TensorMap {
  u64 opaque[16];
};

extern __shared__ __align__(1024) u8 shared_memory[];
HK_FN u32 shared(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

HK_FN i32 lane() { return threadIdx.x % 32; }
HK_FN i32 own_warp() { return threadIdx.x / 32; }
// The shuffle tells ptxas that the value is uniform, so that descriptors stay in uniform registers.
HK_FN i32 warp(int first) {
  const i32 number = __shfl_sync(0xffffffff, threadIdx.x / 32, 0) - first;
  __builtin_assume(number >= 0 && number < 32);
  return number;
}

HK_FN bool elect() {
#if __CUDA_ARCH__ >= 900
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
#else
  return lane() == 0;
#endif
}

template <int kCount, bool kGrow>
HK_FN void set_registers() {
  if constexpr (kGrow) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

HK_FN void await_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

HK_FN void launch_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Barriers

// One register: the lap's parity is the top bit of the slot, which falls off when that is multiplied by a size.
template <int kSlots>
struct Cursor {
  static constexpr u32 kOddLap = 1U << 31;
  u32 place = 0;

  HK_FN u32 slot() const { return place; }
  HK_FN u32 lap() const { return place >> 31; }
  HK_FN void advance() { place = (place & ~kOddLap) == kSlots - 1 ? ~place & kOddLap : place + 1; }
};

// Of two slots. It advances in one instruction, and the C++ compiler merges those that keep pace. But it may also keep
// the slot and the lap in registers of their own.
struct Toggle {
  u32 count = 0;

  HK_FN u32 slot() const { return count % 2; }
  HK_FN u32 lap() const { return count / 2 % 2; }
  HK_FN void advance() { ++count; }
};

template <int kSlots, int kArrivals>
HK_FN void init_barriers(u32 ring) {
  HK_FOR(i, kSlots) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(ring + 8 * i), "n"(kArrivals) : "memory");
}

HK_FN bool has_completed(u32 barrier, u32 parity) {
  u32 done;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

// brkpt assembles to the same instruction as trap, but with a trap ptxas ignores the registers of setmaxnreg.
HK_FN void trap_if(bool condition) {
  if (condition) asm volatile("brkpt;");
}

HK_FN void await_barrier(u32 barrier, u32 parity) {
#ifdef HK_BOUNDED_WAITS
  for (const i64 start = clock64(); !has_completed(barrier, parity);) trap_if(clock64() - start > 4000000000);
#else
  while (!has_completed(barrier, parity)) {
  }
#endif
}

HK_FN void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }
HK_FN void arrive(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same place in that block of the cluster.
HK_FN u32 in_block(u32 address, i32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A release at the cluster's scope would become a fence of all memory. This arrival only says that reads are over.
HK_FN void arrive_at(u32 barrier, i32 rank) {
  asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
               :
               : "r"(barrier), "r"(rank)
               : "memory");
}

HK_FN void signal_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
HK_FN void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
HK_FN void sync_cluster() {
  signal_cluster();
  await_cluster();
}

template <int kBarrier, int kWarps>
HK_FN void sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(32 * kWarps) : "memory");
}
template <int kWarps>
HK_FN void signal(i32 number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(32 * kWarps) : "memory");
}
template <int kWarps>
HK_FN void await_signal(i32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(32 * kWarps) : "memory");
}
HK_FN void sync_warp() { __syncwarp(); }

HK_FN void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
HK_FN void fence_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
HK_FN void fence_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// ---- Copies

template <int kCount, int kWidth, class Offset, class Element>
HK_FN void store_async(u32 slot, Offset offset, Element element, u32 barrier, i32 rank) {
#define HK_STORE_ASYNC "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  constexpr int kBytes = kWidth * sizeof(element(0));
  barrier = in_block(barrier, rank);
  HK_FOR(run, kCount / kWidth) {
    const u32 address = in_block(slot, rank) + offset(run);
    const auto w = words<kWidth>(element, run * kWidth);
    if constexpr (kBytes == 16) {
      asm volatile(HK_STORE_ASYNC ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address), "r"(barrier), "r"(w.at[0]),
                   "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3])
                   : "memory");
    } else if constexpr (kBytes == 8) {
      asm volatile(HK_STORE_ASYNC ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(address), "r"(barrier), "r"(w.at[0]),
                   "r"(w.at[1])
                   : "memory");
    } else {
      asm volatile(HK_STORE_ASYNC ".b32 [%0], %2, [%1];" ::"r"(address), "r"(barrier), "r"(w.at[0]) : "memory");
    }
  }
#undef HK_STORE_ASYNC
}

namespace text {
inline constexpr char kCacheHint[] = ".L2::cache_hint", kPolicy[] = ", policy", kInL2[] = ".cg", kInL1[] = ".ca";
}

HK_FN void prefetch(const TensorMap& map) {
  if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

HK_FN void fence_tensor_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

// One instruction of any rank. The operands are %0 the map, %1 the tile, %2 the barrier, and then the coordinates.
#define HK_BULK_RANK(rank, list, head, modifiers, before, after)                                                     \
  if constexpr (sizeof...(coordinates) == rank)                                                                      \
    asm volatile("{ .reg .b64 policy; mov.b64 policy, %8; " head ".tensor." #rank "d" modifiers "%9" before          \
                 " [%0, {" list "}]" after "%10; }" ::"l"(&map),                                                     \
                 "r"(tile), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),                \
                 "l"(cache_policy<kFlags>()), HK_IF(kFlags & kEvicts, kCacheHint), HK_IF(kFlags & kEvicts, kPolicy), \
                 "h"(blocks)                                                                                         \
                 : "memory");
#define HK_BULK(head, modifiers, before, after)                     \
  const i32 at[5] = {coordinates...};                               \
  HK_BULK_RANK(1, "%3", head, modifiers, before, after)             \
  HK_BULK_RANK(2, "%3, %4", head, modifiers, before, after)         \
  HK_BULK_RANK(3, "%3, %4, %5", head, modifiers, before, after)     \
  HK_BULK_RANK(4, "%3, %4, %5, %6", head, modifiers, before, after) \
  HK_BULK_RANK(5, "%3, %4, %5, %6, %7", head, modifiers, before, after)

template <int kGroup, int kFlags, class... Coordinates>
HK_FN void tma_load(const TensorMap& map, u32 slot, i32 offset, u32 barrier, Coordinates... coordinates) {
  const u32 tile = slot + offset;
  const u16 blocks = 0;
#if __CUDA_ARCH__ >= 1200  // where the cluster's form is a call into the driver
  HK_BULK("cp.async.bulk", ".shared::cta.global.mbarrier::complete_tx::bytes", " [%1],", ", [%2]")
#else
  if constexpr (kGroup == 2) {
    barrier = in_block(barrier, 0);
    HK_BULK("cp.async.bulk", ".cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes", " [%1],", ", [%2]")
  } else {
    HK_BULK("cp.async.bulk", ".shared::cluster.global.mbarrier::complete_tx::bytes", " [%1],", ", [%2]")
  }
#endif
}

template <int kBlocks, int kFlags, class... Coordinates>
HK_FN void multicast(const TensorMap& map, u32 slot, i32 offset, u32 barrier, Coordinates... coordinates) {
  const u32 tile = slot + offset;
  const u16 blocks = (1 << kBlocks) - 1;
  HK_BULK("cp.async.bulk", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster", " [%1],",
          ", [%2], %11")
}

template <int kFlags, class... Coordinates>
HK_FN void tma_store(const TensorMap& map, u32 slot, i32 offset, Coordinates... coordinates) {
  const u32 tile = slot + offset;
  const u32 barrier = 0;
  const u16 blocks = 0;
  if constexpr (kFlags & kAdd) {
    HK_BULK("cp.reduce.async.bulk", ".global.shared::cta.add.bulk_group", "", ", [%1]")
  } else {
    HK_BULK("cp.async.bulk", ".global.shared::cta.bulk_group", "", ", [%1]")
  }
}

template <class... Coordinates>
HK_FN void tma_prefetch(const TensorMap& map, Coordinates... coordinates) {
  constexpr int kFlags = 0;
  const u32 tile = 0, barrier = 0;
  const u16 blocks = 0;
  HK_BULK("cp.async.bulk.prefetch", ".L2.global", "", "")
}

HK_FN void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int kPending, bool kRead>
HK_FN void tma_wait() {
  if constexpr (kRead) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  else asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// It takes no cache policy: with one, ptxas 13.0 can make an illegal instruction.
template <int kBytes>
HK_FN void copy_run(u32 to, const void* from, int live_bytes) {
  asm volatile("cp.async%4.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(__cvta_generic_to_global(from)),
               "n"(kBytes), "r"(live_bytes), "C"(kBytes == 16 ? +text::kInL2 : +text::kInL1)
               : "memory");
}

template <int kCount, int kBytes, bool kIsChecked, int kUnroll, class T, class Offset, class Source, class Live>
HK_FN void copy_async(u32 slot, Offset offset, const T* base, Source source, Live live) {
  constexpr int kWidth = kBytes / sizeof(T);
  const auto start = [&](int run) { return reinterpret_cast<const T*>(reinterpret_cast<u64>(base) + source(run)); };
  if constexpr (kIsChecked && kUnroll == 0) {  // one branch for all runs, where all are aligned and live
    u32 bits = 0;
    bool are_live = true;
    HK_FOR(run, kCount) bits |= u32(u64(start(run)));
    HK_FOR(i, kCount * kWidth) are_live &= live(i);
    if (__builtin_expect(are_live && bits % kBytes == 0, true)) {
      HK_FOR(run, kCount) copy_run<kBytes>(slot + offset(run), start(run), kBytes);
      return;
    }
  }
  HK_FOR_BY(kUnroll, run, kCount) {
    const T* from = start(run);
    if constexpr (!kIsChecked) {
      copy_run<kBytes>(slot + offset(run), from, live(run));
    } else if (moves_at_once<kWidth, kChecked>(from, live, run)) {
      copy_run<kBytes>(slot + offset(run), from, kBytes);
    } else {
      store_shared<kWidth, kWidth>(slot + offset(run), EACH(0), EACH(live(run * kWidth + i) ? from[i] : T()));
    }
  }
}

HK_FN void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
HK_FN void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- wgmma

// A place in shared memory, as the descriptor of an operand names it.
HK_FN u32 descriptor_start(u32 address) { return (address & 0x3ffff) / 16; }

HK_FN void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HK_FN void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// ptxas hoists a wait to the top of its basic block. This loop is never entered, but ptxas cannot know, and ends the
// block. Each wall needs a test of its own, or passing one would prove the others idle.
template <int kNumber>
HK_FN void wall() {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, %1; @!p bra.uni E; W: nanosleep.u32 0; bra.uni W; E: }" ::"r"(bytes),
               "n"(2 * kNumber + 1)
               : "memory");
}
// Reads every register of the tile, under a wall's test, which never passes.
template <int kNumber, class T, int kCount>
HK_FN void mention(const Tile<T, kCount>& tile) {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  if (bytes != 2 * kNumber + 1) return;
  HK_FOR(i, int(sizeof(tile.cells) / sizeof(tile.cells[0]))) {
    if constexpr (kSame<T, tf32>) asm volatile("nanosleep.u32 %0;" ::"r"(tile.cells[i].bits));
    else asm volatile("nanosleep.u32 %0;" ::"r"(tile.cells[i]));
  }
}
template <int kPending>
HK_FN void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace hk
