"""What the ops share: the choice of back end, dispatch, launching, rings, inline PTX and activations."""
