import sys

from sm12x_plugin.cli import main

sys.exit(main())
