// Flash attention forward, known to be right on an H100.
// Q, K, V and O are [batch * heads, seq, HEAD_DIM], 16-bit, contiguous; seq is arbitrary.
// No headers. ../workloads.py prepends the wgmma wrappers (wgmma_ss, wgmma_rs and their _init forms,
// which overwrite the accumulator) and sets the macros below.

// ---- problem and tile ----
#ifndef FP16
#define FP16 0  // 0: bf16, 1: fp16
#endif
#ifndef HEAD_DIM
#define HEAD_DIM 128  // 64 or 128
#endif
#ifndef CAUSAL
#define CAUSAL 0
#endif
#ifndef CONSUMERS
#define CONSUMERS 2  // consumer warpgroups, 64 query rows each
#endif
#ifndef BLOCK_N
#define BLOCK_N 128  // keys per step, a multiple of 16
#endif
// ---- data movement ----
#ifndef KV_STAGES
#define KV_STAGES 2
#endif
#ifndef Q_STAGES
#define Q_STAGES 2
#endif
#ifndef SPLIT_RINGS
#define SPLIT_RINGS 1  // 0: K and V of a step share one full and one empty barrier
#endif
#ifndef Q_IN_REGS
#define Q_IN_REGS 0  // 1: Q is read once per tile and is the register A operand of QK
#endif
#ifndef CLUSTER
#define CLUSTER 1  // 2: two blocks share K and V by multicast (non-causal, even row-tile count)
#endif
#ifndef TMA_STORE
#define TMA_STORE 1  // 0: each thread stores its accumulator pairs straight to global memory
#endif
#ifndef O_PANELS
#define O_PANELS (HEAD_DIM / 64)  // 64-column panels of O staged at once
#endif
// ---- loop schedule ----
#ifndef SETMAXNREG
#define SETMAXNREG 1
#endif
#ifndef PIPELINE
#define PIPELINE 2  // 0: textbook order; 1: QK(j) issued with PV(j-1); 2: also across tiles
#endif
#ifndef OVERLAP
#define OVERLAP 1  // 1: softmax(j) starts while PV(j-1) runs; 0: waits for both products
#endif
#ifndef WALL
#define WALL 1  // 1: a block boundary keeps ptxas from hoisting the PV wait over the softmax
#endif
#ifndef EARLY_EXPS
#define EARLY_EXPS 2  // eighths of the exponentials that come before the PV wait
#endif
#ifndef PINGPONG
#define PINGPONG 1  // consumers take turns at issuing products
#endif
#ifndef PASS_LATE
#define PASS_LATE 0  // 0: the turn ends once PV is issued; 1: once the row maxima are known
#endif
#ifndef RESCALE_LATE
#define RESCALE_LATE 0  // 0: O is rescaled at the end of a step; 1: between the next QK and PV
#endif
#ifndef MASKING
#define MASKING 2  // 0: every step; 1: uniform branch in one loop; 2: a second, masked loop
#endif
// ---- softmax ----
#ifndef FOLD_SCALE
#define FOLD_SCALE 1  // 1: exp2(fma(s, c, -m * c)); 0: scale, subtract, multiply by log2(e)
#endif
#ifndef DEFER_SUM
#define DEFER_SUM 1  // 1: row sums cross lanes once per tile; 0: once per step
#endif
#ifndef SKIP_RESCALE
#define SKIP_RESCALE 0  // 1: a warp keeps its old maxima until one is exceeded by 2^SKIP_SLACK
#endif
#ifndef SKIP_SLACK
#define SKIP_SLACK 8
#endif
// ---- tile order ----
#ifndef SCHEDULE
#define SCHEDULE 2  // 0: one block per tile; 1: persistent, fixed stride; 2: persistent, atomic
#endif
#ifndef LONGEST_FIRST
#define LONGEST_FIRST 1  // causal only: longest rows first within a group of heads
#endif
#ifndef CHECKED
#define CHECKED 0  // 1: a barrier wait that never ends traps
#endif

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A tile of R rows lies in shared memory as PANELS panels of R x 64 elements: 128-byte rows whose
// 16-byte chunk c is stored at chunk c ^ (row % 8). One TMA box fills one panel.
constexpr int BLOCK_M = 64 * CONSUMERS, WARPS = 4 * CONSUMERS, PANELS = HEAD_DIM / 64;
constexpr u32 Q_PANEL = BLOCK_M * 128, Q_BYTES = PANELS * Q_PANEL;
constexpr u32 KV_PANEL = BLOCK_N * 128, KV_BYTES = PANELS * KV_PANEL;
constexpr u32 O_PANEL = 16 * 128;  // O is staged per warp
constexpr u32 Q_AT = 0;
constexpr u32 K_AT = Q_AT + Q_STAGES * Q_BYTES;
constexpr u32 V_AT = K_AT + KV_STAGES * KV_BYTES;
constexpr u32 O_AT = V_AT + KV_STAGES * KV_BYTES;
constexpr u32 Q_BARS = O_AT + (TMA_STORE ? WARPS * O_PANELS * O_PANEL : 0);
constexpr u32 K_BARS = Q_BARS + 16 * Q_STAGES;
constexpr u32 V_BARS = K_BARS + 16 * KV_STAGES;
constexpr u32 TILE_AT = V_BARS + 16 * KV_STAGES;  // one Tile per Q slot
constexpr u32 SMEM_BYTES = TILE_AT + 8 * Q_STAGES;
constexpr int THREADS = 128 * (CONSUMERS + 1);
constexpr int PRODUCER_REGS = CONSUMERS == 2 ? 24 : 32;
constexpr int CONSUMER_REGS = CONSUMERS == 2 ? 240 : CONSUMERS == 3 ? 160 : 112;
constexpr bool EARLY_Q = Q_STAGES > 1 || Q_IN_REGS;  // the next Q can load while this tile runs
constexpr float LOG2E = 1.44269504089f;
static_assert(SMEM_BYTES <= 227 * 1024, "shared memory");
static_assert(CLUSTER == 1 || (!CAUSAL && SCHEDULE != 2 && SPLIT_RINGS), "pairs run in lockstep");
static_assert(SPLIT_RINGS || KV_STAGES > 1 || PIPELINE == 0, "a step holds K(j) and V(j-1) at once");
static_assert(PIPELINE < 2 || EARLY_Q, "the next Q must arrive before this tile ends");

