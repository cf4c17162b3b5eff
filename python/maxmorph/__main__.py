"""`python -m maxmorph` is the `maxmorph` command."""

import sys

from maxmorph.cli import main

if __name__ == "__main__":
    sys.exit(main())
