import sys

from perfbpfd.cli import main

sys.exit(main())
