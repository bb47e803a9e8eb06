"""These tests are about the emulation, and must give the same results on a machine with a GPU."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
