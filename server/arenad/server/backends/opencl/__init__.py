"""The opencl back end, on pyopencl."""
