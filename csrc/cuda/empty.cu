// Never launched. The driver says how many clusters fit a device only if it is given a kernel.
extern "C" __global__ void __launch_bounds__(THREADS) empty() {}
