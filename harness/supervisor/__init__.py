"""One process a node that starts ranks, relays what they say, and ends them. It never touches CUDA."""
