"""Log-probabilities, of given tokens or of the likeliest, straight from hidden states."""
