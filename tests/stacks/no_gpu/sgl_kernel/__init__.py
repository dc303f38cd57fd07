"""In the place of SGLang's compiled kernels. SGLang imports them by name, and on a CPU runs PyTorch forms instead."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*arguments, **keywords):
        raise NotImplementedError(f"the kernel sgl_kernel.{name} is not installed")

    return absent
