"""The studies that `jmcts study` runs: sets of experiments, with their tables and plots."""
