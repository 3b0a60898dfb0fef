"""`python -m gradkiln`."""

import sys

from gradkiln.cli.main import main

sys.exit(main())
