"""From histories to ranked lists: the network with its count terms, and the baselines."""
