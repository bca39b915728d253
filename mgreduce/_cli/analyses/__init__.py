"""What `mgreduce reduce` computes of one variable, and the axes that the results lie on."""
