"""`python -m lanec`."""

import sys

from lanec.cli import main

sys.exit(main())
