# Small convolutions, one for each feature. The suite runs each in every direction and layout.
# The sizes are uneven, so that swapped axes and kernels' remainders show.
- {op: convolution, label: plain, input: [4, 19, 13, 11], filter: [21, 19, 3, 2], pad: [1, 0]}
- {op: convolution, label: flipped, input: [4, 16, 13, 11], filter: [24, 16, 3, 2], flip: true}
- {op: convolution, label: strided, input: [4, 16, 14, 11], filter: [24, 16, 3, 3], pad: [1, 2], stride: [2, 3]}
- {op: convolution, label: dilated, input: [4, 16, 13, 11], filter: [24, 16, 3, 3], pad: [2, 1], dilation: [3, 2]}
- {op: convolution, label: grouped, input: [4, 16, 13, 11], filter: [24, 4, 3, 3], pad: [1, 1], groups: 4}
- {op: convolution, label: depthwise, input: [4, 24, 9, 7], filter: [24, 1, 3, 3], groups: 24}
- {op: convolution, label: volume, input: [2, 8, 6, 9, 7], filter: [12, 4, 3, 3, 2], pad: [1], stride: [1, 2], dilation: [1, 1, 2], groups: 2}