// Read by the host: threads, shared bytes, tile rows, rows of a K or V box, persistent.
extern "C" {
__device__ u32 launch_facts[5] = {THREADS, SMEM_BYTES, BLOCK_M, BLOCK_N / CLUSTER, SCHEDULE != 0};
}

// ================================ PTX ================================

INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
// Tells ptxas that x is the same in all lanes, so what derives from it can sit in uniform registers.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

INLINE void mbar_init(u32 bar, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
INLINE void mbar_expect(u32 bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
INLINE void mbar_arrive_if(bool go, u32 bar) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(bar),
               "r"((u32)go)
               : "memory");
}
INLINE void mbar_arrive_at_if(bool go, u32 bar, u32 block_rank) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 a; setp.ne.u32 p, %1, 0; mapa.shared::cluster.u32 a, %0, %2;\n"
      "  @p mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(bar),
      "r"((u32)go), "r"(block_rank)
      : "memory");
}
INLINE void mbar_wait(u32 bar, u32 parity) {
#if CHECKED
  asm volatile(
      "{ .reg .pred p; .reg .b32 t0, t; mov.u32 t0, %%clock;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
      "  mov.u32 t, %%clock; sub.u32 t, t, t0; setp.lt.u32 p, t, 0x10000000; @p bra AGAIN;\n"
      "  trap;\n"
      "DONE: }" ::"r"(bar),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{ .reg .pred p;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(bar),
      "r"(parity)
      : "memory");
#endif
}

INLINE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
INLINE void tma_load(u32 to, const TensorMap& map, u32 bar, int col, int row, int head) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(bar), "r"(col), "r"(row), "r"(head)
      : "memory");
}
INLINE void tma_load_multicast(u32 to, const TensorMap& map, u32 bar, int col, int row, int head) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(bar), "r"(col), "r"(row), "r"(head), "h"((unsigned short)((1 << CLUSTER) - 1))
      : "memory");
}
INLINE void tma_store(const TensorMap& map, u32 from, int col, int row, int head) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map), "r"(from),
               "r"(col), "r"(row), "r"(head)
               : "memory");
}
INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
INLINE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Emits nothing. It keeps NVVM from moving arithmetic on these registers across a fence or a wait.
template <int N>
INLINE void pin(float (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N>
INLINE void pin(u32 (&x)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

// Matrix descriptor, 128-byte swizzle. Low word: address / 16 and, from bit 16, LBO / 16.
// High word: SBO / 16 (1024 bytes from one group of 8 rows to the next) and swizzle mode 1 at bit 30.
INLINE u32 desc_low(u32 address, u32 lbo) { return ((address & 0x3ffff) >> 4) | ((lbo >> 4) << 16); }
INLINE u64 desc(u32 low, u32 byte_offset) {
  u64 d;
  asm("mov.b64 %0, {%1, %2};" : "=l"(d) : "r"(low + (byte_offset >> 4)), "n"((1024 >> 4) | (1 << 30)));
  return d;
}

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE u32 pack(float low, float high) {
  u32 r;
  if (FP16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
// The four lanes of a quad hold one accumulator row between them.
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// ================================ shared by both roles ================================

// One side's position in a ring. Each slot has a full and an empty barrier.
template <u32 BARS, int STAGES>
struct Ring {
  u32 smem, count;
  INLINE u32 slot() const { return count % STAGES; }
  INLINE u32 full() const { return smem + BARS + 16 * slot(); }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void wait_full() const { mbar_wait(full(), count / STAGES & 1); }
  INLINE void wait_empty() const { mbar_wait(empty(), ~(count / STAGES) & 1); }  // lap 0 passes at once
};
typedef Ring<Q_BARS, Q_STAGES> QRing;
typedef Ring<K_BARS, KV_STAGES> KRing;
typedef Ring<SPLIT_RINGS ? V_BARS : K_BARS, KV_STAGES> VRing;

struct Params {
  TensorMap q, k, v, o;
  unsigned short* out;      // only for TMA_STORE=0
  u32* ticket;              // zero before the first launch; every launch leaves it at zero
  int seq, heads;           // heads counts batch * heads
  int head_group;           // heads whose K and V fit in L2 together
  float scale, scale_log2;  // positive; the second is scale * log2(e)
};

struct Tile {
  int head, row;
};  // head < 0: no more work

INLINE int step_count(const Params& a, Tile t) {
  return u32((CAUSAL ? min(t.row + BLOCK_M, a.seq) : a.seq) + BLOCK_N - 1) / BLOCK_N;
}

// ================================ producer: one thread ================================

struct Producer {
  const Params& a;
  u32 smem;
  QRing q;
  KRing k;
  VRing v;

  INLINE u32 row_tiles() const { return u32(a.seq + BLOCK_M - 1) / BLOCK_M; }

  INLINE Tile decode(u32 index) const {
    u32 rows = row_tiles();
    if (index >= rows * a.heads) return {-1, 0};
    if (!(CAUSAL && LONGEST_FIRST)) return {int(index / rows), int(index % rows * BLOCK_M)};
    u32 first = index / (rows * a.head_group) * a.head_group;
    u32 within = index - first * rows, width = min(a.head_group, a.heads - int(first));
    return {int(first + within % width), int((rows - 1 - within / width) * BLOCK_M)};
  }

  INLINE u32 next_index(u32 index) const {
    if (SCHEDULE == 0) return ~0u;
    if (SCHEDULE == 1) return index + gridDim.x;
    // One ticket is drawn per tile, so the wrapping increment ends the launch at zero.
    return gridDim.x + atomicInc(a.ticket, row_tiles() * a.heads - 1);
  }

  // The tile's coordinates travel in the Q slot; the consumers never see the schedule.
  INLINE void send_q(Tile t) {
    q.wait_empty();
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(smem + TILE_AT + 8 * q.slot()), "r"(t.head), "r"(t.row)
                 : "memory");
    mbar_expect(q.full(), t.head < 0 ? 0 : Q_BYTES);
    if (t.head >= 0) {
      UNROLL
      for (int p = 0; p < PANELS; ++p)
        tma_load(smem + Q_AT + q.slot() * Q_BYTES + p * Q_PANEL, a.q, q.full(), 64 * p, t.row, t.head);
    }
    ++q.count;
  }

  INLINE void load_kv(u32 to, const TensorMap& map, u32 bar, int step, int head) {
    int part = blockIdx.x % CLUSTER * (BLOCK_N / CLUSTER);  // the rows this block fetches for both
    UNROLL
    for (int p = 0; p < PANELS; ++p) {
      if (CLUSTER == 1) tma_load(to + p * KV_PANEL, map, bar, 64 * p, step * BLOCK_N, head);
      else tma_load_multicast(to + p * KV_PANEL + part * 128, map, bar, 64 * p, step * BLOCK_N + part, head);
    }
  }
  INLINE void send_k(int step, int head) {
    k.wait_empty();
    mbar_expect(k.full(), SPLIT_RINGS ? KV_BYTES : 2 * KV_BYTES);
    load_kv(smem + K_AT + k.slot() * KV_BYTES, a.k, k.full(), step, head);
    if (!SPLIT_RINGS) load_kv(smem + V_AT + k.slot() * KV_BYTES, a.v, k.full(), step, head);
    ++k.count;
  }
  INLINE void send_v(int step, int head) {
    if (!SPLIT_RINGS) return;
    v.wait_empty();
    mbar_expect(v.full(), KV_BYTES);
    load_kv(smem + V_AT + v.slot() * KV_BYTES, a.v, v.full(), step, head);
    ++v.count;
  }

  // Loads go out in the order in which the consumers want them: K(j+1) before V(j).
  INLINE void run() {
    u32 index = blockIdx.x;
    Tile tile = decode(index), next = tile;
    if (EARLY_Q) send_q(tile);
    while (tile.head >= 0) {
      int steps = step_count(a, tile);
      send_k(0, tile.head);
      if (!EARLY_Q) send_q(tile);
      _Pragma("unroll 1") for (int j = 0; j < steps; ++j) {
        if (PIPELINE == 0) send_v(j, tile.head);
        if (j + 1 < steps) send_k(j + 1, tile.head);
        if (PIPELINE != 0) send_v(j, tile.head);
        if (j == max(steps - 3, 0)) {
          next = decode(index = next_index(index));
          if (EARLY_Q) send_q(next);
        }
      }
      tile = next;
    }
    if (!EARLY_Q) send_q(tile);
    if (CLUSTER > 1) {  // stay resident until the other block's last arrivals have landed here
      for (int i = 0; i < KV_STAGES; ++i, ++v.count) v.wait_empty();
    }
  }
};

// ================================ consumer: one warpgroup, 64 rows ================================

// Accumulator element i of a thread is at row 16 * warp + lane / 4 + 8 * (i / 2 % 2),
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. So a thread has two rows, r = i / 2 % 2.
struct Consumer {
  const Params& a;
  u32 smem;
  int warp, lane;  // warp counts over all consumers
  QRing q;
  KRing k;
  VRing v;
  Tile tile;
  int steps, clear_steps;  // steps before clear_steps need no mask
  float s[BLOCK_N / 2], o[HEAD_DIM / 2];
  u32 p[BLOCK_N / 4], q_regs[HEAD_DIM / 4];
  float row_max[2], row_sum[2], step_sum[2], alpha[2];
  bool must_rescale;
  int o_started;  // 0: the next PV overwrites o, which therefore is never cleared

  INLINE int group() const { return warp >> 2; }

  // Named barrier 1 + g admits warpgroup g: 128 threads wait on it and the previous 128 arrive.
  INLINE void take_turn() {
    if (PINGPONG) asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory");
  }
  INLINE void pass_turn() {
    if (PINGPONG) asm volatile("bar.arrive %0, 256;" ::"r"(1 + u32(group() + 1) % CONSUMERS) : "memory");
  }

  // One lane per warp gives a slot back, after the wait that retires the warp's last read of it.
  INLINE void release(u32 bar) {
    if (CLUSTER == 1) mbar_arrive_if(lane == 0, bar);
    else mbar_arrive_at_if(lane < CLUSTER, bar, lane % CLUSTER);
  }
  INLINE void release_q_if(bool done) {
    mbar_arrive_if(done && lane == 0, q.empty());
    q.count += done;
  }
  INLINE void retire_qk(int j) {
    pin(s);
    if (SPLIT_RINGS) release(k.empty());
    ++k.count;
    if (!EARLY_Q) release_q_if(j == steps - 1);
  }
  INLINE void retire_pv() {
    pin(o);
    release(v.empty());
    ++v.count;
  }

  // This lane's address for ldmatrix or stmatrix .x4 on columns 16 * i .. 16 * i + 15 of 16 panel rows.
  INLINE u32 fragment_offset(int i) const { return lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16; }

  INLINE bool begin_tile() {
    q.wait_full();
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(tile.head), "=r"(tile.row)
                 : "r"(smem + TILE_AT + 8 * q.slot())
                 : "memory");
    tile = {uniform(tile.head), uniform(tile.row)};
    if (tile.head < 0) return false;
    steps = step_count(a, tile);
    clear_steps = MASKING == 0 ? 0 : min(steps, int(u32(CAUSAL ? tile.row + 64 * group() + 1 : a.seq) / BLOCK_N));
    if (Q_IN_REGS) {
      u32 rows = smem + Q_AT + q.slot() * Q_BYTES + warp * 16 * 128;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 16; ++i)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(q_regs[4 * i]), "=r"(q_regs[4 * i + 1]), "=r"(q_regs[4 * i + 2]), "=r"(q_regs[4 * i + 3])
                     : "r"(rows + i / 4 * Q_PANEL + fragment_offset(i % 4))
                     : "memory");
      __syncwarp();
      release_q_if(true);
    }
    return true;
  }

  // S = Q K^T. Both operands are K-major: 16 columns are 32 bytes, and four such slices are a panel.
  INLINE void issue_qk() {
    u32 qd = desc_low(smem + Q_AT + group() * 64 * 128, 0) + q.slot() * (Q_BYTES / 16);
    u32 kd = desc_low(smem + K_AT, 0) + k.slot() * (KV_BYTES / 16);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < HEAD_DIM / 16; ++i) {
      u64 left = desc(qd, i / 4 * Q_PANEL + i % 4 * 32), right = desc(kd, i / 4 * KV_PANEL + i % 4 * 32);
      if (Q_IN_REGS) i == 0 ? wgmma_rs_init<0>(s, q_regs, right) : wgmma_rs<0>(s, q_regs + 4 * i, right);
      else i == 0 ? wgmma_ss_init(s, left, right) : wgmma_ss(s, left, right);
    }
    wgmma_commit();
  }

  // O += P V. V is MN-major: 16 keys are 16 rows, and LBO leads to the next 64 output columns.
  INLINE void issue_pv() {
    if (SPLIT_RINGS) v.wait_full();
    if (PIPELINE && RESCALE_LATE) rescale_o();
    u32 vd = desc_low(smem + V_AT, KV_PANEL) + v.slot() * (KV_BYTES / 16);
    pin(o);
    pin(p);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < BLOCK_N / 16; ++i) wgmma_rs<1>(o, p + 4 * i, desc(vd, i * 16 * 128), i > 0 || o_started);
    wgmma_commit();
    o_started = 1;
  }

  INLINE void mask(int j) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      int last_key = CAUSAL ? tile.row + 16 * warp + lane / 4 + 8 * r : a.seq - 1;
      int limit = last_key - j * BLOCK_N - 2 * (lane % 4);
      UNROLL
      for (int i = 0; i < BLOCK_N / 2; ++i)
        if (i / 2 % 2 == r && 8 * (i / 4) + i % 2 > limit) s[i] = __int_as_float(0xff800000);
    }
  }

  // The softmax turns scores into weights in place and updates row_max, row_sum and alpha. It never
  // touches o or p, which a running PV owns. Step 0 shows key 0 to every row, so row_max is finite.
  INLINE float exponent_scale() const { return FOLD_SCALE ? a.scale_log2 : LOG2E; }
  template <bool FIRST>
  INLINE void update_max() {
    const float c = exponent_scale();
    if (!FOLD_SCALE) {
      UNROLL
      for (int i = 0; i < BLOCK_N / 2; ++i) s[i] = __fmul_rn(s[i], a.scale);
    }
    float top[2];
    UNROLL
    for (int i = 0; i < BLOCK_N / 2; ++i) {
      int r = i / 2 % 2;
      top[r] = i == 2 * r ? s[i] : fmaxf(top[r], s[i]);
    }

    must_rescale = !FIRST;
    if (SKIP_RESCALE && !FIRST)
      must_rescale = __any_sync(~0u, fmaxf(top[0] - row_max[0], top[1] - row_max[1]) * c > SKIP_SLACK);
    if (FIRST) {
      UNROLL
      for (int r = 0; r < 2; ++r) row_max[r] = quad_max(top[r]), row_sum[r] = 0, alpha[r] = 1;
    } else if (must_rescale) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        float raised = fmaxf(row_max[r], quad_max(top[r]));
        alpha[r] = exp2_fast((row_max[r] - raised) * c);
        row_max[r] = raised;
        row_sum[r] *= alpha[r];
      }
    }
    if (!DEFER_SUM) {
      UNROLL
      for (int r = 0; r < 2; ++r) step_sum[r] = 0;
    }
  }
  template <int FROM, int TO>
  INLINE void exponentiate() {
    const float c = exponent_scale();
    UNROLL
    for (int i = FROM; i < TO; ++i) {
      int r = i / 2 % 2;
      s[i] = exp2_fast(FOLD_SCALE ? fmaf(s[i], c, -row_max[r] * c) : (s[i] - row_max[r]) * c);
      (DEFER_SUM ? row_sum : step_sum)[r] += s[i];
    }
    if (!DEFER_SUM && FROM < TO && TO == BLOCK_N / 2) {
      UNROLL
      for (int r = 0; r < 2; ++r) row_sum[r] += quad_sum(step_sum[r]);
    }
    pin(s);
  }
  template <bool FIRST>
  INLINE void softmax() {
    update_max<FIRST>();
    exponentiate<0, BLOCK_N / 2>();
  }

  // The accumulator layout is the A operand layout: no shuffle, only pairwise conversion.
  INLINE void pack_p() {
    pin(s);
    UNROLL
    for (int i = 0; i < BLOCK_N / 4; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);
    pin(p);
  }

  // Volatile, so that NVVM leaves the products where they are written and in the same registers.
  INLINE void rescale_o() {
    if (SKIP_RESCALE && !must_rescale) return;
    UNROLL
    for (int i = 0; i < HEAD_DIM / 2; ++i) asm volatile("mul.rn.f32 %0, %0, %1;" : "+f"(o[i]) : "f"(alpha[i / 2 % 2]));
  }

  struct Finished {
    Tile tile;
    float sum[2];
  };  // what the epilogue needs, besides o
  INLINE Finished finished() const { return {tile, {row_sum[0], row_sum[1]}}; }

  // Each warp stores its own 16 rows, so the epilogue needs no barrier between warps.
  INLINE void store_o(Finished f) {
    o_started = 0;
    float inverse[2];
    UNROLL
    for (int r = 0; r < 2; ++r) inverse[r] = reciprocal(DEFER_SUM ? quad_sum(f.sum[r]) : f.sum[r]);
    auto pair = [&](int i) { return pack(o[2 * i] * inverse[i % 2], o[2 * i + 1] * inverse[i % 2]); };
    int row = f.tile.row + 16 * warp;
    if (!TMA_STORE) {
      row += lane / 4;
      u32* to = (u32*)(a.out + ((u64)f.tile.head * a.seq + row) * HEAD_DIM) + lane % 4;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; ++i)
        if (row + i % 2 * 8 < a.seq) to[i % 2 * 4 * HEAD_DIM + i / 2 * 4] = pair(i);
      return;
    }
    u32 stage = smem + O_AT + warp * O_PANELS * O_PANEL;
    UNROLL
    for (int first = 0; first < PANELS; first += O_PANELS) {
      tma_store_wait_read();
      __syncwarp();
      UNROLL
      for (int i = 0; i < 4 * O_PANELS; ++i) {
        int at = 16 * first + 4 * i;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(stage + i / 4 * O_PANEL +
                                                                                              fragment_offset(i % 4)),
                     "r"(pair(at)), "r"(pair(at + 1)), "r"(pair(at + 2)), "r"(pair(at + 3))
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (elect_one()) {
        UNROLL
        for (int i = 0; i < O_PANELS; ++i) tma_store(a.o, stage + i * O_PANEL, 64 * (first + i), row, f.tile.head);
        tma_store_commit();
      }
      __syncwarp();  // without it ptxas takes the whole tile loop for divergent
    }
  }

  enum Mask { NEVER, ALWAYS, IF_NEEDED };

  // PIPELINE=0: QK(j), softmax(j), PV(j), each waited for. A turn covers PV(j) and QK(j+1).
  template <bool FIRST, Mask MASK>
  INLINE void textbook_step(int j) {
    k.wait_full();
    if (FIRST) take_turn();
    issue_qk();
    pass_turn();
    wgmma_wait<0>();
    retire_qk(j);
    if (MASK == ALWAYS || (MASK == IF_NEEDED && j >= clear_steps)) mask(j);
    softmax<FIRST>();
    pack_p();
    if (!FIRST) rescale_o();
    take_turn();
    issue_pv();
    wgmma_wait<0>();
    retire_pv();
  }

  // The steady state: issues QK(j) and PV(j-1), then starts softmax(j) under the PV. The PV wait
  // stands where the PV is about done, so that the conversions and the rescaling, which need it,
  // fill the gaps between the remaining exponentials. With FIRST, the PV is the previous tile's last.
  template <bool FIRST, Mask MASK>
  INLINE void pipelined_step(int j) {
    k.wait_full();
    take_turn();
    issue_qk();
    issue_pv();
    if (!PASS_LATE) pass_turn();
    wgmma_wait<OVERLAP>();
    retire_qk(j);
    if (!OVERLAP) retire_pv();
    if (MASK == ALWAYS || (MASK == IF_NEEDED && j >= clear_steps)) mask(j);
    constexpr int EARLY = BLOCK_N / 2 * EARLY_EXPS / 8;
    update_max<FIRST>();
    if (PASS_LATE) pass_turn();
    exponentiate<0, EARLY>();
    if (OVERLAP) {
      if (WALL) v.wait_full();  // passes at once, but its loop ends the basic block
      wgmma_wait<0>();
      retire_pv();
    }
    exponentiate<EARLY, BLOCK_N / 2>();
    pack_p();
    if (!RESCALE_LATE && !FIRST) rescale_o();
  }
  INLINE void fill_pipeline() {  // step 0 with no PV to go with it
    k.wait_full();
    issue_qk();
    wgmma_wait<0>();
    retire_qk(0);
    if (clear_steps == 0) mask(0);
    softmax<true>();
    pack_p();
  }
  INLINE void drain_pipeline() {  // the last PV with no QK to go with it
    issue_pv();
    wgmma_wait<0>();
    retire_pv();
  }

  template <Mask MASK>
  INLINE void step_range(int from, int to) {
    _Pragma("unroll 1") for (int j = from; j < to; ++j) PIPELINE ? pipelined_step<false, MASK>(j)
                                                                 : textbook_step<false, MASK>(j);
  }
  INLINE void steps_after_first() {
    if (MASKING == 1) step_range<IF_NEEDED>(1, steps);
    if (MASKING == 2) step_range<NEVER>(1, clear_steps);
    if (MASKING != 1) step_range<ALWAYS>(max(clear_steps, 1), steps);
    if (EARLY_Q && !Q_IN_REGS) release_q_if(true);
  }

  INLINE void run() {
    if (group() == CONSUMERS - 1) pass_turn();  // warpgroup 0 goes first
#if PIPELINE == 0
    while (begin_tile()) {
      textbook_step<true, IF_NEEDED>(0);
      steps_after_first();
      pass_turn();
      store_o(finished());
    }
#elif PIPELINE == 1
    while (begin_tile()) {
      fill_pipeline();
      steps_after_first();
      drain_pipeline();
      store_o(finished());
    }
#else
    begin_tile();  // the grid is never larger than the tile count
    fill_pipeline();
    Finished previous;
    while (true) {
      steps_after_first();
      previous = finished();
      if (!begin_tile()) break;
      pipelined_step<true, IF_NEEDED>(0);
      store_o(previous);
    }
    drain_pipeline();
    store_o(previous);
#endif
    if (TMA_STORE) tma_store_wait_read();
  }
};

// ================================ kernel ================================

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        attention(const __grid_constant__ Params a) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 smem = (u32)__cvta_generic_to_shared(shared);
  const int warp = uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    if (CHECKED && smem % 1024) __trap();
    tma_prefetch_map(a.q), tma_prefetch_map(a.k), tma_prefetch_map(a.v);
    UNROLL
    for (u32 at = Q_BARS; at < TILE_AT; at += 16) {
      mbar_init(smem + at, 1);
      mbar_init(smem + at + 8, at < K_BARS ? WARPS : WARPS * CLUSTER);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");

  if (warp < 4) {
    if (SETMAXNREG) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGS));
    if (warp == 0 && elect_one()) Producer{a, smem, {smem, 0}, {smem, 0}, {smem, 0}}.run();
  } else {
    if (SETMAXNREG) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGS));
    Consumer{a, smem, warp - 4, int(threadIdx.x % 32), {smem, 0}, {smem, 0}, {smem, 0}}.run();
  }
}
