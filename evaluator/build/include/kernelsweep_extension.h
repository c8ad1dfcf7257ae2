// What the stock build puts before C++ sources.
#include <torch/extension.h>
