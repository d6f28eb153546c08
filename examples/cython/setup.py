"""In an environment that has convgrad, Cython and setuptools: python setup.py build_ext --inplace"""

from Cython.Build import cythonize
from setuptools import Extension, setup

import convgrad

setup(ext_modules=cythonize([Extension("filters", ["filters.pyx"], include_dirs=[convgrad.get_include()])]))
