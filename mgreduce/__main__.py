"""`python -m mgreduce`."""

import sys

from mgreduce._cli import main

if __name__ == "__main__":
    sys.exit(main())
