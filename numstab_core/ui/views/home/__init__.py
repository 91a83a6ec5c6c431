"""What Home offers while nothing is open."""
