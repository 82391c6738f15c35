"""From fusion groups to kernels, and from functions to host programs."""
