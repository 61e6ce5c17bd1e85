import sys

from perfbpfd.outputs.cli import main

sys.exit(main())
