/* Runs the kernel of matmul.py from C, with nothing but the driver:
 *
 *   hocket export --no-launch --count 1 --output build/export examples/matmul.py
 *   cc examples/exported_matmul.c build/export/matmul.c -Ibuild/export -I/usr/local/cuda/include -lcuda
 *   ./a.out build/export/matmul.cubin
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "matmul.h"

enum { M = 304, N = 272, K = 144, TILE_M = 128, TILE_N = 256 };

static _Float16 a[M][K], b[K][N], c[M][N];
static char cubin[1 << 20];

static void require(int holds, const char* complaint) {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  exit(1);
}

#define DRIVER(call) require((call) == CUDA_SUCCESS, #call " failed")

static void check(hocket_status status) { require(status.code == HOCKET_SUCCESS, status.message); }

static hocket_array2 to_gpu(const void* host, int64_t rows, int64_t columns) {
  const size_t bytes = (size_t)(rows * columns) * sizeof(_Float16);
  CUdeviceptr address = 0;
  DRIVER(cuMemAlloc(&address, bytes));
  DRIVER(cuMemcpyHtoDAsync(address, host, bytes, NULL));
  return (hocket_array2){.data = (const void*)address, .shape = {rows, columns}, .strides = {columns, 1}};
}

int main(int argc, char** argv) {
  FILE* file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  require(file != NULL, "give the path of matmul.cubin");
  const size_t size = fread(cubin, 1, sizeof cubin, file);
  fclose(file);

  CUdevice gpu = 0;
  CUcontext context = NULL;
  DRIVER(cuInit(0));
  DRIVER(cuDeviceGet(&gpu, 0));
  DRIVER(cuDevicePrimaryCtxRetain(&context, gpu));
  DRIVER(cuCtxPushCurrent(context));

  for (int k = 0; k < K; ++k) {
    for (int i = 0; i < M; ++i) a[i][k] = rand() % 5 - 2;
    for (int j = 0; j < N; ++j) b[k][j] = rand() % 5 - 2;
  }
  const hocket_array2 x = to_gpu(a, M, K), y = to_gpu(b, K, N), z = to_gpu(c, M, N);

  matmul_kernel* kernel = NULL;
  check(matmul_load(&kernel, cubin, size));
  check(matmul_launch(kernel, NULL, (M + TILE_M - 1) / TILE_M, (N + TILE_N - 1) / TILE_N, 1, 0, x, y, z));
  DRIVER(cuMemcpyDtoH(c, (CUdeviceptr)z.data, sizeof c));
  matmul_unload(kernel);

  int wrong = 0;
  for (int i = 0; i < M; ++i) {
    for (int j = 0; j < N; ++j) {
      float expected = 0;
      for (int k = 0; k < K; ++k) expected += (float)a[i][k] * (float)b[k][j];
      wrong += (float)c[i][j] != expected;
    }
  }
  printf("%d of %d elements are wrong.\n", wrong, M * N);
  return wrong != 0;
}
