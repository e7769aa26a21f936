import sys

from spotfield._cli import command

if __name__ == "__main__":
    sys.exit(command())
