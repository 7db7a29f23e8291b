"""Times that are far from the rest of a log, such as a few in 1970 or 2100."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

GAP_YEARS = 5
YEAR = np.timedelta64(365, "D")


def far_from_the_rest(dates: NDArray[np.datetime64]) -> NDArray[np.bool_]:
    """Whether GAP_YEARS without any event lie between each date and the period that has the most."""
    years = (dates - np.datetime64(0, "D")) // YEAR
    filled = np.sort(pd.unique(years))
    gap_ends = filled[1:][np.diff(filled) > GAP_YEARS]
    if not len(gap_ends):
        return np.zeros(len(dates), bool)
    periods = np.searchsorted(gap_ends, years, side="right")
    return periods != np.bincount(periods).argmax()
