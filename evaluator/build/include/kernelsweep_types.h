// What the stock build puts before CUDA sources.
#include <torch/types.h>
