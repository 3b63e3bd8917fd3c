"""The entry point of `python -m jmcts`."""

import sys

from jmcts.cli import main

sys.exit(main())
