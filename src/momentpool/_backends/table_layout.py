"""The layout of the channel tables, in which fused batch norm passes per-channel values between kernels.

A table has one row for each quantity. Its columns wrap around: column `i` belongs to channel `i % channel_count`, so
that a vector load may start at any channel.
"""

TABLE_PADDING = 32  # columns after the last channel: the lanes of the widest vector that can extend past it

# The rows of the forward table. Batch norm computes `input * scale + shift`.
MEAN_ROW = 0
UNBIASED_VARIANCE_ROW = 1  # for the running statistics
INVERSE_STD_ROW = 2
SCALE_ROW = 3
SHIFT_ROW = 4
FORWARD_ROW_COUNT = 5

# The rows of the backward table. See `kernel_math.compute_norm_grad_input`.
GRAD_WEIGHT_ROW = 0
GRAD_BIAS_ROW = 1
GRAD_MEAN_ROW = 2
GRAD_VARIANCE_ROW = 3
BACKWARD_ROW_COUNT = 4
