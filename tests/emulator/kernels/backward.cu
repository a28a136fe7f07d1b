// Flash attention backward, known to be right on an H100.
// All tensors are [batch * heads, seq, 128], bf16, contiguous; seq is arbitrary. Three kernels run in turn:
// `prepare` (delta, cleared dQ sums), `backward` (128 keys per tile, a loop over queries) and `finish` (dQ to bf16).
// No headers. ../workloads.py prepends Wgmma<N> and sets the macros below.

// ---- problem and tile ----
#ifndef CAUSAL
#define CAUSAL 0
#endif
#ifndef BLOCK_M
#define BLOCK_M 64  // queries per step; other multiples of 16 need DQ_SPLIT=1
#endif
// ---- the step ----
// ORDER lists one step's operations. Every wait and every release is derived from it (see Plan).
//   S  issue S = K Q^T      p    P = exp2(S * c - lse)
//   D  issue dP = V dO^T    d    dS = P * (dP - delta), also written to shared memory and announced
//   V  issue dV += P dO     a    add dQ to global memory
//   K  issue dK += dS Q     '    the operation before it belongs to the previous step
//   Q  issue dQ = dS^T K    0-2  an extra wait_group;  < > take and pass the turn (never with d and Q inside one)
#ifndef ORDER
#define ORDER "SQ'pa'DVdK0"
#endif
// ---- operands and splits ----
#ifndef TRANSPOSED
#define TRANSPOSED 1  // 1: scores are [key, query]; 0: [query, key], split by columns
#endif
#ifndef FROM_REGS
#define FROM_REGS TRANSPOSED  // 1: P and dS feed dV and dK from registers; 0: through shared memory
#endif
#ifndef DKV_COLUMNS
#define DKV_COLUMNS 0  // a warpgroup holds 0: 64 keys of dK and dV; 1: 64 columns of all 128 keys
#endif
#ifndef DQ_SPLIT
#define DQ_SPLIT 0  // a warpgroup takes 0: 64 columns of dQ; 1: 64 rows of dQ^T; 2: the sum over its own keys
#endif
#ifndef K_IN_REGS
#define K_IN_REGS 0  // eighths of K that are read once per tile, to be the register operand of S
#endif
#ifndef ROUNDED_P
#define ROUNDED_P 0  // 1: dS is made from the bf16 P, which frees 32 registers
#endif
#ifndef EARLY_STATS
#define EARLY_STATS 1  // 1: lse and delta are read before the wait for the product they meet
#endif
// ---- the way out for dQ ----
#ifndef DQ_TMA
#define DQ_TMA 1  // 1: staged, then a TMA reduce-add; 0: red.global from registers
#endif
#ifndef DQ_FRAGMENTS
#define DQ_FRAGMENTS 0  // the float32 sums are 0: row-major; 1: in accumulator order, 16 bytes per thread
#endif
#ifndef DQ_SWAP
#define DQ_SWAP 1  // 1: odd rows stage their columns in another order, against bank conflicts
#endif
#ifndef SENDER
#define SENDER DQ_TMA  // 0: each consumer warp fences and sends what it staged; 1: a spare warp does both
#endif
#ifndef READER_FENCE
#define READER_FENCE FROM_REGS  // 1: the proxy fence for dS follows the wait instead of preceding the arrival
#endif
#ifndef DROP
#define DROP 0  // wrong on purpose, to price a part: 1 drops the TMA add, 2 the reads of lse and delta
#endif
// ---- rings ----
#ifndef Q_STAGES
#define Q_STAGES 2
#endif
#ifndef DO_STAGES
#define DO_STAGES 2
#endif
#ifndef DS_STAGES
#define DS_STAGES 2  // with 2, the full barrier also proves the other slot empty
#endif
#ifndef OUT_STAGES
#define OUT_STAGES 1  // staging buffers per warp
#endif
// ---- tile order ----
#ifndef SCHEDULE
#define SCHEDULE 2  // 0: one block per tile; 1: persistent, fixed stride; 2: persistent, atomic ticket
#endif
#ifndef CAUSAL_ORDER
#define CAUSAL_ORDER 1  // 0: head by head; within a group of heads 1: longest first; 2: shortest first
#endif
#ifndef REVERSE
#define REVERSE 0  // 1: the small kernels go from the last head to the first, to find more in L2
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

