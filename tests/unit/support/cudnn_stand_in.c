/* cuDNN's legacy convolution API on the CPU. It checks each argument, and computes by definition.
 *
 * Built with -DWITH_CUDNN_H beside the real headers, any signature that differs is an error. */

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDNN_H
#include <cudnn.h>
#else
typedef struct cudnnContext *cudnnHandle_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct cudnnTensorStruct *cudnnTensorDescriptor_t;
typedef struct cudnnFilterStruct *cudnnFilterDescriptor_t;
typedef struct cudnnConvolutionStruct *cudnnConvolutionDescriptor_t;
typedef int cudnnStatus_t, cudnnDataType_t, cudnnTensorFormat_t, cudnnConvolutionMode_t,
    cudnnMathType_t, cudnnConvolutionFwdAlgo_t, cudnnConvolutionBwdDataAlgo_t,
    cudnnConvolutionBwdFilterAlgo_t;
#endif

enum { FLOAT = 0, HALF = 2, BFLOAT16 = 9, BAD_PARAM = 2000, NOT_SUPPORTED_SHAPE = 3002 };
enum { HANDLE = 71, TENSOR, FILTER, CONVOLUTION };
enum { FORWARD, BACKWARD_DATA, BACKWARD_FILTER };
static const int algorithm_counts[] = {8, 6, 7};

/* Four dimensions are kept as five, with a last one of size 1. */
typedef struct {
  int kind, type, rank, size[5], stride[5];
  int pad[3], step[3], dilation[3], mode, math, groups;
} Descriptor;

/* Tests set these. Each of the first three has a bit for each algorithm's number. */
int unsupported, wrong, crashing, nchw_only;
/* And they read these. */
int live_descriptors, last_algorithm, last_math, last_compute_type;
void *last_stream;

static char message[200];

#define REQUIRE(condition) \
  if (!(condition)) return snprintf(message, sizeof message, "%s", #condition), BAD_PARAM
#define AS(kind_, name, pointer) \
  Descriptor *name = (Descriptor *)pointer; \
  REQUIRE(name && name->kind == kind_)

const char *cudnnGetErrorString(cudnnStatus_t status) {
  return status == NOT_SUPPORTED_SHAPE ? "CUDNN_STATUS_NOT_SUPPORTED_SHAPE"
         : status == BAD_PARAM         ? "CUDNN_STATUS_BAD_PARAM"
                                       : "CUDNN_STATUS_EXECUTION_FAILED";
}

void cudnnGetLastErrorString(char *out, size_t size) {
  snprintf(out, size, "%s", message);
  message[0] = 0;
}

static void *made(int kind) {
  Descriptor *new = malloc(sizeof *new);
  *new = (Descriptor){kind, .size = {1, 1, 1, 1, 1}, .step = {1, 1, 1}, .groups = 1};
  return new;
}

#define LIFETIME(Name, KIND) \
  cudnnStatus_t cudnnCreate##Name##Descriptor(cudnn##Name##Descriptor_t *out) { \
    return *out = made(KIND), live_descriptors++, 0; \
  } \
  cudnnStatus_t cudnnDestroy##Name##Descriptor(cudnn##Name##Descriptor_t pointer) { \
    AS(KIND, d, pointer); \
    return d->kind = 0, live_descriptors--, 0; /* never freed, so that a later use is refused */ \
  }
LIFETIME(Tensor, TENSOR)
LIFETIME(Filter, FILTER)
LIFETIME(Convolution, CONVOLUTION)

cudnnStatus_t cudnnCreate(cudnnHandle_t *out) { return *out = made(HANDLE), 0; }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  AS(HANDLE, h, handle);
  return last_stream = stream, 0;
}

