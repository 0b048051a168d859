"""Each module has a function `jobs(inputs)` that yields its benchmarks."""
