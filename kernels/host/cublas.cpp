// Stands in for what we and candle use of cuBLAS and cuBLASLt.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "counts.h"
#include "stream.h"
#include "tf32.h"

struct cublasContext {
    CUstream_st* stream;
};

namespace {

// Matrices are stored by column.
struct Matrix {
    const void* data;
    cublasOperation_t transposed;
    long long leading, stride;

    template <class T> T& at(int batch, int row, int column) const {
        if (transposed != CUBLAS_OP_N) std::swap(row, column);
        return ((T*)data)[batch * stride + column * leading + row];
    }

    template <class T, class Sum> std::vector<Sum> read(int batch, int rows, int columns) const {
        std::vector<Sum> values(size_t(rows) * columns);
        for (size_t at = 0; at < values.size(); ++at) values[at] = Sum(this->at<T>(batch, at % rows, at / rows));
        return values;
    }

    bool fits(int rows, int columns) const { return leading >= std::max(1, transposed == CUBLAS_OP_N ? rows : columns); }
};

// c = alpha a b + beta c + bias
struct Product {
    int m, n, k, batches;
    const void *alpha, *beta;
    Matrix a, b, c;
    const void* bias;
    bool is_tf32;
};

// Unchecked, and so many times as fast. It sees only copies.
template <class Sum>
__attribute__((no_sanitize("address", "undefined", "bounds-strict"), optimize("O3"))) void add_column(
    Sum* __restrict sums, const Sum* a, const Sum* b, size_t m, size_t k) {
    for (size_t at = 0; at < k; ++at) {
        for (size_t row = 0; row < m; ++row) sums[row] += a[at * m + row] * b[at];
    }
}

template <class T, class Sum, class Out = T> cublasStatus_t multiply(CUstream_st* stream, Product p) {
    if (!p.a.fits(p.m, p.k) || !p.b.fits(p.k, p.n) || !p.c.fits(p.m, p.n)) return CUBLAS_STATUS_INVALID_VALUE;
    emulator::count_launch();
    stream->push([p, alpha = *(const Sum*)p.alpha, beta = *(const Sum*)p.beta] {
        for (int batch = 0; batch < p.batches; ++batch) {
            auto a = p.a.read<T, Sum>(batch, p.m, p.k), b = p.b.read<T, Sum>(batch, p.k, p.n);
            for (auto* operand : {&a, &b}) {
                if (p.is_tf32) std::transform(operand->begin(), operand->end(), operand->begin(), emulator::to_tf32);
            }
            std::vector<Sum> sums;
            for (int column = 0; column < p.n; ++column) {
                sums.assign(p.m, 0);
                add_column(sums.data(), a.data(), b.data() + size_t(column) * p.k, p.m, p.k);
                for (int row = 0; row < p.m; ++row) {
                    Out& output = p.c.at<Out>(batch, row, column);
                    const Sum sum = beta == 0 ? alpha * sums[row] : alpha * sums[row] + beta * Sum(output);
                    output = p.bias ? sum + Sum(((const T*)p.bias)[row]) : sum;
                }
            }
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t multiply(CUstream_st* stream, cudaDataType type, cublasComputeType_t compute, Product product) {
    const bool single = compute == CUBLAS_COMPUTE_32F;
    product.is_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    if (type == CUDA_R_64F && compute == CUBLAS_COMPUTE_64F) return multiply<double, double>(stream, product);
    if (type == CUDA_R_32F && (single || product.is_tf32)) return multiply<float, float>(stream, product);
    if (type == CUDA_R_16F && single) return multiply<__half, float>(stream, product);
    if (type == CUDA_R_16BF && single) return multiply<__nv_bfloat16, float>(stream, product);
    return CUBLAS_STATUS_NOT_SUPPORTED;
}

// What cuBLASLt's descriptors point to.
struct Layout {
    cudaDataType type;
    uint64_t rows, columns;
    int64_t leading;
};

struct Attributes {
    cublasComputeType_t compute;
    std::map<int, uint64_t> values;

    cublasStatus_t set(int attribute, const void* value, size_t size, size_t expected) {
        if (size != expected) return CUBLAS_STATUS_INVALID_VALUE;
        return memcpy(&(values[attribute] = 0), value, size), CUBLAS_STATUS_SUCCESS;
    }
};

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = new cublasContext, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k,
                                         const double* alpha, const double* a, int lda, long long sa, const double* b, int ldb,
                                         long long sb, const double* beta, double* c, int ldc, long long sc, int batches) {
    return cublasGemmStridedBatchedEx(handle, ta, tb, m, n, k, alpha, a, CUDA_R_64F, lda, sa, b, CUDA_R_64F, ldb, sb, beta, c,
                                      CUDA_R_64F, ldc, sc, batches, CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType type, int lda, long long sa,
                                          const void* b, cudaDataType, int ldb, long long sb, const void* beta, void* c,
                                          cudaDataType of_c, int ldc, long long sc, int batches, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
    const Product product = {m, n, k, batches, alpha, beta, {a, ta, lda, sa}, {b, tb, ldb, sb}, {c, CUBLAS_OP_N, ldc, sc}};
    if (of_c == type) return multiply(handle->stream, type, compute, product);
    const bool wide = of_c == CUDA_R_32F && compute == CUBLAS_COMPUTE_32F;
    if (wide && type == CUDA_R_16F) return multiply<__half, float, float>(handle->stream, product);
    if (wide && type == CUDA_R_16BF) return multiply<__nv_bfloat16, float, float>(handle->stream, product);
    return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
    return *layout = cublasLtMatrixLayout_t(new Layout{type, rows, columns, leading}), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute, cudaDataType_t) {
    return *product = cublasLtMatmulDesc_t(new Attributes{compute}), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
    return *wishes = cublasLtMatmulPreference_t(new Attributes), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return delete (Layout*)layout, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return delete (Attributes*)product, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) { return delete (Attributes*)wishes, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute, const void* value, size_t size) {
    return ((Attributes*)product)->set(attribute, value, size, attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? 8 : 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t attribute, const void* value, size_t size) {
    return ((Attributes*)wishes)->set(attribute, value, size, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

// It has no algorithm for a result of one element, so that checks also go the other way.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t result, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t choices[], int* found) {
    choices[0] = {};
    *found = ((Layout*)result)->rows * ((Layout*)result)->columns > 1;
    return *found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void* alpha, const void* a, cublasLtMatrixLayout_t of_a,
                              const void* b, cublasLtMatrixLayout_t of_b, const void* beta, const void* c, cublasLtMatrixLayout_t of_c, void* d,
                              cublasLtMatrixLayout_t of_d, const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
    auto [compute, values] = *(Attributes*)description;
    const Layout left = *(Layout*)of_a, right = *(Layout*)of_b, result = *(Layout*)of_d;
    const auto ta = cublasOperation_t(values[CUBLASLT_MATMUL_DESC_TRANSA]), tb = cublasOperation_t(values[CUBLASLT_MATMUL_DESC_TRANSB]);
    // A layout describes a matrix as it is stored.
    const auto dims = [](Layout x, cublasOperation_t op) { return op == CUBLAS_OP_N ? std::pair{x.rows, x.columns} : std::pair{x.columns, x.rows}; };
    const auto [m, k] = dims(left, ta);
    if (m != result.rows || dims(right, tb) != std::pair{k, result.columns}) return CUBLAS_STATUS_INVALID_VALUE;
    if (c != d || of_c != of_d || values[CUBLASLT_MATMUL_DESC_EPILOGUE] != CUBLASLT_EPILOGUE_BIAS) return CUBLAS_STATUS_NOT_SUPPORTED;
    const Product product = {int(m), int(result.columns), int(k), 1, alpha, beta, {a, ta, left.leading}, {b, tb, right.leading},
                             {d, CUBLAS_OP_N, result.leading}, (void*)values[CUBLASLT_MATMUL_DESC_BIAS_POINTER]};
    return multiply(stream, result.type, compute, product);
}
