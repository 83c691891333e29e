"""Looking at a data file before training on it: `data check`, `data convert` and `init`."""
