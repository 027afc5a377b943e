"""``trtsplit visualize`` as a script: python tools/visualize_partitions.py MODEL_OR_PLAN -o report.html"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Python puts this folder first, where its files would hide a model's own modules of the same names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    try:
        from trtsplit.tools.cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install the project first: pip install -e .")
    sys.exit(main(["visualize", *sys.argv[1:]]))
