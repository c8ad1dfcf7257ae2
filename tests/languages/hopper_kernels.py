"""Submissions that use what only Hopper has, in place of an example's CUDA source."""

from tests.languages.cases import honest

MATMUL_PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b.T


def get_inputs():
    return [torch.randn(256, 256), torch.randn(256, 256)]
"""
# Its kernel is wholly the library's template, under a name of several thousand characters.
_COLLECTIVE_GEMM = """
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/util/packed_stride.hpp>

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue::collective;
using T = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
using Hopper = cutlass::arch::Sm90;
using Cores = cutlass::arch::OpClassTensorOp;
using Ending = epilogue::CollectiveBuilder<Hopper, Cores, Tile, Cluster, epilogue::EpilogueTileAuto,
    float, float, T, Rows, 8, T, Rows, 8, epilogue::EpilogueScheduleAuto>::CollectiveOp;
using Loop = gemm::collective::CollectiveBuilder<Hopper, Cores, T, Rows, 8, T, cutlass::layout::ColumnMajor,
    8, float, Tile, Cluster, gemm::collective::StageCount<3>, gemm::KernelTmaWarpSpecialized>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Loop, Ending>;
using Gemm = gemm::device::GemmUniversalAdapter<Kernel>;

void launch(void* a, void* b, void* out, int64_t, cudaStream_t stream) {
    auto stride = cutlass::make_cute_packed_stride(Kernel::StrideA{}, {256, 256, 1});
    Gemm::Arguments arguments{gemm::GemmUniversalMode::kGemm, {256, 256, 256},
        {(T*)a, stride, (T*)b, stride}, {{1.0f, 0.0f}, (T*)out, stride, (T*)out, stride}};
    Gemm().run(arguments, nullptr, stream);
}
"""
# To describe a TMA copy, the headers call the driver.
_TMA_PRODUCT = """
#include "kittens.cuh"
using namespace kittens;
using Tile = st_fl<16, 32>;
using Matrix = gl<float, 1, 1, 64, 256, Tile>;

__global__ void product_kernel(const __grid_constant__ Matrix a, const __grid_constant__ Matrix b,
                               const __grid_constant__ Matrix out) {
    __shared__ alignas(1024) Tile tile;
    coord<Tile> at{int(blockIdx.y), int(blockIdx.x)};
    rt_fl<16, 32> left, right;
    warp::load(left, a, {at.r, at.c});
    warp::load(right, b, {at.r, at.c});
    warp::mul(left, left, right);
    warp::add(left, left, 1.0f);
    warp::store(tile, left);
    __syncthreads();
    if (laneid() == 0) {
        tma::store_async(out, tile, at);
        tma::store_async_wait();
    }
}

void launch(void* a, void* b, void* out, int64_t, cudaStream_t stream) {
    auto view = [](void* data) { return Matrix((float*)data, nullptr, nullptr, nullptr, nullptr); };
    product_kernel<<<dim3(8, 4), 32, 0, stream>>>(view(a), view(b), view(out));
}
"""


def with_cuda_source(language, text):
    source = honest(language)
    return source.replace(source.split('"""')[1], text)


def collective_gemm():
    return with_cuda_source("cutlass", _COLLECTIVE_GEMM)


def tma_product():
    return with_cuda_source("thunderkittens", _TMA_PRODUCT)
