// One small kernel for each form of copy and product. cases.py instantiates them and chooses their inputs.
// Each starts from an image of shared memory, so that the host sees every byte that an instruction touched.
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;
struct alignas(64) TensorMap {
  u64 opaque[16];
};
struct Coordinates {
  int at[5];
};

extern __shared__ __align__(1024) u8 shared[];

DEVICE u32 shared_base() { return (u32)__cvta_generic_to_shared(shared); }

// Fills shared memory, and sets up an mbarrier after the image. Returns the barrier.
DEVICE u32 begin(const u32* image, int bytes, u32 arrivals = 1) {
  const u32 barrier = shared_base() + bytes;
  for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x) ((u32*)shared)[i] = image[i];
  if (threadIdx.x == 0)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
                 "r"(arrivals)
                 : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  return barrier;
}

DEVICE void end(u32* image, int bytes) {
  __syncthreads();
  for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x) image[i] = ((u32*)shared)[i];
}

DEVICE void expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Gives up after about 50 ms, so that a wrong count shows as a wrong image and not as a hung GPU.
DEVICE void wait(u32 barrier) {
  u32 done = 0;
  for (const long long start = clock64(); !done && clock64() - start < 100000000;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier)
                 : "memory");
}

DEVICE void finish_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// ---- TMA

enum { LOAD, STORE, ADD };

#define TMA_OF_RANK(n, list, head, middle, tail)                                                           \
  if (rank == n)                                                                                           \
    asm volatile(head "." #n "d" middle " [%0, {" list "}]" tail ";" ::"l"(&map), "r"(tile), "r"(barrier), \
                 "r"(start.at[0]), "r"(start.at[1]), "r"(start.at[2]), "r"(start.at[3]), "r"(start.at[4])  \
                 : "memory");
#define TMA(...)                            \
  TMA_OF_RANK(1, "%3", __VA_ARGS__)         \
  TMA_OF_RANK(2, "%3, %4", __VA_ARGS__)     \
  TMA_OF_RANK(3, "%3, %4, %5", __VA_ARGS__) \
  TMA_OF_RANK(4, "%3, %4, %5, %6", __VA_ARGS__) TMA_OF_RANK(5, "%3, %4, %5, %6, %7", __VA_ARGS__)

extern "C" __global__ void tensor_copy(const __grid_constant__ TensorMap map, int operation, int rank,
                                       Coordinates start, int offset, int box_bytes, u32* image, int bytes) {
  const u32 barrier = begin(image, bytes), tile = shared_base() + offset;
  if (threadIdx.x == 0) {
    if (operation == LOAD) {
      expect(barrier, box_bytes);
      TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%1],", ", [%2]")
      wait(barrier);
    } else if (operation == STORE) {
      TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group", ", [%1]")
    } else {
      TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group", ", [%1]")
    }
    finish_stores();
  }
  end(image, bytes);
}

// Each of two blocks fetches 8 rows for both.
extern "C" __global__ void __cluster_dims__(2, 1, 1)
    multicast(const __grid_constant__ TensorMap map, int box_bytes, u32* images, int bytes) {
  u32* image = images + blockIdx.x * bytes / 4;
  const u32 barrier = begin(image, bytes);
  sync_cluster();
  if (threadIdx.x == 0) {
    expect(barrier, 2 * box_bytes);
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_base() + blockIdx.x * box_bytes),
        "l"(&map), "r"(16), "r"(8 * blockIdx.x), "r"(barrier), "h"((unsigned short)3)
        : "memory");
    wait(barrier);
  }
  end(image, bytes);
  sync_cluster();
}

// Loads, stores and adds 208 bytes with no tensor map.
extern "C" __global__ void bulk_copy(u8* memory, u32* image, int bytes) {
  const u32 barrier = begin(image, bytes), base = shared_base();
  if (threadIdx.x == 0) {
    expect(barrier, 208);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 208, [%2];" ::"r"(base + 16),
        "l"(memory + 32), "r"(barrier)
        : "memory");
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 208;" ::"l"(memory + 272), "r"(base + 304)
                 : "memory");
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 208;" ::"l"(memory + 528),
                 "r"(base + 560)
                 : "memory");
    wait(barrier);
    finish_stores();
  }
  end(image, bytes);
}

