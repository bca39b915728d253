"""`mgreduce bench scaling`: strong and weak scaling, beside a cost model."""
