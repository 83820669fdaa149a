import sys

from .author.cli import main

sys.exit(main())
