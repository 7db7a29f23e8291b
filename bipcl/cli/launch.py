"""How this process was started."""

import os


def is_one_of_several() -> bool:
    """Whether torchrun has started it among others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1"
