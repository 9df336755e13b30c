"""The round loop, the adversary, evaluation, and the statistics of each round."""
