"""The kernels, and the way to launch them, that the CUDA and Ascend back ends share."""
