import sys

from lastgood_daemon.cli.main import main

sys.exit(main())
