"""The back end for NVIDIA GPUs, which `F.Run` calls `triton`."""
