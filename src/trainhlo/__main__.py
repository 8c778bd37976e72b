import sys

from trainhlo.cli import main

sys.exit(main())