// A 16-bit tile of R rows lies in shared memory as two panels of R x 64 elements, 128-byte swizzled.
// P and dS lie there as [query, key], so each warpgroup writes one panel.
constexpr int DIM = 128, BLOCK_N = 128, WARPS = 8, THREADS = 384;
constexpr int DQ_REGS = DQ_SPLIT == 2 ? 64 : BLOCK_M / 2;
constexpr u32 KV_PANEL = BLOCK_N * 128, KV_BYTES = 2 * KV_PANEL;
constexpr u32 M_PANEL = BLOCK_M * 128, M_BYTES = 2 * M_PANEL, STAT_BYTES = 4 * BLOCK_M;
constexpr u32 OUT_BYTES = DQ_TMA ? DQ_REGS * 128 : 4096;  // one warp's staging, for dQ, dV and dK alike
constexpr u32 K_AT = 1024;  // where dynamic shared memory starts; as a constant it folds into the descriptors
constexpr u32 V_AT = K_AT + KV_BYTES;
constexpr u32 Q_AT = V_AT + KV_BYTES;
constexpr u32 DO_AT = Q_AT + Q_STAGES * M_BYTES;
constexpr u32 DS_AT = DO_AT + DO_STAGES * M_BYTES;
constexpr u32 P_AT = DS_AT + DS_STAGES * M_BYTES;
constexpr u32 OUT_AT = P_AT + (FROM_REGS ? 0 : DS_STAGES * M_BYTES);
constexpr u32 STATS_AT = OUT_AT + OUT_STAGES * WARPS * OUT_BYTES;  // lse and delta travel in the Q slot
constexpr u32 K_BARS = STATS_AT + Q_STAGES * 2 * STAT_BYTES;
constexpr u32 V_BARS = K_BARS + 16;
constexpr u32 Q_BARS = V_BARS + 16;
constexpr u32 DO_BARS = Q_BARS + 16 * Q_STAGES;
constexpr u32 DS_BARS = DO_BARS + 16 * DO_STAGES;
constexpr u32 OUT_BARS = DS_BARS + 16 * DS_STAGES;
constexpr u32 TILE_AT = OUT_BARS + 16 * 2 * OUT_STAGES;  // travels in the K slot
constexpr u32 SMEM_BYTES = TILE_AT + 8 - K_AT;
static_assert(SMEM_BYTES <= 227 * 1024, "shared memory");
static_assert(BLOCK_M == 64 || (DQ_SPLIT == 1 && TRANSPOSED), "a product has 64 rows");
static_assert(TRANSPOSED || !(FROM_REGS || K_IN_REGS), "only left operands come from registers");
static_assert(!(DKV_COLUMNS && FROM_REGS), "a split by columns needs the other warpgroup's keys");
static_assert(DQ_SPLIT == 0 || DQ_FRAGMENTS == (DQ_SPLIT == 1), "no such layout of the sums is written");
static_assert(FROM_REGS || !READER_FENCE, "only dQ's product has the fence");
static_assert(DS_STAGES == 2 || (FROM_REGS && DQ_SPLIT != 2), "only dQ's reads are covered by the empty barrier");

// Read by the host: threads, shared bytes, queries per step, persistent.
extern "C" {
__device__ u32 launch_facts[4] = {THREADS, SMEM_BYTES, BLOCK_M, SCHEDULE != 0};
}

// ================================ from an order to its waits ================================

enum Product { SCORES, DP, DV, DK, DQ, PRODUCTS };
enum Phase { FIRST, STEADY, TAIL };  // FIRST leaves out the delayed operations; TAIL runs nothing else

// Products retire in the order of issue. So an operation waits until the youngest product that writes its
// inputs, or still reads its outputs, has retired; the count is the number of products issued since.
struct Plan {
  int length = 0;
  char op[32] = {};
  bool late[32] = {};
  int wait[3][32] = {};        // by phase: the wait_group count before this operation, or -1
  int lag[32][PRODUCTS] = {};  // how many steps old the product is that this wait retires, or -1

  __device__ constexpr int find(char c) const {
    for (int i = 0; i < length; ++i)
      if (op[i] == c) return i;
    return -1;
  }
  __device__ constexpr bool before(char x, char y) const {  // for the same step's data
    return find(x) + length * late[find(x)] < find(y) + length * late[find(y)];
  }
  __device__ constexpr bool needs(char c, int product) const {
    if (product == DV) return c == (before('V', 'd') ? 'p' : 'd');  // the one that writes the packed P
    return c == 'p' ? product == SCORES : c == 'd' ? product != SCORES : c == 'a' && product == DQ;
  }

  __device__ constexpr Plan(const char* text) {
    for (; *text; ++text) *text == '\'' ? void(late[length - 1] = true) : void(op[length++] = *text);
    int product[16] = {}, step[16] = {}, oldest = 0, issued = 0;
    for (int now = 0; now < 3; ++now) {  // the third round is the steady state
      for (int i = 0; i < length; ++i) {
        int until = op[i] >= '0' && op[i] <= '9' ? issued - (op[i] - '0') : 0;
        for (int k = oldest; k < issued; ++k)
          if (needs(op[i], product[k])) until = k + 1;
        for (int x = 0; x < PRODUCTS; ++x) lag[i][x] = -1;
        wait[FIRST][i] = wait[STEADY][i] = wait[TAIL][i] = -1;
        for (; oldest < until; ++oldest) {
          lag[i][product[oldest]] = now - step[oldest];
          int alike = 0;
          for (int k = until; k < issued; ++k) alike += (step[k] == now) == (step[oldest] == now);
          wait[STEADY][i] = issued - until;
          wait[step[oldest] == now ? FIRST : TAIL][i] = alike;
        }
        for (int x = 0; x < PRODUCTS; ++x)
          if (op[i] == "SDVKQ"[x]) product[issued] = x, step[issued++] = now - late[i];
      }
    }
  }
};
constexpr Plan PLAN(ORDER);
constexpr bool V_BEFORE_DS = PLAN.before('V', 'd'), V_BEFORE_DP = PLAN.before('V', 'D'), TURNS = PLAN.find('<') >= 0;
static_assert(!PLAN.late[PLAN.find('Q')] || PLAN.find('Q') < PLAN.find('d'),
              "dQ must retire before the next dS is written");
