# GEMM sizes from four workloads that AMD tuned rocBLAS for, from the largest to the smallest.
# Column-major: nn.Linear(k, m) on n rows is TN.

# BERT-base: the vocabulary, the feed-forward layer and its gradients, attention, and the heads
- {op: gemm, label: bert, m: 30522, n: 640, k: 768, transpose: TN}
- {op: gemm, label: bert, m: 768, n: 320, k: 30522}
- {op: gemm, label: bert, m: 3072, n: 4096, k: 768}
- {op: gemm, label: bert, m: 768, n: 4096, k: 3072, transpose: TN}
- {op: gemm, label: bert, m: 768, n: 3072, k: 4096, transpose: NT}
- {op: gemm, label: bert, m: 768, n: 4096, k: 768}
- {op: gemm, label: bert, m: 128, n: 128, k: 64, batch: 384, transpose: TN}
- {op: gemm, label: bert, m: 768, n: 16, k: 768}
- {op: gemm, label: bert, m: 2, n: 32, k: 768, transpose: TN}

# DLRM, whose products add into their result
- {op: gemm, label: dlrm, m: 2048, n: 2048, k: 512, transpose: NT, alpha: -1, beta: 1}
- {op: gemm, label: dlrm, m: 1600, n: 512, k: 1024, alpha: -1, beta: 1}
- {op: gemm, label: dlrm, m: 1024, n: 200, k: 560, transpose: TN, alpha: -1, beta: 1}
- {op: gemm, label: dlrm, m: 1024, n: 512, k: 1, alpha: -1, beta: 1}
- {op: gemm, label: dlrm, m: 2048, n: 1, k: 512, transpose: NT, alpha: -1, beta: 1}

# Phantom: very long and very wide
- {op: gemm, label: phantom, m: 17152, n: 8976, k: 256, transpose: TN}
- {op: gemm, label: phantom, m: 256, n: 8976, k: 11008}
- {op: gemm, label: phantom, m: 1024, n: 256, k: 7680, transpose: NT}
- {op: gemm, label: phantom, m: 2048, n: 114, k: 512, transpose: TN}

# Winograd convolutions, as a batch of one product for each point of a tile
- {op: gemm, label: winograd, m: 512, n: 486, k: 800, batch: 36, transpose: NT}
- {op: gemm, label: winograd, m: 224, n: 224, k: 128, batch: 64, transpose: NT}
- {op: gemm, label: winograd, m: 256, n: 256, k: 32, batch: 36, transpose: NT}
- {op: gemm, label: winograd, m: 1, n: 16, k: 640, batch: 64, transpose: NT}
