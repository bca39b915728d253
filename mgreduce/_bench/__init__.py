"""`mgreduce bench`. `runner.py` runs a benchmark, whose suites write what they find in a report."""
