// The part of torch/extension.h that kernels use. g++ instantiates the templates behind a header's
// inline functions anew in every file, precompiled or not, and the whole header has many times more.
// Code is parsed against the whole header first, so this one never decides what is an error.

// Python.h brings <math.h> and <stdlib.h>, which decide what `abs` and `sqrt` do with a float.
#include <torch/csrc/python_headers.h>

#include <ATen/Dispatch.h>
#include <ATen/Functions.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIndexing.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/generated/variable_factories.h>

#include <iomanip>
#include <iostream>
#include <map>
#include <numeric>
#include <set>

#include "kernelsweep_binding.h"

namespace torch {
using namespace at;
using std::nullopt;
using std::optional;
using Dtype = at::ScalarType;
constexpr auto kUInt8 = at::kByte, kInt8 = at::kChar, kInt16 = at::kShort, kInt32 = at::kInt;
constexpr auto kInt64 = at::kLong, kFloat16 = at::kHalf, kFloat32 = at::kFloat, kFloat64 = at::kDouble;
constexpr auto kU8 = kUInt8, kI8 = kInt8, kI16 = kInt16, kI32 = kInt32, kI64 = kInt64;
constexpr auto kF16 = kFloat16, kF32 = kFloat32, kF64 = kFloat64;

template <class Result, class... Args>
kernelsweep::Wrapped<Result, Args...> wrap_pybind_function(Result (*function)(Args...)) {
  return {function};
}
}  // namespace torch

#define KERNELSWEEP_MODULE(name, module)                                       \
  static void kernelsweep_define(kernelsweep::Module&);                        \
  extern "C" __attribute__((visibility("default"))) PyObject* PyInit_##name() { \
    return kernelsweep::initialize(kernelsweep_define);                        \
  }                                                                            \
  void kernelsweep_define(kernelsweep::Module& module)
#define PYBIND11_MODULE(name, module) KERNELSWEEP_MODULE(name, module)