// ---- cp.async

// Thread t reads t % (SIZE + 1) bytes, and zeros fill the rest.
template <int SIZE>
DEVICE void async_copy(const u8* memory, int by_barrier, u32* image, int bytes) {
  const u32 barrier = begin(image, bytes, blockDim.x), to = shared_base() + (threadIdx.x ^ 5) * SIZE;
  const u8* from = memory + threadIdx.x * 16;
  const u32 valid = threadIdx.x % (SIZE + 1);
  if (SIZE == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(valid), "n"(SIZE)
                 : "memory");
  if (by_barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
    wait(barrier);
  } else {
    asm volatile("cp.async.commit_group; cp.async.wait_group 0;" ::: "memory");
  }
  end(image, bytes);
}

// ---- Matrix fragments. `registers` is [thread][register].

// `move` is one ldmatrix or stmatrix.
template <class Move>
DEVICE void move_matrices(u32* registers, u32* image, int bytes, Move move) {
  begin(image, bytes);
  u32 r[4];
  UNROLL
  for (int i = 0; i < 4; ++i) r[i] = registers[4 * threadIdx.x + i];
  move(r, shared_base() + threadIdx.x * 13 % 64 * 16);
  UNROLL
  for (int i = 0; i < 4; ++i) registers[4 * threadIdx.x + i] = r[i];
  end(image, bytes);
}

// Two steps along the depth. `multiply` is one wgmma, whose A is a descriptor or four registers.
struct Descriptors {
  u64 a[2], b[2];
};

template <int N, class Multiply>
DEVICE void warp_group_product(Descriptors descriptors, int accumulates, const u32* fragments, u32* sums,
                               const u32* image, int bytes, Multiply multiply) {
  begin(image, bytes);
  u32 a[2][4], d[N / 2];
  const u64 base = shared_base() / 16;
  UNROLL
  for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = fragments[8 * threadIdx.x + i];
  UNROLL
  for (int i = 0; i < N / 2; ++i) d[i] = sums[N / 2 * threadIdx.x + i];
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL
  for (int step = 0; step < 2; ++step)
    multiply(d, a[step], descriptors.a[step] + base, descriptors.b[step] + base, step || accumulates);
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL
  for (int i = 0; i < N / 2; ++i) {
    asm volatile("" : "+r"(d[i])::"memory");
    sums[N / 2 * threadIdx.x + i] = d[i];
  }
}

// ---- Conversions of edge values, which PTX defines in prose

#define CONVERT(index, type, constraint, instruction)                            \
  {                                                                              \
    type result;                                                                 \
    asm(instruction : "=" constraint(result) : "f"(x), "f"(-x), "d"((double)x)); \
    out[16 * threadIdx.x + index] = result;                                      \
  }

extern "C" __global__ void conversions(const float* in, u64* out) {
  const float x = in[threadIdx.x];
  CONVERT(0, u32, "r", "cvt.rzi.s32.f32 %0, %1;")
  CONVERT(1, u32, "r", "cvt.rni.u32.f32 %0, %1;")
  CONVERT(2, u64, "l", "cvt.rzi.s64.f32 %0, %1;")
  CONVERT(3, u64, "l", "cvt.rzi.u64.f64 %0, %3;")
  CONVERT(4, u32, "r", "cvt.rmi.s32.f64 %0, %3;")
  CONVERT(5, unsigned short, "h", "cvt.rzi.s16.f32 %0, %1;")
  CONVERT(6, u32, "r", "cvt.rn.f16x2.f32 %0, %1, %2;")
  CONVERT(7, u32, "r", "cvt.rz.f16x2.f32 %0, %1, %2;")
  CONVERT(8, u32, "r", "cvt.rn.bf16x2.f32 %0, %1, %2;")
  CONVERT(9, unsigned short, "h", "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;")
  CONVERT(10, unsigned short, "h", "cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;")
  if (x == x) CONVERT(11, u32, "r", "cvt.rna.tf32.f32 %0, %1;")
}
