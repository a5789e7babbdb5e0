"""TV and TGV: the compiled primal–dual kernels, their driver, and the solvers that the paper used."""
