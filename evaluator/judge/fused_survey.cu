// Compares two arrays in one pass. Each line mirrors `_Pair` in compare.py, rounding included.
// Compiled by NVRTC with no header, with --fmad=false, and with one of IS_float32, IS_float16, IS_bfloat16.

#if defined(IS_float32)
typedef float Stored;
__device__ float widen(Stored value) { return value; }
#elif defined(IS_float16)
typedef unsigned short Stored;
__device__ float widen(Stored bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#elif defined(IS_bfloat16)
typedef unsigned short Stored;
__device__ float widen(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
#endif

__device__ float finite_or_zero(float value) { return isfinite(value) ? value : 0; }

__device__ bool is_close(float value, float target, float atol, float rtol) {
  float gap = fabsf(value - target);
  return value == target || (isfinite(gap) && gap <= atol + fabsf(rtol * target));
}

// Each thread writes a column of `out`, whose rows are the fields of `Survey`.
extern "C" __global__ void survey(const Stored* __restrict__ wanted, const Stored* __restrict__ got,
                                  double* __restrict__ out, int count, float atol, float rtol, float cap,
                                  float loose) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  float max_abs = 0, max_rel = 0;
  double sum_abs = 0, sum_squares = 0, expected_squares = 0, magnitude = 0;
  int not_zero = 0, beyond_ours = 0, beyond_loose = 0;
#pragma unroll 4
  for (int at = thread; at < count; at += threads) {
    float want = widen(wanted[at]), have = widen(got[at]);
    float gap = finite_or_zero(fabsf(want - have)), size = finite_or_zero(fabsf(want));
    max_abs = fmaxf(max_abs, gap);
    if (gap) max_rel = fmaxf(max_rel, gap / fmaxf(size, fmaxf(atol, 1e-30f)));
    sum_abs += gap;
    sum_squares += (double)gap * gap;
    expected_squares += (double)size * size;
    magnitude += size;
    not_zero += size != 0;
    beyond_ours += !(is_close(have, want, atol, rtol) || (isnan(have) && isnan(want))) || gap > cap;
    beyond_loose += !is_close(want, have, loose, loose);
  }
  double found[] = {max_abs,   max_rel,          sum_abs,             sum_squares,         expected_squares,
                    magnitude, (double)not_zero, (double)beyond_ours, (double)beyond_loose};
  for (int row = 0; row < 9; row++) out[row * threads + thread] = found[row];
}
