// All that the split must keep. Each kernel adds to x, and `run` returns x + 127.
#include <torch/extension.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cooperative_groups.h>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

#define INLINE __device__ __forceinline__
#define LAUNCH(N) add_constant<N><<<1, threads, 0, stream>>>(data, n)
#ifndef STEP
#define STEP 0
#endif

constexpr int kThreads = 64;
enum class Mode { Skip, Add };
__constant__ float weights[2];
__device__ const float* unused_pointer;
static torch::Tensor last_result;

struct Offset {
  float value;
  __host__ __device__ Offset(float v) : value{v} {}
  __device__ float operator()(float x) const { return __fadd_rn(x, value); }
};

INLINE int position() { return blockIdx.x * blockDim.x + cg::this_thread_block().thread_rank(); }
__host__ __device__ int blocks_for(int n) { return (n + kThreads - 1) / kThreads; }

namespace {
template <typename scalar_t, Mode mode>
__global__ void __launch_bounds__(kThreads) add_one(scalar_t* __restrict__ x, int n) {
  if (position() < n && mode == Mode::Add) x[position()] += scalar_t(1);
}
}  // namespace

template <int N>
static __global__ void add_constant(float* x, int n) {
  if (position() < n) x[position()] += N;
}

namespace inner {
__global__ void add_weights(float* x, int n) {
  extern __shared__ float staged[];
  const char* decoy = "}<<<";
  staged[threadIdx.x] = weights[0] + weights[1] + (decoy[0] != '}');
  if (position() < n) x[position()] += staged[threadIdx.x];
}
}  // namespace inner

template <class Op>
__global__ void apply(float* x, int n, Op op) {
  if (position() < n) x[position()] = op(x[position()]);
}

extern "C" __global__ void add_half(float* x, int n, __half step) {
  if (position() < n) x[position()] += __half2float(step) + __sinf(0.f) / x[0];
}

template <typename scalar_t>
__global__ void add_step(torch::PackedTensorAccessor32<scalar_t, 1, torch::RestrictPtrTraits> x) {
  if (position() < x.size(0)) x[position()] += STEP;
}

torch::Tensor run(torch::Tensor x) {
  x = x.clone();
  const int n = x.numel(), threads = min(kThreads, max(n, 1));
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "add_one", [&] {
    add_one<scalar_t, Mode::Add><<<blocks_for(n), kThreads>>>(x.data_ptr<scalar_t>(), n);
  });
  float* data = x.data_ptr<float>();
  if (n > 0) LAUNCH(2); else LAUNCH(3);
  if (false) LAUNCH(5);
  if constexpr (false) LAUNCH(6);
  const float values[] = {4, 8};
  cudaMemcpyToSymbol(weights, values, sizeof(weights));
  C10_CUDA_CHECK(cudaMemcpyToSymbol(unused_pointer, &data, sizeof(data)));
  cudaFuncSetAttribute(inner::add_weights, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
  inner::add_weights<<<dim3(1, 1), threads,
                       65536>>>(data, n);
  apply<<<1, threads>>>(data, n, Offset(16));
  add_half<<<1, threads>>>(data, n, __float2half(32.f));
  add_step<float><<<1, threads>>>(x.packed_accessor32<float, 1, torch::RestrictPtrTraits>());
  return last_result = x;
}
