"""Takes the place of SGLang's compiled kernels, which it imports but does not call on most CPUs.

Every name in this package, and in any submodule of it, is a function that raises.
"""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"SGLang called the kernel {name}, which is not installed")

    return kernel


class Submodules:
    def find_spec(self, name, *_):
        # SGLang computes with `scalar_type` as it starts, but has a fallback if that is missing.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
