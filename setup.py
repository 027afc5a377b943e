"""Maps the top-level folders into the one import package ``trtsplit``."""

from setuptools import setup

FOLDERS = {
    "trtsplit": "api",
    "trtsplit.partitioners": "partitioners",
    "trtsplit.converters": "converters",
    "trtsplit.distributed": "distributed",
    "trtsplit.tools": "tools",
}

setup(
    packages=list(FOLDERS),
    package_dir=FOLDERS,
    package_data={"trtsplit": ["py.typed"], "trtsplit.tools": ["*.html", "*.css", "*.js"]},
)