static int shaped(Descriptor *d, int type, int rank, const int size[]) {
  REQUIRE(type == FLOAT || type == HALF || type == BFLOAT16);
  REQUIRE(rank == 4 || rank == 5);
  d->type = type, d->rank = rank;
  for (int i = 0; i < rank; i++) REQUIRE((d->size[i] = size[i]) > 0);
  return 0;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int size[], const int stride[]) {
  AS(TENSOR, d, tensor);
  if (shaped(d, type, rank, size)) return BAD_PARAM;
  for (int i = 0; i < rank; i++) REQUIRE((d->stride[i] = stride[i]) > 0);
  return 0;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int size[]) {
  static const int innermost_first[2][5] = {{4, 3, 2, 1, 0}, {1, 4, 3, 2, 0}};
  AS(FILTER, d, filter);
  REQUIRE(format == 0 || format == 1);
  if (shaped(d, type, rank, size)) return BAD_PARAM;
  for (int i = 0, stride = 1; i < 5; i++) {
    int axis = innermost_first[format][i];
    d->stride[axis] = stride, stride *= d->size[axis];
  }
  return 0;
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t convolution, int rank,
                                              const int pad[], const int step[],
                                              const int dilation[], cudnnConvolutionMode_t mode,
                                              cudnnDataType_t type) {
  AS(CONVOLUTION, d, convolution);
  REQUIRE((rank == 2 || rank == 3) && (mode == 0 || mode == 1) && (type == FLOAT || type == HALF));
  d->rank = rank, d->mode = mode, d->type = type;
  for (int i = 0; i < rank; i++)
    REQUIRE((d->pad[i] = pad[i]) >= 0 && (d->step[i] = step[i]) > 0 &&
            (d->dilation[i] = dilation[i]) > 0);
  return 0;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t convolution, int groups) {
  AS(CONVOLUTION, d, convolution);
  REQUIRE((d->groups = groups) > 0);
  return 0;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t convolution,
                                          cudnnMathType_t math) {
  AS(CONVOLUTION, d, convolution);
  REQUIRE((d->math = math) >= 0 && math <= 3);
  return 0;
}

static float load(const Descriptor *d, const void *data, long at) {
  if (d->type == FLOAT) return ((float *)data)[at];
  uint32_t bits = ((uint16_t *)data)[at];
  if (d->type == BFLOAT16) return (union { uint32_t bits; float value; }){bits << 16}.value;
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  return exponent == 31 ? NAN : bits >> 15 ? -size : size;
}

static double rounded(double value, int type) {
  if (type == FLOAT || !value) return (float)value;
  int last_bit = type == HALF ? fmax(ilogb(value), -14) - 10 : ilogb(value) - 7;
  return ldexp(rint(ldexp(value, -last_bit)), last_bit);
}

static void store(const Descriptor *d, void *data, long at, double exact) {
  union { float value; uint32_t bits; } as = {rounded(exact, d->type)};
  if (d->type == FLOAT) ((float *)data)[at] = as.value;
  if (d->type == BFLOAT16) ((uint16_t *)data)[at] = as.bits >> 16;
  if (d->type != HALF) return;
  int sign = as.bits >> 31 << 15;
  as.value = fabsf(as.value) * 0x1p-112f; /* moves FP32's exponent to FP16's */
  ((uint16_t *)data)[at] = sign | as.bits >> 13;
}

static int workspace(int direction, void *handle, void *x_, void *w_, void *y_, void *c_,
                     int algorithm, size_t *bytes) {
  AS(HANDLE, h, handle);
  AS(TENSOR, x, x_);
  AS(FILTER, w, w_);
  AS(TENSOR, y, y_);
  AS(CONVOLUTION, c, c_);
  REQUIRE(algorithm >= 0 && algorithm < algorithm_counts[direction]);
  REQUIRE(x->type == w->type && x->type == y->type && (c->type == FLOAT || x->type == HALF));
  REQUIRE(x->rank == w->rank && x->rank == y->rank && x->rank == c->rank + 2);
  REQUIRE(x->size[0] == y->size[0] && y->size[1] == w->size[0]);
  REQUIRE(x->size[1] == w->size[1] * c->groups && w->size[0] % c->groups == 0);
  for (int i = 0; i < 3; i++) {
    int reach = x->size[i + 2] + 2 * c->pad[i] - c->dilation[i] * (w->size[i + 2] - 1);
    REQUIRE(y->size[i + 2] == (reach - 1) / c->step[i] + 1);
  }
  if (unsupported >> algorithm & 1 || (nchw_only && x->stride[1] == 1)) return NOT_SUPPORTED_SHAPE;
  return *bytes = 1000 * algorithm, 0;
}

static long count(const Descriptor *d, int from) {
  return from == 5 ? 1 : d->size[from] * count(d, from + 1);
}

