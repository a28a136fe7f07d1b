import sys

from hocket._command import main

sys.exit(main())