static_assert(!(DKV_COLUMNS && V_BEFORE_DS), "one barrier publishes both P and dS");

// ================================ PTX ================================

INLINE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }
// Hides an address's zero bits from NVVM, which would turn each constant offset into an OR and so an instruction.
INLINE u32 opaque(u32 x) {
  asm("" : "+r"(x));
  return x;
}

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
INLINE void mbar_wait(u32 bar, u32 parity) {
#if CHECKED
  asm volatile(
      "{ .reg .pred p; .reg .b32 t0, t;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE; mov.u32 t0, %%clock;\n"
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
INLINE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void tma_load(u32 to, const TensorMap& map, u32 bar, int col, int row, int head) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(bar), "r"(col), "r"(row), "r"(head)
      : "memory");
}
INLINE void tma_store(const TensorMap& map, u32 from, int col, int row, int head) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map), "r"(from),
               "r"(col), "r"(row), "r"(head)
               : "memory");
}
INLINE void tma_add(const TensorMap& map, u32 from, int col, int row, int head) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
               "r"(from), "r"(col), "r"(row), "r"(head)
               : "memory");
}
INLINE void bulk_load(u32 to, const float* from, u32 bytes, u32 bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(bar)
               : "memory");
}
INLINE void bulk_add(float* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
INLINE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING>
INLINE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

template <bool TRANSPOSE>
INLINE void store_matrices(u32 at, u32 r0, u32 r1, u32 r2, u32 r3) {
  if (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(r0), "r"(r1),
                 "r"(r2), "r"(r3)
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(r0), "r"(r1),
                 "r"(r2), "r"(r3)
                 : "memory");
}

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

// A tile as a product's operand. The same bytes serve both ways, so no tile is ever loaded twice.
struct Operand {
  u32 low, panel;  // the descriptor's low word without LBO; bytes from one panel to the next
  INLINE u64 at(u32 bytes, u32 lbo) const {
    u64 d;
    asm("{ .reg .b32 x; add.u32 x, %1, %2; mov.b64 %0, {x, 0x40000040}; }"
        : "=l"(d)
        : "r"(low), "r"((bytes >> 4) + (lbo >> 4 << 16)));
    return d;
  }
  INLINE u64 columns(int i) const { return at(i / 4 * panel + i % 4 * 32, 0); }  // summed over columns: K-major
  INLINE u64 rows(int i) const { return at(i * 2048, panel); }                   // summed over rows: MN-major
};

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE u32 pack(float low, float high) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

// ================================ shared by both roles ================================

// The barriers of use number n of a ring. All the rings of a step share one counter.
template <u32 BARS, int STAGES>
struct Ring {
  u32 n;
  INLINE u32 slot() const { return n % STAGES; }
  INLINE u32 full() const { return BARS + 16 * slot(); }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void wait_full() const { mbar_wait(full(), n / STAGES & 1); }
  INLINE void wait_empty() const { mbar_wait(empty(), ~(n / STAGES) & 1); }  // lap 0 passes at once
};
typedef Ring<K_BARS, 1> KRing;
typedef Ring<V_BARS, 1> VRing;
typedef Ring<Q_BARS, Q_STAGES> QRing;
typedef Ring<DO_BARS, DO_STAGES> DoRing;
typedef Ring<DS_BARS, DS_STAGES> DsRing;

struct Params {
  TensorMap q, k, v, d_out, dk, dv, sums_map;
  const uint4 *out_rows, *d_out_rows;
  const float* lse;     // [heads, seq], natural logarithm
  float *lse2, *delta;  // [heads, padded]: lse * log2(e), and the row sums of O * dO
  float* sums;          // [heads, padded, 128]: dQ before scaling
  uint4* dq_rows;
  u32* ticket;             // zero before the first launch; every launch leaves it at zero
  int seq, padded, heads;  // padded is seq rounded up to BLOCK_M; heads counts batch * heads
  int head_group;          // heads whose Q, dO and sums fit in L2 together
  float scale, scale_log2;
};

struct Tile {
  int head, key;
};  // head < 0: no more work

INLINE int first_query(Tile t) { return CAUSAL ? u32(t.key) / BLOCK_M * BLOCK_M : 0; }
INLINE int step_count(const Params& a, Tile t) { return u32(a.padded - first_query(t)) / BLOCK_M; }

// ================================ producer: one thread ================================

struct Producer {
  const Params& a;
  u32 tiles, count;

  INLINE u32 key_tiles() const { return u32(a.seq + BLOCK_N - 1) / BLOCK_N; }

  INLINE Tile decode(u32 index) const {
    u32 n = key_tiles();
    if (index >= n * a.heads) return {-1, 0};
    if (!CAUSAL || CAUSAL_ORDER == 0) return {int(index / n), int(index % n * BLOCK_N)};
    u32 first = index / (n * a.head_group) * a.head_group;
    u32 within = index - first * n, width = min(a.head_group, a.heads - int(first));
    return {int(first + within % width), int((CAUSAL_ORDER == 1 ? within / width : n - 1 - within / width) * BLOCK_N)};
  }
  INLINE u32 next_index(u32 index) const {
    if (SCHEDULE == 0) return ~0u;
    if (SCHEDULE == 1) return index + gridDim.x;
    return gridDim.x + atomicInc(a.ticket, key_tiles() * a.heads - 1);
  }

  INLINE void load(u32 at, u32 panel, const TensorMap& map, u32 bar, int row, int head) {
    UNROLL
    for (int p = 0; p < 2; ++p) tma_load(at + p * panel, map, bar, 64 * p, row, head);
  }
  INLINE void send_k(Tile t) {  // the tile's coordinates travel in the K slot
    KRing k{tiles};
    k.wait_empty();
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(TILE_AT), "r"(t.head), "r"(t.key) : "memory");
    mbar_expect(k.full(), t.head < 0 ? 0 : KV_BYTES);
    if (t.head >= 0) load(K_AT, KV_PANEL, a.k, k.full(), t.key, t.head);
  }
  INLINE void send_v(Tile t) {
    VRing v{tiles};
    v.wait_empty();
    mbar_expect(v.full(), KV_BYTES);
    load(V_AT, KV_PANEL, a.v, v.full(), t.key, t.head);
  }
  INLINE void send_step(int query, int head) {
    QRing q{count};
    q.wait_empty();
    mbar_expect(q.full(), M_BYTES + 2 * STAT_BYTES);
    load(Q_AT + q.slot() * M_BYTES, M_PANEL, a.q, q.full(), query, head);
    u32 stats = STATS_AT + q.slot() * 2 * STAT_BYTES, row = head * a.padded + query;
    bulk_load(stats, a.lse2 + row, STAT_BYTES, q.full());
    bulk_load(stats + STAT_BYTES, a.delta + row, STAT_BYTES, q.full());
    DoRing d{count++};
    d.wait_empty();
    mbar_expect(d.full(), M_BYTES);
    load(DO_AT + d.slot() * M_BYTES, M_PANEL, a.d_out, d.full(), query, head);
  }

  // Loads go out in the order in which their slots fall free.
  INLINE void run() {
    u32 index = blockIdx.x;
    Tile tile = decode(index);
    for (; tile.head >= 0; ++tiles, tile = decode(index = next_index(index))) {
      int query = first_query(tile);
      send_step(query, tile.head);
      send_v(tile);
      send_k(tile);
      _Pragma("unroll 1") while ((query += BLOCK_M) < a.padded) send_step(query, tile.head);
    }
    send_k(tile);
  }
};