/* Sets the indices of the nth element, from that axis on. */
static void unravel(const Descriptor *d, int from, long n, int index[5]) {
  for (int i = 4; i >= from; n /= d->size[i--]) index[i] = n % d->size[i];
}

static long offset(const Descriptor *d, const int index[5]) {
  long at = 0;
  for (int i = 0; i < 5; i++) at += (long)index[i] * d->stride[i];
  return at;
}

static int convolve(int direction, void *handle, void *descriptors[3], const void *data[3],
                    void *convolution, int algorithm, void *space, size_t bytes, const float *alpha,
                    const float *beta) {
  Descriptor *x = descriptors[0], *w = descriptors[1], *y = descriptors[2], *c = convolution;
  size_t needed;
  int status = workspace(direction, handle, x, w, y, c, algorithm, &needed);
  if (status) return status;
  REQUIRE(data[0] && data[1] && data[2] && alpha && beta && bytes == needed && (space || !bytes));
  if (crashing >> algorithm & 1) return 5000;
  if (bytes) memset(space, 0, bytes);
  last_algorithm = algorithm, last_math = c->math, last_compute_type = c->type;

  int written = (int[]){2, 0, 1}[direction], at_y[5], at_w[5], at_x[5];
  Descriptor *result = descriptors[written];
  double *totals = calloc(count(result, 0), sizeof *totals);
  for (long output = 0; output < count(y, 0); output++) {
    unravel(y, 0, output, at_y);
    for (long term = wrong >> algorithm & 1; term < count(w, 1); term++) {
      unravel(w, 1, term, at_w);
      at_w[0] = at_y[1], at_x[0] = at_y[0];
      at_x[1] = at_y[1] / (w->size[0] / c->groups) * w->size[1] + at_w[1];
      int inside = 1;
      for (int i = 2; i < 5; i++) {
        int tap = c->mode ? at_w[i] : w->size[i] - 1 - at_w[i];
        at_x[i] = at_y[i] * c->step[i - 2] + tap * c->dilation[i - 2] - c->pad[i - 2];
        inside &= at_x[i] >= 0 && at_x[i] < x->size[i];
      }
      if (!inside) continue;
      long at[3] = {offset(x, at_x), offset(w, at_w), offset(y, at_y)};
      double product = 1;
      for (int i = 0; i < 3; i++)
        if (i != written) product *= load(descriptors[i], data[i], at[i]);
      totals[at[written]] = rounded(totals[at[written]] + product, c->type);
    }
  }
  for (long at = 0; at < count(result, 0); at++) {
    double before = *beta ? *beta * load(result, data[written], at) : 0;
    store(result, (void *)data[written], at, *alpha * totals[at] + before);
  }
  return free(totals), 0;
}

#define TENSOR_ const cudnnTensorDescriptor_t
#define FILTER_ const cudnnFilterDescriptor_t
/* Each direction has its own order for the three tensors: two operands, and then the result. */
#define DIRECTION(Name, NUMBER, Algorithm, A, a, B, b, R, r) \
  cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize( \
      cudnnHandle_t handle, A a, B b, const cudnnConvolutionDescriptor_t c, R r, \
      Algorithm algorithm, size_t *bytes) { \
    return workspace(NUMBER, handle, x, w, y, c, algorithm, bytes); \
  } \
  cudnnStatus_t cudnnConvolution##Name( \
      cudnnHandle_t handle, const void *alpha, A a, const void *a##_data, B b, \
      const void *b##_data, const cudnnConvolutionDescriptor_t c, Algorithm algorithm, \
      void *space, size_t bytes, const void *beta, R r, void *r##_data) { \
    return convolve(NUMBER, handle, (void *[]){x, w, y}, (const void *[]){x_data, w_data, y_data}, \
                    c, algorithm, space, bytes, alpha, beta); \
  }
DIRECTION(Forward, FORWARD, cudnnConvolutionFwdAlgo_t, TENSOR_, x, FILTER_, w, TENSOR_, y)
DIRECTION(BackwardData, BACKWARD_DATA, cudnnConvolutionBwdDataAlgo_t, FILTER_, w, TENSOR_, y,
          TENSOR_, x)
DIRECTION(BackwardFilter, BACKWARD_FILTER, cudnnConvolutionBwdFilterAlgo_t, TENSOR_, x, TENSOR_, y,
          FILTER_, w)
