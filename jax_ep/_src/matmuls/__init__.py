"""The grouped matmuls behind `ragged_dot`. None of the kernels is ours."""
