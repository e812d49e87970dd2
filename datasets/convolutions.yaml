# Shapes on which cuDNN has regressed, or on which the layout or the padding matters.
# They were collected by the authors of google/nvidia_libs_test. The labels are ours.
# `algorithm` is the one that was slow. An NVIDIA GPU runs it; elsewhere PyTorch chooses.

# Slower from cuDNN 7.1.4 to 7.3.0, on Volta
- {op: convolution, label: slow-in-7.3.0, input: [128, 56, 20, 20], filter: [160, 56, 5, 5], layout: NHWC, algorithm: FWD_ALGO_IMPLICIT_PRECOMP_GEMM}
- {op: convolution, label: slow-in-7.3.0, input: [512, 64, 27, 27], filter: [192, 64, 5, 5], pad: [2, 2], layout: NHWC, direction: backward-data, algorithm: BWD_DATA_ALGO_1}

# Slower from 7.3.0 to 7.3.1
- {op: convolution, label: slow-in-7.3.1, input: [128, 128, 32, 32], filter: [256, 128, 5, 1], pad: [2, 0], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_1}
- {op: convolution, label: slow-in-7.3.1, input: [128, 128, 32, 32], filter: [1024, 128, 1, 1], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_0}
- {op: convolution, label: slow-in-7.3.1, input: [128, 1024, 32, 32], filter: [1024, 1024, 1, 1], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_0}
- {op: convolution, label: slow-in-7.3.1, input: [128, 1024, 32, 32], filter: [768, 1024, 1, 1], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_0}

# Channel counts that are no multiple of 16. The source lists the second twice.
- {op: convolution, label: odd-channels, input: [128, 88, 20, 20], filter: [160, 88, 5, 5], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_1}
- {op: convolution, label: odd-channels, input: [128, 56, 20, 20], filter: [160, 56, 5, 5], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_1}
- {op: convolution, label: odd-channels, input: [128, 56, 20, 20], filter: [160, 56, 5, 5], layout: NHWC, direction: backward-filter, algorithm: BWD_FILTER_ALGO_1}

# Few channels, where NCHW beat NHWC in cuDNN 7.4
- {op: convolution, label: few-channels, input: [128, 9, 32, 32], filter: [160, 9, 2, 2], stride: [2, 2], direction: backward-data, algorithm: BWD_DATA_ALGO_0}
- {op: convolution, label: few-channels, input: [128, 9, 32, 32], filter: [160, 9, 2, 2], stride: [2, 2], direction: backward-data, algorithm: BWD_DATA_ALGO_1}
- {op: convolution, label: few-channels, input: [128, 8, 32, 32], filter: [160, 8, 2, 2], stride: [2, 2], direction: backward-data, algorithm: BWD_DATA_ALGO_1}
- {op: convolution, label: few-channels, input: [128, 8, 32, 32], filter: [40, 8, 2, 2], stride: [2, 2], direction: backward-data, algorithm: BWD_DATA_ALGO_0}
- {op: convolution, label: few-channels, input: [128, 8, 32, 32], filter: [40, 8, 2, 2], stride: [2, 2], direction: backward-data, algorithm: BWD_DATA_ALGO_1}
- {op: convolution, label: few-channels, input: [128, 9, 32, 32], filter: [160, 9, 2, 2], stride: [2, 2], layout: NHWC, direction: backward-data, algorithm: BWD_DATA_ALGO_1}
- {op: convolution, label: few-channels, input: [128, 8, 32, 32], filter: [160, 8, 2, 2], stride: [2, 2], layout: NHWC, direction: backward-data, algorithm: BWD_DATA_ALGO_1}
- {op: convolution, label: few-channels, input: [128, 8, 32, 32], filter: [40, 8, 2, 2], stride: [2, 2], layout: NHWC, direction: backward-data, algorithm: BWD_DATA_ALGO_1}

# Nearly all of its 2.9 TFLOP multiply padding
- {op: convolution, label: large-padding, input: [512, 3072, 3, 3], filter: [1, 3072, 32, 32], pad: [29, 29], direction: backward-filter, algorithm: BWD_FILTER_ALGO_0}
