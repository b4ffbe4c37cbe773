/* Runs the bf16 GEMM from C, with no Python at run time:
 *
 *   cute-build gemm --emit header -o build
 *   cc examples/gemm_from_c.c -Ibuild -I$CUDA_HOME/include -lcuda -o build/gemm && build/gemm
 */
#include <stdio.h>

#include "gemm.h"

enum { M = 300, N = 520, K = 200 };

static uint16_t a[M][K], b[N][K], c[M][N];

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static int a_at(int m, int k) { return (m + 3 * k) % 7 - 3; }
static int b_at(int n, int k) { return (2 * n + k) % 5 - 1; }

static cute_status multiply(void) {
  CUdevice device;
  CUcontext context;
  cute_kernel kernel;
  cute_tensor left = {0, {M, K}, {K, 1}}, right = {0, {K, N}, {1, K}}, result = {0, {M, N}, {N, 1}};
  CUTE_TRY(cuInit(0), "cuInit");
  CUTE_TRY(cuDeviceGet(&device, 0), "cuDeviceGet");
  CUTE_TRY(cuDevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
  CUTE_TRY(cuCtxSetCurrent(context), "cuCtxSetCurrent");
  CUTE_TRY(cuMemAlloc(&left.data, sizeof a), "cuMemAlloc");
  CUTE_TRY(cuMemAlloc(&right.data, sizeof b), "cuMemAlloc");
  CUTE_TRY(cuMemAlloc(&result.data, sizeof c), "cuMemAlloc");
  CUTE_TRY(cuMemcpyHtoD(left.data, a, sizeof a), "cuMemcpyHtoD");
  CUTE_TRY(cuMemcpyHtoD(right.data, b, sizeof b), "cuMemcpyHtoD");

  cute_status status = gemm_load(&kernel);
  if (!status.code) status = gemm_launch(&kernel, NULL, left, right, result);
  if (status.code) return status;
  CUTE_TRY(cuMemcpyDtoH(c, result.data, sizeof c), "cuMemcpyDtoH");
  return cute_unload(&kernel);
}

int main(void) {
  for (int k = 0; k < K; k++) {
    for (int m = 0; m < M; m++) a[m][k] = to_bf16((float)a_at(m, k));
    for (int n = 0; n < N; n++) b[n][k] = to_bf16((float)b_at(n, k));
  }
  cute_status status = multiply();
  if (status.code) return printf("failed with %d: %s\n", (int)status.code, status.why), 1;

  int wrong = 0;
  for (int m = 0; m < M; m++)
    for (int n = 0; n < N; n++) {
      int sum = 0;
      for (int k = 0; k < K; k++) sum += a_at(m, k) * b_at(n, k);
      wrong += c[m][n] != to_bf16((float)sum);
    }
  printf("%d of %d elements are wrong\n", wrong, M * N);
  return wrong != 0;
}
