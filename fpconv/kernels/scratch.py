from fpconv.kernels.threads import scratch as scratch
