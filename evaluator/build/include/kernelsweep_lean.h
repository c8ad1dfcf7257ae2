// The part of torch/extension.h that kernels use. g++ instantiates the templates behind a header's
// inline functions anew in every file, precompiled or not, and the whole header has many times more.
// Host code is parsed against the whole header first, so this one never decides what is an error.

// Python.h brings <math.h> and <stdlib.h>, which decide what `abs` and `sqrt` do with a float.
#ifndef KERNELSWEEP_NO_PYTHON
#include <torch/csrc/python_headers.h>
#endif

#include <ATen/Dispatch.h>
#ifndef AT_PER_OPERATOR_HEADERS
#include <ATen/Functions.h>
#endif
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cfloat>
#include <iostream>
#include <map>
#include <numeric>
#include <set>

#ifndef KERNELSWEEP_NO_PYTHON
#include "kernelsweep_binding.h"

namespace torch {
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
#endif
