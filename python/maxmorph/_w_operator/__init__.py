"""W-operators: a label for each pixel, learned from features of the window around it."""
