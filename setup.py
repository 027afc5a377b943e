"""The metadata is in pyproject.toml. ``src/trtsplit`` links to the top-level source folders."""

from setuptools import find_packages, setup

setup(
    package_dir={"": "src"},
    packages=find_packages("src"),
    package_data={"trtsplit": ["py.typed"], "trtsplit.tools.reports": ["*.html", "*.css", "*.js"]},
)
