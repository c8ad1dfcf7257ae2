// What nvcc gives the host code of a .cu file, for when g++ compiles it instead.
#include <cuda.h>
#include <cuda_runtime.h>

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, struct CUstream_st* stream = 0);

// These matter only to the device's file.
#undef __launch_bounds__
#undef __maxnreg__
#undef __cluster_dims__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __grid_constant__

#define KERNELSWEEP_MIN_MAX(T, A, B)                                 \
  static inline T min(A a, B b) { return (T)a < (T)b ? (T)a : (T)b; } \
  static inline T max(A a, B b) { return (T)a > (T)b ? (T)a : (T)b; }
#define KERNELSWEEP_INTEGERS(T)                            \
  KERNELSWEEP_MIN_MAX(T, T, T)                             \
  KERNELSWEEP_MIN_MAX(unsigned T, unsigned T, unsigned T)  \
  KERNELSWEEP_MIN_MAX(unsigned T, T, unsigned T)           \
  KERNELSWEEP_MIN_MAX(unsigned T, unsigned T, T)
KERNELSWEEP_INTEGERS(int)
KERNELSWEEP_INTEGERS(long)
KERNELSWEEP_INTEGERS(long long)
static inline float min(float a, float b) { return fminf(a, b); }
static inline float max(float a, float b) { return fmaxf(a, b); }
static inline double min(double a, double b) { return fmin(a, b); }
static inline double max(double a, double b) { return fmax(a, b); }
static inline double min(float a, double b) { return fmin(double(a), b); }
static inline double max(float a, double b) { return fmax(double(a), b); }
static inline double min(double a, float b) { return fmin(a, double(b)); }
static inline double max(double a, float b) { return fmax(a, double(b)); }

// cuda_runtime.h keeps the forms of these that take a variable or a kernel for nvcc alone.
template <class T>
const void* kernelsweep_address(const T& symbol) { return (const void*)&symbol; }
inline const void* kernelsweep_address(const void* address) { return address; }

template <class T>
cudaError_t kernelsweep_to_symbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                  cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  return cudaMemcpyToSymbol(kernelsweep_address(symbol), from, bytes, offset, kind);
}
template <class T>
cudaError_t kernelsweep_to_symbol_async(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                        cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t stream = 0) {
  return cudaMemcpyToSymbolAsync(kernelsweep_address(symbol), from, bytes, offset, kind, stream);
}
template <class T>
cudaError_t kernelsweep_from_symbol(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  return cudaMemcpyFromSymbol(to, kernelsweep_address(symbol), bytes, offset, kind);
}
template <class T>
cudaError_t kernelsweep_symbol_address(void** address, const T& symbol) {
  return cudaGetSymbolAddress(address, kernelsweep_address(symbol));
}
template <class T>
cudaError_t kernelsweep_set_attribute(T* kernel, cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute((const void*)kernel, attribute, value);
}
template <class T>
cudaError_t kernelsweep_set_cache_config(T* kernel, cudaFuncCache config) {
  return cudaFuncSetCacheConfig((const void*)kernel, config);
}
template <class T>
cudaError_t kernelsweep_get_attributes(cudaFuncAttributes* attributes, T* kernel) {
  return cudaFuncGetAttributes(attributes, (const void*)kernel);
}
#define cudaMemcpyToSymbol kernelsweep_to_symbol
#define cudaMemcpyToSymbolAsync kernelsweep_to_symbol_async
#define cudaMemcpyFromSymbol kernelsweep_from_symbol
#define cudaGetSymbolAddress kernelsweep_symbol_address
#define cudaFuncSetAttribute kernelsweep_set_attribute
#define cudaFuncSetCacheConfig kernelsweep_set_cache_config
#define cudaFuncGetAttributes kernelsweep_get_attributes

// Their headers are left out of the host's file, but its using-directives stay.
namespace nvcuda::wmma {}
namespace cooperative_groups {}
namespace cub {}

// torch declares this only for nvcc.
#if __has_include(<torch/headeronly/core/TensorAccessor.h>)
namespace torch::headeronly {
template <typename T>
struct RestrictPtrTraits {
  typedef T* __restrict__ PtrType;
};
}  // namespace torch::headeronly
namespace at {
using torch::headeronly::RestrictPtrTraits;
}
#endif
