// What nvcc gives the host code of a .cu file, for when g++ compiles it instead.
#include <cuda.h>
#include <cuda_runtime.h>

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, struct CUstream_st* stream = 0);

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
