#!/usr/bin/env python
"""Train or evaluate: python tools/train_net.py --config-file NAME [--data DIR] [KEY VALUE ...]"""

from coal_d2.cli.train_net import main

if __name__ == "__main__":
    main()
