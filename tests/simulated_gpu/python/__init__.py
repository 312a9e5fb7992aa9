"""The Python half of the simulated GPU, which torch loads as a back end. `tests.simulated_gpu` describes the whole."""


def load():
    import torch

    from simulated_gpu import kernels, nccl

    kernels.install()
    nccl.install()
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch._C._cuda_sleep = lambda _cycles: None  # the device is behind the host anyway
