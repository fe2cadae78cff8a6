"""The matmul core, the weight formats that it multiplies, and the linear kernel on top."""