// ================================ results on their way out ================================

// Use number n of a warpgroup's staging ring, which carries dQ each step and then dV and dK.
struct Staging {
  u32 group, n;
  INLINE u32 at(u32 warp) const { return OUT_AT + (n % OUT_STAGES * WARPS + warp) * OUT_BYTES; }
  INLINE u32 full() const { return OUT_BARS + 16 * (group * OUT_STAGES + n % OUT_STAGES); }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 lap() const { return n / OUT_STAGES & 1; }
};
INLINE float* sums_at(const Params& a, Tile t, int query) { return a.sums + u64(t.head * a.padded + query) * DIM; }
INLINE int dq_column(int warp) { return DQ_SPLIT == 2 ? 0 : warp / 4 * 64; }

// The copies that empty one consumer warp's staging buffer.
INLINE void copy_dq(const Params& a, Tile t, int query, u32 warp, u32 from) {
  if (DROP & 1) return;
  if (DQ_FRAGMENTS) bulk_add(sums_at(a, t, query) + warp * 32 * DQ_REGS, from, OUT_BYTES);
  else {
    UNROLL
    for (int i = 0; i < DQ_REGS / 16; ++i)
      tma_add(a.sums_map, from + i * 2048, dq_column(warp) + 32 * i, query + warp % 4 * 16, t.head);
  }
}
INLINE void copy_carried(const TensorMap& map, Tile t, u32 warp, u32 from) {
  UNROLL
  for (int h = 0; h < 2; ++h)
    tma_store(map, from + h * 2048, 64 * (DKV_COLUMNS ? warp / 4 : h),
              t.key + warp % 4 * 16 + 64 * (DKV_COLUMNS ? h : warp / 4), t.head);
}

INLINE Tile receive_tile(KRing k) {
  Tile t;
  k.wait_full();
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(t.head), "=r"(t.key) : "r"(TILE_AT) : "memory");
  return t;
}

// SENDER=1: one thread per consumer warpgroup, with the consumers' loops and only their outputs.
template <class Copies>
INLINE void send_when_staged(Staging& out, Copies copies) {
  mbar_wait(out.full(), out.lap());
  proxy_fence();
  _Pragma("unroll 1") for (u32 warp = 4 * out.group; warp < 4 * out.group + 4; ++warp) copies(warp, out.at(warp));
  bulk_commit();
  bulk_wait_read<0>();
  mbar_arrive_if(true, out.empty());
  ++out.n;
}
INLINE void run_sender(const Params& a, u32 group) {
  Staging out{group, 0};
  for (KRing k{0};; ++k.n) {
    Tile t = receive_tile(k);
    if (t.head < 0) return;
    mbar_arrive_if(true, k.empty());
    _Pragma("unroll 1") for (int query = first_query(t); DQ_TMA && query < a.padded; query += BLOCK_M)
        send_when_staged(out, [&](u32 warp, u32 from) { copy_dq(a, t, query, warp, from); });
    send_when_staged(out, [&](u32 warp, u32 from) { copy_carried(a.dv, t, warp, from); });
    send_when_staged(out, [&](u32 warp, u32 from) { copy_carried(a.dk, t, warp, from); });
  }
}

