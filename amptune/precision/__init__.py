"""The old names of two modules of `amptune.runtime`. Pickled models hold them."""

import sys

from amptune.runtime import guard, regions

sys.modules.update({f"{__name__}.guard": guard, f"{__name__}.regions": regions})
