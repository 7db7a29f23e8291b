"""Maps the two packages to their folders. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["bipcl", "bipcl.*"]) + find_packages("kernels"),
    package_dir={"bipcl": "bipcl", "bipcl_kernels": "kernels/bipcl_kernels"},
    package_data={"": ["py.typed", "*.html"]},
)