// ================================ consumer: one warpgroup, 64 keys ================================

// Accumulator element i of a thread is at row 16 * (warp % 4) + lane / 4 + 8 * (i / 2 % 2),
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. Rows past seq load as zeros and need no mask.
struct Consumer {
  static constexpr int STATS = TRANSPOSED ? BLOCK_M / 4 : 2;
  const Params& a;
  int warp, lane;  // warp counts over both warpgroups
  u32 tiles, count, sent;
  Tile tile;
  int query, steps_left;
  float dk[64], dv[64], s[BLOCK_M / 2], dp[BLOCK_M / 2], dq[DQ_REGS], stat[STATS];
  u32 p[BLOCK_M / 4], ds[BLOCK_M / 4], k_regs[32];

  INLINE int group() const { return warp >> 2; }
  INLINE void release(u32 bar, bool go = true) { mbar_arrive_if(go && lane == 0, bar); }
  INLINE void sync_group() { asm volatile("bar.sync %0, 128;" ::"r"(3 + group()) : "memory"); }
  INLINE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + group()) : "memory"); }
  INLINE void pass_turn() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group()) : "memory"); }

  INLINE Operand operand(u32 at, u32 panel) const { return {at >> 4, panel}; }
  INLINE u32 q_at(u32 n) const { return Q_AT + n % Q_STAGES * M_BYTES; }
  INLINE u32 do_at(u32 n) const { return DO_AT + n % DO_STAGES * M_BYTES; }
  INLINE u32 ds_slot(u32 n) const { return n % DS_STAGES * M_BYTES; }
  // This lane's address for ldmatrix or stmatrix .x4 on columns 16 * i .. 16 * i + 15 of 16 panel rows.
  INLINE u32 fragment_offset(int i) const { return lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16; }

  // ---- the five products ----

  // S or dP: this warpgroup's 64 keys against the step's queries.
  template <int IN_REGS>
  INLINE void issue_scores(float* to, u32 keys_at, u32 queries_at) {
    Operand keys = operand(keys_at + group() * 8192, KV_PANEL), queries = operand(queries_at, M_PANEL);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < DIM / 16; ++i) {
      if (i < IN_REGS) Wgmma<BLOCK_M>::rs<0>(to, k_regs + 4 * i, queries.columns(i), i == 0);
      else if (TRANSPOSED) Wgmma<BLOCK_M>::ss<0, 0>(to, keys.columns(i), queries.columns(i), i == 0);
      else Wgmma<BLOCK_M>::ss<0, 0>(to, queries.columns(i), keys.columns(i), i == 0);
    }
    wgmma_commit();
  }

  // dV or dK, summed over the step's queries.
  INLINE void issue_carried(float* to, const u32* regs, u32 left_at, u32 right_at, u32 n) {
    if (DKV_COLUMNS) DsRing{n}.wait_full();
    else if (!FROM_REGS) sync_group();
    Operand right = operand(right_at + (DKV_COLUMNS ? group() * M_PANEL : 0), M_PANEL);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < BLOCK_M / 16; ++i) {
      auto left = [&](int panel) { return operand(left_at + ds_slot(n) + panel * M_PANEL, M_PANEL).rows(i); };
      if (FROM_REGS) Wgmma<128>::rs<1>(to, regs + 4 * i, right.rows(i), false);
      else if (!DKV_COLUMNS) Wgmma<128>::ss<1, 1>(to, left(group()), right.rows(i), false);
      else {
        UNROLL
        for (int h = 0; h < 2; ++h) Wgmma<64>::ss<1, 1>(to + 32 * h, left(h), right.rows(i), false);
      }
    }
    wgmma_commit();
  }

  // dQ sums over keys, the axis that the warpgroups split, so its dS comes through shared memory.
  INLINE void issue_dq(u32 n) {
    if (DQ_SPLIT == 2) sync_group();
    else DsRing{n}.wait_full();
    if (READER_FENCE) proxy_fence();
    Operand scores = operand(DS_AT + ds_slot(n) + (DQ_SPLIT == 2 ? group() * M_PANEL : 0), M_PANEL);
    Operand keys = operand(K_AT + group() * (DQ_SPLIT == 2 ? 8192 : KV_PANEL), KV_PANEL);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < (DQ_SPLIT == 2 ? 4 : 8); ++i) {
      if (DQ_SPLIT == 1) Wgmma<2 * DQ_REGS>::ss<1, 0>(dq, keys.rows(i), scores.columns(i), i == 0);
      else Wgmma<2 * DQ_REGS>::ss<0, 1>(dq, scores.columns(i), keys.rows(i), i == 0);
    }
    wgmma_commit();
  }

  // ---- the arithmetic between them ----

  INLINE void read_stats(u32 which) {
    u32 mine = opaque(STATS_AT + (TRANSPOSED ? lane % 4 * 8 : (warp % 4 * 16 + lane / 4) * 4));
    u32 at = mine + (count % Q_STAGES * 2 + which) * STAT_BYTES;
    UNROLL
    for (int i = 0; i < STATS; i += 1 + TRANSPOSED) {
      if (DROP & 2) stat[i] = stat[i + TRANSPOSED] = 64 * a.scale;
      else if (TRANSPOSED)
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                     : "=f"(stat[i]), "=f"(stat[i + TRANSPOSED])
                     : "r"(at + i * 16)
                     : "memory");
      else asm volatile("ld.shared.f32 %0, [%1];" : "=f"(stat[i]) : "r"(at + i * 32) : "memory");
    }
  }
  INLINE float stat_of(int i) const { return stat[TRANSPOSED ? i / 4 * 2 + i % 2 : i / 2 % 2]; }

  // Writes this warp's part of P or dS as [query, key]; stmatrix transposes at no cost.
  INLINE void share(u32 at, const u32* x) {
    at += ds_slot(count) + group() * M_PANEL;
    u32 turned = opaque((lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16);
    UNROLL
    for (int i = 0; i < BLOCK_M / 16; ++i)
      store_matrices<TRANSPOSED>(at + (TRANSPOSED ? turned + i * 2048 : opaque(warp % 4 * 2048 + fragment_offset(i))),
                                 x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]);
  }

  template <bool MASK>
  INLINE void compute_p() {
    int row = warp % 4 * 16 + lane / 4, column = lane % 4 * 2;
    int slack = query - tile.key - 64 * group() + (TRANSPOSED ? column - row : row - column);
    UNROLL
    for (int i = 0; i < BLOCK_M / 2; ++i) {
      int ahead = i / 2 % 2 * 8 - (i / 4 * 8 + i % 2);  // the row less the column, apart from the lane's share
      s[i] = exp2_fast(fmaf(s[i], a.scale_log2, -stat_of(i)));
      if (MASK && (TRANSPOSED ? ahead : -ahead) > slack) s[i] = 0;
    }
    if constexpr (V_BEFORE_DS) {
      UNROLL
      for (int i = 0; i < BLOCK_M / 4; ++i) p[i] = pack(s[2 * i], s[2 * i + 1]);
      pin(p);
      if (!FROM_REGS) share(P_AT, p), proxy_fence();
    }
    if (!V_BEFORE_DS) pin(s);
  }

  INLINE void compute_ds() {
    UNROLL
    for (int i = 0; i < BLOCK_M / 2; i += 2) {
      if (!V_BEFORE_DS) p[i / 2] = pack(s[i], s[i + 1]);
      if (ROUNDED_P) s[i] = __uint_as_float(p[i / 2] << 16), s[i + 1] = __uint_as_float(p[i / 2] & 0xffff0000);
      ds[i / 2] = pack(s[i] * (dp[i] - stat_of(i)), s[i + 1] * (dp[i + 1] - stat_of(i + 1)));
    }
    pin(ds);
    if (!V_BEFORE_DS) pin(p);
  }
  INLINE void publish_ds() {
    if (DS_STAGES == 1) DsRing{count}.wait_empty();
    if (!V_BEFORE_DS && !FROM_REGS) share(P_AT, p);
    share(DS_AT, ds);
    if (!READER_FENCE) proxy_fence();
    __syncwarp();
    if (DQ_SPLIT != 2 || DKV_COLUMNS) release(DsRing{count}.full());
  }

  // Each warp has its own part of the staging slot, so none waits for another.
  INLINE Staging out() const { return {u32(group()), sent}; }
  INLINE u32 staging() const { return out().at(warp); }
  INLINE void wait_staging() {
    if (SENDER) mbar_wait(out().empty(), out().lap() ^ 1);
    else bulk_wait_read<OUT_STAGES - 1>(), __syncwarp();
  }
  template <class Copies>
  INLINE void send_staging(Copies copies) {
    if (!SENDER) proxy_fence();
    __syncwarp();
    if (SENDER) release(out().full());
    else if (elect_one()) copies(), bulk_commit();
    __syncwarp();
    ++sent;
  }

  INLINE void send_dq(int row) {
    wait_staging();
    if (DQ_FRAGMENTS) {
      UNROLL
      for (int i = 0; i < DQ_REGS; i += 4)
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(opaque(staging() + lane * 16) + i * 128),
                     "f"(dq[i]), "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3])
                     : "memory");
    } else {  // boxes of 16 rows x 32 floats, 128-byte swizzled
      bool swap = DQ_SWAP && lane & 4;
      u32 at = warp * OUT_BYTES + lane / 4 * 128 + ((lane % 4 / 2 + 4 * swap) ^ lane / 4) * 16 + lane % 2 * 8;
      UNROLL
      for (int i = 0; i < DQ_REGS; i += 2)
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(opaque(at ^ i / 4 % 4 * 32) + out().at(0) +
                                                              i / 16 * 2048 + i / 2 % 2 * 1024),
                     "f"(swap ? dq[i ^ 8] : dq[i]), "f"(swap ? dq[(i ^ 8) + 1] : dq[i + 1])
                     : "memory");
    }
    send_staging([&] { copy_dq(a, tile, row, warp, staging()); });
  }
  INLINE void red_dq(int row) {
    if (DQ_FRAGMENTS) {
      float* to = sums_at(a, tile, row) + warp * 32 * DQ_REGS + lane * 4;
      UNROLL
      for (int i = 0; i < DQ_REGS; i += 4)
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * 32), "f"(dq[i]),
                     "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3])
                     : "memory");
    } else {
      float* to = sums_at(a, tile, row + warp % 4 * 16) + dq_column(warp) + lane / 4 * DIM + lane % 4 * 2;
      UNROLL
      for (int i = 0; i < DQ_REGS; i += 2)
        asm volatile("red.relaxed.gpu.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to + i / 2 % 2 * 8 * DIM + i / 4 * 8),
                     "f"(dq[i]), "f"(dq[i + 1])
                     : "memory");
    }
  }

  // ---- one step, spelled out from the plan ----

  // A slot goes back just after the wait that retires its last reader.
  template <Phase PHASE, int I, int X = 0>
  INLINE void retire() {
    constexpr int LAG = PLAN.lag[I][X];
    static_assert(LAG < 2, "a delayed product must retire in the step that issues it");
    if constexpr (LAG == 0 ? PHASE != TAIL : LAG == 1 && PHASE != FIRST) {
      bool last = LAG ? PHASE == TAIL : steps_left == 1;
      if (X == SCORES) pin(s);
      if (X == DP) pin(dp);
      if (X == DQ) pin(dq);
      if (X == (V_BEFORE_DP ? DP : DV)) release(DoRing{count - LAG}.empty());
      if (X == DK) release(QRing{count - LAG}.empty());
      if (X == DQ && DS_STAGES == 1) release(DsRing{count - LAG}.empty());
      if (X == DP) release(VRing{tiles}.empty(), last);
      if (X == DQ) release(KRing{tiles}.empty(), last);
    }
    if constexpr (X + 1 < PRODUCTS) retire<PHASE, I, X + 1>();
  }

  template <Phase PHASE, bool MASK, int I = 0>
  INLINE void step() {
    constexpr char OP = PLAN.op[I];
    constexpr bool LATE = PLAN.late[I], RUNS = PHASE == STEADY || LATE == (PHASE == TAIL);
    constexpr bool READS_STATS = RUNS && (OP == 'p' || OP == 'd');
    constexpr int WAIT = PLAN.wait[PHASE][I];
    if constexpr (READS_STATS && EARLY_STATS) read_stats(OP == 'd');
    if constexpr (WAIT >= 0) wgmma_wait<WAIT>(), retire<PHASE, I>();
    if constexpr (READS_STATS && !EARLY_STATS) read_stats(OP == 'd');
    if constexpr (RUNS) {
      u32 n = count - LATE;
      if constexpr (OP == (V_BEFORE_DP ? 'V' : 'D')) DoRing{n}.wait_full();
      if constexpr (OP == 'S') QRing{n}.wait_full();
      if constexpr (OP == 'D' && PHASE == FIRST) VRing{tiles}.wait_full();
      if constexpr (OP == 'S') issue_scores<K_IN_REGS>(s, K_AT, q_at(n));
      if constexpr (OP == 'D') issue_scores<0>(dp, V_AT, do_at(n));
      if constexpr (OP == 'V') issue_carried(dv, p, P_AT, do_at(n), n);
      if constexpr (OP == 'K') issue_carried(dk, ds, DS_AT, q_at(n), n);
      if constexpr (OP == 'Q') issue_dq(n);
      if constexpr (OP == 'p') compute_p<MASK>();
      if constexpr (OP == 'd') compute_ds(), publish_ds();
      if constexpr (OP == 'a')
        DQ_TMA ? send_dq(LATE ? query - BLOCK_M : query) : red_dq(LATE ? query - BLOCK_M : query);
    }
    if constexpr (OP == '<') take_turn();
    if constexpr (OP == '>') pass_turn();
    if constexpr (I + 1 < PLAN.length) step<PHASE, MASK, I + 1>();
    else if constexpr (PHASE != TAIL) ++count, --steps_left, query += BLOCK_M;
  }

  // ---- one tile ----

  INLINE bool begin_tile() {
    tile = receive_tile({tiles});
    tile = {uniform(tile.head), uniform(tile.key)};
    if (tile.head < 0) return false;
    query = first_query(tile), steps_left = step_count(a, tile);
    UNROLL
    for (int i = 0; i < K_IN_REGS; ++i)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(k_regs[4 * i]), "=r"(k_regs[4 * i + 1]), "=r"(k_regs[4 * i + 2]), "=r"(k_regs[4 * i + 3])
                   : "r"(K_AT + warp * 2048 + i / 4 * KV_PANEL + fragment_offset(i % 4))
                   : "memory");
    UNROLL
    for (int i = 0; i < 64; ++i) dk[i] = dv[i] = 0;
    pin(dk), pin(dv);
    return true;
  }

  INLINE void store_carried(const TensorMap& map, float (&x)[64], float scale) {
    pin(x);
    auto pair = [&](int i) { return pack(x[2 * i] * scale, x[2 * i + 1] * scale); };
    wait_staging();
    UNROLL
    for (int i = 0; i < 8; ++i)
      store_matrices<false>(staging() + i / 4 * 2048 + fragment_offset(i % 4), pair(4 * i), pair(4 * i + 1),
                            pair(4 * i + 2), pair(4 * i + 3));
    send_staging([&] { copy_carried(map, tile, warp, staging()); });
  }

  INLINE void run() {
    if (TURNS && group() == 1) pass_turn();  // warpgroup 0 goes first
    for (; begin_tile(); ++tiles) {
      step<FIRST, CAUSAL>();
      _Pragma("unroll 1") while (CAUSAL && steps_left > 0 && query < tile.key + BLOCK_N) step<STEADY, true>();
      _Pragma("unroll 1") while (steps_left > 0) step<STEADY, false>();
      step<TAIL, false>();
      store_carried(a.dv, dv, 1);
      store_carried(a.dk, dk, a.scale);
    }
    if (!SENDER) bulk_wait_read<0>();
  }
};

