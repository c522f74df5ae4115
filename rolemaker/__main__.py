import sys

from rolemaker.cli.main import main

sys.exit(main())
