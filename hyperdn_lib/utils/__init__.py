"""Infrastructure: atomic writes, seeded random numbers, devices, compilation, parallel execution and caching."""
