"""Spares the tests' processes the collector's walks over all of torch, a tenth of their time.

Python imports this as it starts, in each child that has this folder on its path.
"""

import gc

young, middle, _ = gc.get_threshold()
gc.set_threshold(young, middle, 1000)
