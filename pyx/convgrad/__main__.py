"""``python -m convgrad``"""

from convgrad._launcher.command_line import main

if __name__ == "__main__":
    main()