// ================================ kernels ================================

extern "C" __global__ void __launch_bounds__(THREADS, 1) backward(const __grid_constant__ Params a) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (__cvta_generic_to_shared(shared) != K_AT) __trap();
    UNROLL
    for (u32 at = K_BARS; at < TILE_AT; at += 16) {
      mbar_init(at, at < DS_BARS ? 1 : at < OUT_BARS ? WARPS : 4);
      mbar_init(at + 8, at < V_BARS ? WARPS + 2 * SENDER : at < OUT_BARS ? WARPS : 1);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) {
      if (elect_one()) Producer{a, 0, 0}.run();
    } else if (SENDER && warp < 3) {
      if (elect_one()) run_sender(a, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer{a, warp - 4, int(threadIdx.x % 32), 0, 0, 0}.run();
  }
}

// In both small kernels a block takes BLOCK_M queries of one head, and 16 threads share a row.
extern "C" __global__ void __launch_bounds__(256) prepare(const __grid_constant__ Params a) {
  const u32 first = (REVERSE ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * BLOCK_M;
  const u32 head = first / a.padded, part = threadIdx.x % 16;
  float sum[BLOCK_M / 16], lse[BLOCK_M / 16];
  UNROLL
  for (int i = 0; i < BLOCK_M / 16; ++i) {
    int query = first % a.padded + 16 * i + threadIdx.x / 16;
    u64 row = u64(head) * a.seq + min(query, a.seq - 1);
    uint4 x = a.out_rows[row * 16 + part], y = a.d_out_rows[row * 16 + part];
    auto dot = [](u32 x, u32 y) {
      return __uint_as_float(x << 16) * __uint_as_float(y << 16) +
             __uint_as_float(x & ~0xffff) * __uint_as_float(y & ~0xffff);
    };
    sum[i] = query < a.seq ? dot(x.x, y.x) + dot(x.y, y.y) + dot(x.z, y.z) + dot(x.w, y.w) : 0;
    lse[i] = query < a.seq ? a.lse[row] * 1.44269504089f : 0;
  }
  UNROLL
  for (int i = 0; i < BLOCK_M / 8; ++i) ((float4*)a.sums)[u64(first) * 32 + i * 256 + threadIdx.x] = {0, 0, 0, 0};
  UNROLL
  for (int i = 0; i < BLOCK_M / 16; ++i) {
    UNROLL
    for (int m = 8; m; m /= 2) sum[i] += __shfl_xor_sync(~0u, sum[i], m);
    u32 row = first + 16 * i + threadIdx.x / 16;
    if (part == 0) a.delta[row] = sum[i], a.lse2[row] = lse[i];
  }
}

extern "C" __global__ void __launch_bounds__(256) finish(const __grid_constant__ Params a) {
  const u32 first = (REVERSE ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * BLOCK_M;
  const u32 head = first / a.padded, part = threadIdx.x % 16;
  const float4* sums = (const float4*)a.sums + u64(first) * 32;
  uint4 rows[BLOCK_M / 16];
#if DQ_FRAGMENTS
  __shared__ __align__(16) unsigned short tile[BLOCK_M][DIM + 8];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL
  for (int i = 0; i < BLOCK_M / 8; ++i) {
    float4 x = sums[(warp * (BLOCK_M / 8) + i) * 32 + lane];
    UNROLL
    for (int h = 0; h < 2; ++h) {
      u32 two = h ? pack(x.z * a.scale, x.w * a.scale) : pack(x.x * a.scale, x.y * a.scale);
      int row = warp % 4 * 16 + lane / 4 + 8 * h, column = 8 * i + lane % 4 * 2, half = warp / 4 * 64;
      if (DQ_SPLIT == 0) *(u32*)&tile[row][half + column] = two;
      else tile[column][half + row] = two, tile[column + 1][half + row] = two >> 16;
    }
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < BLOCK_M / 16; ++i) rows[i] = *(uint4*)&tile[16 * i + threadIdx.x / 16][8 * part];
#else
  UNROLL
  for (int i = 0; i < BLOCK_M / 16; ++i) {
    float4 x = sums[i * 512 + 2 * threadIdx.x], y = sums[i * 512 + 2 * threadIdx.x + 1];
    float c = a.scale;
    rows[i] = {pack(x.x * c, x.y * c), pack(x.z * c, x.w * c), pack(y.x * c, y.y * c), pack(y.z * c, y.w * c)};
  }
#endif
  UNROLL
  for (int i = 0; i < BLOCK_M / 16; ++i) {
    int query = first % a.padded + 16 * i + threadIdx.x / 16;
    if (query < a.seq) a.dq_rows[(u64(head) * a.seq + query) * 16 + part] = rows[i];
  }
}
