"""The parts of `benchmarks.gpu_report`: its runner, its summary, and two kinds of stage."""
