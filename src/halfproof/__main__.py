"""`python -m halfproof`, which is how torchrun starts it."""

import sys

from halfproof.cli import main

if __name__ == "__main__":
    sys.exit(main())
