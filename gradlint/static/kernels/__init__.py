"""How a Function calls its Triton and C kernels. What they compute stays unknown."""
