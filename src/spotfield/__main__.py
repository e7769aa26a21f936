import sys

from spotfield._cli import main

if __name__ == "__main__":
    sys.exit(main())
