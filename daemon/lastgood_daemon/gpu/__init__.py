"""GPU health, read through NVML.

A driver call can block for minutes, or for good, and cannot be interrupted. So NVML is called only from
background threads, two per GPU (samples and Xid events), which publish plain data under a lock that is never
held across a call. Readers get the last data with its age.

    watch      GpuWatch, which starts the threads and hands out their data
    health     the decisions, as pure functions of `state`
    device     one GPU's state, kept up by two `poller` threads
    nvml       every call into pynvml
"""
