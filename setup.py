"""Builds the compiled core. All else about the package is in setup.cfg."""

from glob import glob

import numpy
from setuptools import Extension, setup

core = Extension(
    "rolemaker._core",
    sources=sorted(glob("csrc/*.c")),
    depends=glob("csrc/*.h"),
    include_dirs=[numpy.get_include()],
    extra_compile_args=[
        *("-std=gnu11", "-O3", "-g0", "-fvisibility=hidden"),
        "-ffp-contract=off",  # a fused multiply and add would round differently from NumPy
        "-fno-math-errno",  # or a square root cannot be vector code
        "-fopenmp-simd",  # only the pragma for vector loops; it links nothing
    ],
    optional=True,  # without a compiler the install succeeds, and NumPy does the work
)
setup(ext_modules=[core])
