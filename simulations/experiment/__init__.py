"""From keys to a plan: who takes part, the strategy and the clients, and the memory needed."""
